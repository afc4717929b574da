"""PyTorch models: live, from code, from files and from hubs."""
