"""Kinds of device, as users name them."""
