"""Keeps a graph on a GPU: the opset that its provider covers best, and operators that it has for those that it lacks."""
