"""What accelc's own kernels are stored as, and what loads them on a processor."""
