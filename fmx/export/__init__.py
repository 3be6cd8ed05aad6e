"""PyTorch to ONNX, then ONNX to ONNX."""
