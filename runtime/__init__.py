"""Models and their execution."""
