"""Galerkin's method on a product of one-axis spaces, with a tensor train for the solution."""
