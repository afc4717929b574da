"""Compiles a graph for the CPU with Apache TVM. Only `space`, `compiler` and `cpu` can be imported without it."""
