"""Finds the fastest correct way to run a model on each device, and ships it as an artifact."""

__version__ = "0.1.0"
