"""Files and plots."""
