"""A recipe at work in the observed process: its observer on every bus, until the client leaves."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import instrument
import sinks
from instrument import (
    Budget,
    Bus,
    Every,
    Observer,
    OptapError,
    Publisher,
    Sampler,
    Subscription,
    call_after_fork,
)
from optap.live.agent import agent
from optap.live.protocol import private_folder
from optap.live.quota import Quota, Tally
from optap.live.recipe import NAN, RANGES, TIMES, Recipe, is_model
from optap.live.sessions import SessionFollower
from optap.live.totals import TotalsObserver
from runtime import Session
from sinks.files import without_keys

_LAST_RUNS_WAIT_S = 30


def publishers(bus: Bus) -> list[Publisher]:
    """Other threads may add models meanwhile, so this does not iterate over the dictionary itself."""
    found = [reference() for reference in bus.publishers.keyrefs()]
    return [publisher for publisher in found if isinstance(publisher, Publisher)]


class Stay:
    """Only the client's thread calls its public methods. It opens its sink when it first finds a model."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._tally = None
        if recipe.tally and recipe.runs:
            self._tally = Tally(Path(private_folder(), recipe.tally), recipe.runs)
        self._buses: weakref.WeakSet[Bus] = weakref.WeakSet()
        self._joined: weakref.WeakSet[Bus | Publisher] = weakref.WeakSet()
        self._subscriptions: list[Subscription] = []
        self._observer: Observer | None = None
        self._sink: Any = None
        self._inputs: _FirstInputs | None = None
        self._sessions: SessionFollower | None = None
        self._has_missed_a_session = False
        if recipe.model is None:  # a new session does not know its model yet
            agent().session_listeners.append(self._meet)
            call_after_fork(self._stop_following)

    @property
    def runs(self) -> int:
        followed = self._sessions.runs if self._sessions else 0
        return followed + sum(subscription.runs for subscription in self._subscriptions)

    def spread(self, more_buses: Iterable[Bus]) -> None:
        """Attach to the models that it has not met yet, on these buses and on those it was given before."""
        self._buses.update(more_buses)
        for bus in list(self._buses):
            for publisher in publishers(bus):
                if self._recipe.model is None:
                    self._join(bus, None)
                elif (model := publisher.model) and is_model(self._recipe.model, model.name, model.hash):
                    self._join(bus, publisher)
        if not self._sessions and (self._observer or self._has_missed_a_session):
            self._observer = self._observer or self._make_observer()
            self._sessions = SessionFollower(self._observer, self._make_sampler)

    def progress(self) -> dict[str, Any]:
        """Return the runs so far, what has gone wrong, and what the recipe has found."""
        subscriptions = self._all_subscriptions()
        errors = [subscription.error for subscription in subscriptions]
        progress: dict[str, Any] = {"runs": self.runs}
        cannot_write = self._inputs.error if self._inputs else None
        if isinstance(self._observer, TotalsObserver):
            progress["totals"] = self._observer.take()
        elif self._sink and (error := self._sink.statistics().error):
            cannot_write = OptapError(f"cannot write {without_keys(self._recipe.out or '')}: {error}")
        errors.append(cannot_write)
        if finding := getattr(self._observer, "finding", None):
            progress["finding"] = f"{finding.model.name}: {finding}" if finding.model else str(finding)
            progress["has_saved_inputs"] = bool(self._inputs and self._inputs.are_saved)
        progress["runs_with_bad_inputs"] = getattr(self._observer, "runs_with_bad_inputs", 0)
        progress["problems"] = sorted({str(error) for error in errors if error})
        progress["has_failed"] = any(errors) and all(s.error for s in subscriptions)
        progress["cannot_write"] = cannot_write is not None
        return progress

    def leave(self) -> None:
        """Detach, let the runs in flight end, and close the sink."""
        try:
            self._stop_following()
            for subscription in self._subscriptions:
                subscription.detach()
            deadline_s = time.monotonic() + _LAST_RUNS_WAIT_S
            for subscription in self._all_subscriptions():
                subscription.wait(max(0, deadline_s - time.monotonic()))
        finally:
            if self._tally:
                self._tally.close()
            if self._sink:
                self._sink.close()

    def _all_subscriptions(self) -> list[Subscription]:
        return self._subscriptions + (self._sessions.subscriptions if self._sessions else [])

    def _meet(self, session: Session) -> None:
        """The program's thread calls this, since the session may be gone before the client looks again."""
        if not self._sessions:
            self._has_missed_a_session = True
        elif session.bus not in self._joined:
            self._joined.add(session.bus)
            self._sessions.follow(session)

    def _stop_following(self) -> None:
        with suppress(ValueError):
            agent().session_listeners.remove(self._meet)
        for subscription in self._sessions.subscriptions if self._sessions else ():
            subscription.detach()

    def _join(self, bus: Bus, publisher: Publisher | None) -> None:
        if (publisher or bus) not in self._joined:
            self._observer = self._observer or self._make_observer()
            self._joined.add(publisher or bus)
            guard = _ParentOnly()
            guard.subscription = bus.attach(self._observer, sample=self._make_sampler(), publisher=publisher)
            self._subscriptions.append(guard.subscription)
            # The observer outlives this thread in a forked child, so it is what holds the guard.
            vars(self._observer).setdefault("fork_guards", []).append(guard)

    def _make_observer(self) -> Observer:
        kind, out = self._recipe.kind, self._recipe.out or ""
        if kind == NAN:
            self._inputs = _FirstInputs(Path(out)) if out else None
            return instrument.NonFiniteWatch(self._inputs)
        if kind == RANGES:
            self._sink = sinks.MinMaxSink(out)
            return instrument.MinMaxRecorder(self._sink)
        if kind != TIMES:
            return TotalsObserver()
        self._sink = sinks.ArrowSink(out)
        return instrument.TracingObserver(self._sink)

    def _make_sampler(self) -> Sampler | None:
        every, budget = self._recipe.every, self._recipe.budget
        sampler: Sampler | None = Every(every) if every else Budget(budget) if budget else None
        return Quota(self._tally, sampler) if self._tally else sampler


class _FirstInputs:
    """Several workers may each find a NaN before they are told to leave. The first one gets the file."""

    def __init__(self, path: Path) -> None:
        self.are_saved = False
        self.error: OptapError | None = None
        self._path = path

    def write_inputs(self, inputs: Mapping[str, Any]) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if self._claim():
                sinks.ReplaySink(self._path).write_inputs(inputs)
                self.are_saved = True
        except OSError as error:
            instrument.raise_if_interruption(error)
            self.error = OptapError(f"cannot write {self._path}: {error}")

    def _claim(self) -> bool:
        try:
            self._path.touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


class _ParentOnly:
    """Ends a subscription in a forked child, which has no client to do that.

    It is made after the bus and the sink, so it is called once they are ready for the child.
    """

    def __init__(self) -> None:
        self.subscription: Subscription | None = None
        call_after_fork(self._after_fork)

    def _after_fork(self) -> None:
        if self.subscription and not self.subscription.is_finished:
            self.subscription.detach()
