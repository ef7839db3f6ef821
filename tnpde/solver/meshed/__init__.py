"""Space as one core: finite elements on a mesh, and a basis of snapshots for parameters."""
