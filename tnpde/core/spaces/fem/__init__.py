"""Meshes of simplices, and the polynomials on their cells."""
