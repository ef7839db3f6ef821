"""Benchmarks: asv suites, and reports that print the tables in the docs."""
