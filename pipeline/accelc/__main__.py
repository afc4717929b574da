"""`python -m accelc`, for where the `accelc` script is not on the path."""

from accelc.cli import main

main()
