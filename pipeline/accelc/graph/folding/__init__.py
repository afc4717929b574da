"""The passes that `accelc.graph.fold` runs."""
