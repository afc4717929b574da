"""Timing, and the statistics that turn times into ratios."""
