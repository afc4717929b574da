"""Turns a model into one graph for a whole training step, which any engine that knows inference can run."""
