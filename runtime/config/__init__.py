"""A session's settings, and onert's keys for them."""

from runtime.config.keys import TYPE_KEY_PREFIX, as_text
from runtime.config.settings import KEYS

__all__ = ["KEYS", "TYPE_KEY_PREFIX", "as_text"]
