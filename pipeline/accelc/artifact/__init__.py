"""Writes artifacts. Reading them is the runtime's job."""
