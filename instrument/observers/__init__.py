"""The built-in observers, one to a file."""
