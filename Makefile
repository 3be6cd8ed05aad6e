PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint zoo install-check gpu-check benchmark

demo: $(VENV)/.export
	$(BIN)/fmx export
	$(BIN)/fmx infer artifacts/sample.png

test: $(VENV)/.dev
	$(BIN)/pytest -q

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

zoo: $(VENV)/.dev
	$(BIN)/pytest -q -m zoo

install-check: $(VENV)/.dev
	$(BIN)/pytest -q -m install

benchmark: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# The GPU wheel overwrites the CPU wheel's files, so it gets an environment of its own.
gpu-check:
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install -q -e ".[export,gpu,tensorrt,dev]"
	.venv-gpu/bin/pytest -q -m gpu tests/test_gpu.py
	.venv-gpu/bin/python -m benchmarks gpu $(ARGS)

EXTRAS.export := export,cpu
EXTRAS.dev := export,cpu,serve,ray,heic,hf,openvino,dev
EXTRAS.bench := export,cpu,serve,bench

$(VENV)/.export $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[$(EXTRAS.$*)]"
	touch $@
