"""The Engine seam, its registry, and the built-in engines."""
