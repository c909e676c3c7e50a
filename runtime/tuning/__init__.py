"""Tries the changes that could make a model faster, and measures each. See docs/tune.md."""
