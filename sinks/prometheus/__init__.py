"""Runs as Prometheus metrics. `sink` adds them up, `store` keeps the sums, and `collector` shows them."""
