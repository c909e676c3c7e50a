"""Notices when traffic leaves the ranges that a model was calibrated for."""
