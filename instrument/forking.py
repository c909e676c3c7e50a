"""Lets an object start clean in a forked child, where the threads that held its locks are gone."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any

# A fork hook cannot be removed, so one hook serves all. This holds no settings and keeps nothing alive.
_METHODS: weakref.WeakKeyDictionary[object, Callable[[Any], object]] = weakref.WeakKeyDictionary()


def call_after_fork(method: Any) -> None:
    """Call this bound method in each forked child for as long as its object lives. One for each object."""
    _METHODS[method.__self__] = method.__func__


def _call_all() -> None:
    for holder, function in list(_METHODS.items()):
        function(holder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_call_all)
