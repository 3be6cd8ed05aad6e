"""ONNX graphs: what their operators do, and how to inspect, rewrite and run parts of them."""
