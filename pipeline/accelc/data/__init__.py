"""Samples and training data, from users' files of arrays and images."""
