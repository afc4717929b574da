"""What every route to a device must do. `accelc doctor --full` and the tests both run these checks."""
