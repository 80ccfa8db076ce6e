"""A result, and the directory in which it is saved."""
