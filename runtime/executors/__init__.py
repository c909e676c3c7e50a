"""Executors run the jobs of a subgraph and publish their events."""
