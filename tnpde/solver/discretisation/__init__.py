"""Equations in finite spaces, each with an estimate of its error."""
