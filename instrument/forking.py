"""Lets an object start clean in a forked child, where the threads that held its locks are gone."""

from __future__ import annotations

import os
import weakref
from typing import Protocol


class Forkable(Protocol):
    def _after_fork(self) -> None: ...


# A fork hook cannot be removed, so one hook serves all. This set holds no settings and keeps nothing alive.
_LIVE: weakref.WeakSet[Forkable] = weakref.WeakSet()


def renew_after_fork(holder: Forkable) -> None:
    _LIVE.add(holder)


def _renew_all() -> None:
    for holder in list(_LIVE):
        holder._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
