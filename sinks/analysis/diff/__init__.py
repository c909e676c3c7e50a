"""Whether a model became slower between two logs, and which operators did. See docs/diff.md."""
