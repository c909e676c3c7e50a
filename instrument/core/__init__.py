"""The bus and the life of a run."""
