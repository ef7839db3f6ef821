"""PDEs, boundary conditions and their weak forms."""
