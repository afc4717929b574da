"""Runs PyTorch's own operator tests through accelc's export and its CPU engines. docs/operators.md has the method."""
