"""Finite elements: space is one core, with a reduced basis for any parameters."""
