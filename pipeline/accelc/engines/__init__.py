"""What each engine can be asked to try, and how it builds ahead of time."""
