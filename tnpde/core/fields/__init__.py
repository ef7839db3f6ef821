"""The fields that users write, and their separated forms."""
