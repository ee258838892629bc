"""Exports a policy to ONNX."""
