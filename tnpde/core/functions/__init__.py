"""Functions in separated form, and the fields that users write."""
