"""ONNX-to-ONNX passes, and the form in which graphs are stored."""
