"""One `Engine` for each, which holds all that is known about it but for how the runtime runs it."""
