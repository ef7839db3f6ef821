"""Galerkin solvers, their refinement and their error estimate."""
