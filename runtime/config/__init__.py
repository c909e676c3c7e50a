"""A session's settings, and onert's keys for them."""

from runtime.config.keys import KEYS, TYPE_KEY_PREFIX, as_text

__all__ = ["KEYS", "TYPE_KEY_PREFIX", "as_text"]
