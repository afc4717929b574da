"""Kinds of device, which engines reach each on this machine, and the environments that vendors' builds need."""
