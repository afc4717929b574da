"""Samples and training data, from users' files of arrays, images, text and tables."""
