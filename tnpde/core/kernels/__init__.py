"""Green's functions as networks and as operator trains."""
