"""The search for the fastest correct candidate, and its log."""
