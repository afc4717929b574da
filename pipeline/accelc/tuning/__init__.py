"""The search for the fastest correct candidate, the final comparison, and their logs."""
