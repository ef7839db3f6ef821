"""Scripts that measure the figures in the docs. Run each with ``python -m``."""
