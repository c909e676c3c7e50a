"""Tap a neural network while it serves."""
