"""Checks candidates on their devices, times them against each other, and counts their work."""
