"""Gives each request to the cheapest plan that serves its audience. It names no engine."""
