"""The built-in models. Each file is an example of what `accelc compile file.py:name` takes."""
