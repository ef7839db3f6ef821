"""Tensors, spaces, functions and kernels. Nothing here knows a PDE."""
