"""Galerkin's method in features that are fitted to the solution: networks, and a user's own."""
