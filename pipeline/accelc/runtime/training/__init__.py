"""Trains with an artifact that was compiled with `--train`."""
