"""Parabolic problems: the heat kernel, and steps in time."""
