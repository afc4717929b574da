"""Generates text and images. An artifact has an export for each network, and the loops around them run on the host."""
