"""Turns a model that generates into exports, one for each of its networks. `runtime.generation` runs them."""
