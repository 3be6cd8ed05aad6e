"""Everything that runs a model file. Nothing here imports torch or onnx."""
