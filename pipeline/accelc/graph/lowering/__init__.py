"""Keeps a graph on a GPU: the opset that its provider covers best, and what it has in place of what it lacks."""
