"""Sampled runs as OpenTelemetry spans."""
