"""Trains of vectors and of matrices: contraction, rounding and export."""
