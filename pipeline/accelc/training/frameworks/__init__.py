"""For each framework: a model as it trains, and the framework's own steps to check and time a step graph against."""
