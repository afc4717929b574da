"""Loads and runs artifacts, with only NumPy and one engine.

A copy travels in each artifact as `accelc_runtime`, so this package imports nothing else of accelc:

    sys.path.insert(0, "artifacts/net")
    from accelc_runtime.loading import load
"""
