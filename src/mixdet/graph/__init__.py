"""ONNX graphs: tracing them from Array API code, and running them."""
