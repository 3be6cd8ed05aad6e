PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint test-tools zoo install-check arm-check gpu-check benchmark

demo: $(VENV)/.export
	$(BIN)/fmx export --arch googlenet
	$(BIN)/fmx infer artifacts/sample.png

# Two processes share the cores, so no library's idle threads may spin on them.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n 2 --dist worksteal

# What two tests of `fmx package` need beside Python. They skip without it.
test-tools: $(VENV)/.dev
	npm install --silent --prefix $(VENV)/web \
		onnxruntime-web@$$($(BIN)/python -c "from fmx.export.packaging.packager import WEB_RUNTIME as v; print(v)")
	test -d $(VENV)/onnxruntime-cpp || micromamba create -qy -p $(VENV)/onnxruntime-cpp -c conda-forge "onnxruntime-cpp=*=*cpu*"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

zoo: $(VENV)/.dev
	$(BIN)/pytest -q -m zoo

install-check: $(VENV)/.dev
	$(BIN)/pytest -q -m install

arm-check: $(VENV)/.dev
	$(BIN)/pytest -q -m arm

benchmark: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# The GPU wheel overwrites the CPU wheel's files, so it gets an environment of its own.
gpu-check:
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install -q -e ".[export,gpu,tensorrt,dev]"
	.venv-gpu/bin/pytest -q -m gpu tests/test_gpu.py
	.venv-gpu/bin/python -m benchmarks gpu $(ARGS)

EXTRAS.export := export,cpu
EXTRAS.dev := export,cpu,serve,ray,heic,video,hf,openvino,dev
EXTRAS.bench := export,cpu,serve,video,bench

$(VENV)/.export $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[$(EXTRAS.$*)]"
	touch $@
