"""Kernel templates: each writes the TIR of one computation, for any of a family of schedules."""
