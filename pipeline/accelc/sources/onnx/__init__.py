"""ONNX files as source models."""
