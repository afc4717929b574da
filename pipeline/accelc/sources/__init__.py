"""Models as people have them, each turned into a canonical ONNX graph with reference outputs."""
