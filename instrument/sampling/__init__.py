"""Which runs an observer sees, and until when."""
