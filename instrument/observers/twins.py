"""Lets the runs that have been answered, and are waiting for a tap's twin, reach a sink that is closing."""

from __future__ import annotations

from collections.abc import Iterable

from instrument.core.events import Run

_TIMEOUT_S = 30


def await_twins(runs: Iterable[Run | None]) -> None:
    """Wait for the twins, unless a signal handler has interrupted this thread while it holds them up."""
    for run in filter(None, list(runs)):
        if any(subscription.is_locked_by_caller for subscription in run.weights):
            return
        if not all(done.wait(_TIMEOUT_S) for done in run.deferred):
            return
