"""Observing an object that the application made. It names no engine."""
