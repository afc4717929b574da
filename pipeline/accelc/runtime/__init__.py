"""Loads and runs artifacts."""
