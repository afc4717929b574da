"""Child processes with deadlines, in which all vendor code runs."""
