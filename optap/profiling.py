"""`optap.profile()`: record every model that runs in a block, and leave them all as they were."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import sinks
from instrument import Budget, Bus, UsageError
from optap.live.agent import existing_models, instances, load_engines, with_subclasses
from optap.live.following import Follower
from optap.live.hooks import hooks
from optap.live.safeguards import contained, forks_held_back
from optap.live.settings import DEFAULT_BUDGET
from runtime import Session, SessionClosedError, Tap
from runtime.serving.tap_state import TapState

_FIRST_CALLS = 100
_MAX_TEMPORARY_BYTES = 10**9
_LAST_CALLS_WAIT_S = 2.0


class Profile:
    """What `optap.profile` returns. It is one `with` block, and can be read during it and after it."""

    def __init__(self, out: str | os.PathLike[str] | None = None) -> None:
        self._out = out
        self._recording: _Recording | None = None
        self._sink: sinks.ArrowSink | None = None
        self._since: datetime | None = None

    @property
    def log(self) -> Path | str:
        """The log's folder, for `optap.report` and the like. Without `out`, it goes when the profile does."""
        if self._sink is None:
            raise UsageError("nothing is recorded yet; use it as in `with optap.profile() as profile:`")
        if not self._sink.closed:
            self._sink.flush()
        return self._sink.path

    def __enter__(self) -> Self:
        if self._sink:
            raise UsageError("a profile records one block; call optap.profile() again for another")
        if self._out is None:
            folder = tempfile.mkdtemp(prefix="optap-profile-")
            weakref.finalize(self, _remove, folder, os.getpid())
            self._sink = _TemporaryLog(folder, max_total_bytes=_MAX_TEMPORARY_BYTES)
        else:
            is_new = "://" not in os.fspath(self._out) and not Path(self._out, "sources").exists()
            self._sink, self._since = sinks.ArrowSink(self._out), None if is_new else datetime.now(UTC)
        self._recording = _Recording(self._sink)
        try:
            self._recording.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        recording, self._recording = self._recording, None
        if recording:
            recording.stop()

    def summary(
        self,
        *,
        select: sinks.Selection | None = None,
        by: Collection[str] = (),
        slowest: int = 0,
        scheduler: str | None = None,
        rules: Iterable[Callable[[sinks.LogView], Any]] = (),
    ) -> sinks.Summary:
        """Return what `summarize` gives for the block. What `out` held before it is left out."""
        if self._since and not (select and select.since):
            select = replace(select or sinks.Selection(), since=self._since)
        return sinks.summarize(
            self.log, select=select, by=by, slowest=slowest, scheduler=scheduler, rules=rules
        )

    def __repr__(self) -> str:
        return repr(self.summary()) if self._sink else "<optap.Profile: not entered>"

    def _repr_html_(self) -> str | None:
        return self.summary()._repr_html_() if self._sink else None


def profile(out: str | os.PathLike[str] | None = None) -> Profile:
    """Record every model that runs inside a `with` block, on any thread, whenever it was made.

    The first 100 calls of each model get operator times, and later ones as far as a budget of 2% allows.
    With `out`, the log is added to that folder and stays.
    """
    return Profile(out)


class _TemporaryLog(sinks.ArrowSink):
    closes_at_end = False


def _remove(folder: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        shutil.rmtree(folder, ignore_errors=True)


class _Recording:
    """Holds a tap of its own on each model, so a model is restored when the last one to tap it lets go."""

    def __init__(self, sink: sinks.ArrowSink) -> None:
        self._sink, self._bus = sink, Bus()
        self._follower = Follower.tracing([sink], _FirstCallsThenBudget, is_temporary=True)
        self._taps: dict[Tap, None] = {}

    def start(self) -> None:
        with forks_held_back():
            hooks().add_guest(self._meet)
            hooks().watch()
            load_engines(times_operators=True)
            # A request is heard through any subscription, and may end before there is a model.
            self._follower.follow_bus(Bus())
            for found in instances([TapState, *with_subclasses([Session])]):
                if isinstance(found, Session):
                    self._meet(found)
                elif found.is_installed:
                    self._hold(Tap(found))
            for model in existing_models(waits_for_calls=True):
                self._meet(model)

    def stop(self) -> None:
        try:
            hooks().remove_guest(self._meet)
            self._follower.leave(_LAST_CALLS_WAIT_S)
            for tap in list(self._taps):
                tap.close()
        finally:
            self._sink.close()

    def _meet(self, made: object, *arguments: Any) -> None:
        with contained(f"a {type(made).__name__} is not profiled"), suppress(SessionClosedError):
            if isinstance(made, Session | Tap):
                self._follower.follow(made)
            else:
                self._hold(Tap.on_instance(made, self._bus, *arguments))

    def _hold(self, tap: Tap) -> None:
        for earlier in list(self._taps):  # a program may load a model for each request
            if earlier.closed:
                self._taps.pop(earlier, None)
        self._taps[tap] = None
        self._follower.follow(tap)


class _FirstCallsThenBudget:
    """Takes and keeps a model's first calls, and leaves the others to the default budget."""

    def __init__(self) -> None:
        self._budget = Budget(DEFAULT_BUDGET)
        self._taken = self._kept = 0
        self.record, self.skip = self._budget.record, self._budget.skip

    def decide(self) -> float:
        self._taken += 1
        return 1.0 if self._taken <= _FIRST_CALLS else self._budget.decide()

    def keep(self, weight: float, *about_the_call: Any) -> tuple[float, bool]:
        self._kept += 1
        assert self._budget.keep is not None
        return (weight, False) if self._kept <= _FIRST_CALLS else self._budget.keep(weight, *about_the_call)
