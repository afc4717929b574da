"""The public functions, which `accelc` itself exports."""
