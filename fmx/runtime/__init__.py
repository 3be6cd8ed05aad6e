"""Running a model file. Nothing here imports torch or onnx."""
