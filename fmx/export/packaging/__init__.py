"""A folder for apps that have ONNX Runtime, but not fmx."""
