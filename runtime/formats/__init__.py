"""Model files, read into the graph and written back."""
