"""One runner for each engine, imported on first use."""
