"""Offline analysis, from logs alone."""
