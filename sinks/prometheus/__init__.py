"""Runs as Prometheus metrics. `tally` adds them up, `store` keeps the sums, and `collector` shows them."""
