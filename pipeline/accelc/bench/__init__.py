"""Times models and artifacts on each target, beside their source framework. Nothing is tuned."""
