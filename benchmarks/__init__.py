"""Benchmarks against other tools. `python -m benchmarks` runs them and rewrites the tables in docs/benchmarks.md."""

import os
import sys

import fmx  # noqa: F401 - turns ONNX Runtime's telemetry off

# OpenVINO and NNCF use a silent stub when their telemetry package does not import.
sys.modules["openvino_telemetry"] = None
os.environ["NNCF_CI"] = "1"
