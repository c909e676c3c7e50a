"""A session's settings, and onert's keys for them."""
