"""Domains, quadrature and features. Coordinates here are those of the unit box."""
