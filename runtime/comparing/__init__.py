"""Two models, or one under two settings, side by side in one process. See docs/compare.md."""
