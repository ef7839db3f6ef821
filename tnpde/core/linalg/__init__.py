"""Solvers for trains: AMEn, DMRG, Krylov methods, Kronecker sums and exponential sums."""
