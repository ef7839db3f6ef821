"""Functions in separated form, and what is read from them."""
