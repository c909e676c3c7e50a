"""A recipe at work in the observed process: its observer on every bus, until the client leaves."""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import instrument
import sinks
from instrument import (
    Bus,
    ModelInfo,
    Observer,
    OptapError,
    Publisher,
    Request,
    RunRecord,
    Sampler,
    Step,
    call_after_fork,
    rounded_ns,
)
from optap.live.following import Follower, sampler_for
from optap.live.hooks import hooks
from optap.live.protocol import NAN, RANGES, TIMES, Recipe, is_model, model_label, private_folder
from runtime import Session, Tap
from sinks.delivery.operators import operators_of
from sinks.delivery.resources import OwnFile
from sinks.files import without_keys

_MAX_CALLS = 200_000  # between two takes, should the client stall
_MAX_DECODED_RUNS = 64  # for each model in a take; decoding costs about a microsecond for each operator
_MAX_OPERATORS = 10_000
_MAX_REQUEST_NAMES = 200
_LAST_RUNS_WAIT_S = 30


def _keys(weak: weakref.WeakKeyDictionary[Any, Any]) -> list[Any]:
    """Other threads may add keys meanwhile, so this does not iterate over the dictionary itself."""
    return [key for reference in weak.keyrefs() if (key := reference()) is not None]


def publishers(bus: Bus) -> list[Publisher]:
    return [publisher for publisher in _keys(bus.publishers) if isinstance(publisher, Publisher)]


class Attachment:
    """Only the client's thread calls its public methods. It opens its sink when it first finds a model."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._count = None
        if recipe.tally and recipe.runs:
            self._count = SharedCount(Path(private_folder(), recipe.tally), recipe.runs)
        self._buses: weakref.WeakKeyDictionary[Bus, bool] = weakref.WeakKeyDictionary()
        """Each with whether `spread` sees to it. On the others, each model is followed as it is made."""
        self._sink: Any = None
        self._inputs: _FirstInputs | None = None
        self._follower: Follower | None = None
        self._has_missed_a_model = self._follows_new_models = False
        hooks().add_guest(self._meet)

    @property
    def runs(self) -> int:
        return self._follower.runs if self._follower else 0

    def spread(self, more_buses: Iterable[Bus]) -> None:
        """Attach to the models that it has not met yet, on these buses and on those that it knew before."""
        for bus in more_buses:
            self._buses.setdefault(bus, True)
        wanted = self._recipe.model
        for bus in filter(self._buses.get, _keys(self._buses)):
            for publisher in publishers(bus):
                if wanted is None:
                    self._started().follow_bus(bus)
                elif (model := publisher.model) and is_model(wanted, model.name, model.hash):
                    self._started().follow_bus(bus, publisher)
        # Only now, or new sessions would take all the runs while the older models are being readied.
        if wanted is None and (self._follower or self._has_missed_a_model):  # a new session knows no model
            self._started()
            self._follows_new_models = True

    def progress(self) -> dict[str, Any]:
        """Return the runs so far, what has gone wrong, and what the recipe has found."""
        if not self._follower:
            return {"runs": 0}
        observer, subscriptions = self._follower.observer, self._follower.subscriptions
        errors = [subscription.error for subscription in subscriptions]
        progress: dict[str, Any] = {"runs": self.runs}
        cannot_write = self._inputs.error if self._inputs else None
        if isinstance(observer, TotalsObserver):
            progress["totals"] = observer.take()
        elif self._sink and (error := self._sink.statistics().error):
            cannot_write = OptapError(f"cannot write {without_keys(self._recipe.out or '')}: {error}")
        errors.append(cannot_write)
        if finding := getattr(observer, "finding", None):
            progress["finding"] = f"{finding.model.name}: {finding}" if finding.model else str(finding)
            progress["has_saved_inputs"] = bool(self._inputs and self._inputs.are_saved)
        progress["runs_with_bad_inputs"] = getattr(observer, "runs_with_bad_inputs", 0)
        progress["problems"] = sorted({str(error) for error in errors if error})
        progress["has_failed"] = any(errors) and all(s.error for s in subscriptions)
        progress["cannot_write"] = cannot_write is not None
        return progress

    def leave(self) -> None:
        """Detach, let the runs in flight end, and close the sink."""
        try:
            hooks().remove_guest(self._meet)
            if self._follower:
                self._follower.leave(_LAST_RUNS_WAIT_S)
        finally:
            if self._count:
                self._count.close()
            if self._sink:
                self._sink.close()

    def _meet(self, made: object, *_: object) -> None:
        """The program's thread calls this, since a session may be gone before the client looks again."""
        if isinstance(made, Session | Tap):
            is_spread_to = self._buses.setdefault(made.bus, not self._follows_new_models)
            if is_spread_to:
                self._has_missed_a_model = True
            elif self._follower:
                self._follower.follow(made)

    def _started(self) -> Follower:
        if not self._follower:
            self._follower = Follower(self._make_observer(), self._make_sampler, is_temporary=True)
        return self._follower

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
        self._sink = sinks.ArrowSink(out, max_total_bytes=self._recipe.max_bytes, group=self._recipe.group)
        return instrument.TracingObserver(self._sink)

    def _make_sampler(self) -> Sampler | None:
        sampler = sampler_for(self._recipe.every, self._recipe.budget)
        return Quota(self._count, sampler) if self._count else sampler


class _FirstInputs:
    """Several workers may each find a NaN before they are told to leave. The first one gets the file."""

    def __init__(self, path: Path) -> None:
        self.are_saved = False
        self.error: OptapError | None = None
        self._path = path

    def write_inputs(self, inputs: Mapping[str, Any]) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._path.touch(exist_ok=False)
            except FileExistsError:
                return
            sinks.ReplaySink(self._path).write_inputs(inputs)
            self.are_saved = True
        except OSError as error:
            instrument.raise_if_interruption(error)
            self.error = OptapError(f"cannot write {self._path}: {error}")


class TotalsObserver(Observer):
    """Behind `optap top`. Serving threads only queue calls and requests, and the client's adds them up."""

    lets_sampler_choose = True

    def __init__(self) -> None:
        self._records: deque[RunRecord] = deque(maxlen=_MAX_CALLS)
        self._requests: deque[Request] = deque(maxlen=_MAX_CALLS)
        self._request_names: set[str] = set()

    def functions_for(self, hook: str) -> Sequence[Callable[[Any], object]]:
        return [self._records.append] if hook == "on_record" else super().functions_for(hook)

    def on_request(self, request: Request) -> None:
        self._requests.append(request)

    def take(self) -> dict[str, list[list[Any]]]:
        """Return what has happened since the last call, as rows whose last columns can be summed.

        `latencies` is model, nanoseconds (null for a failure) and calls, and `requests` the same by name.
        `model_time` is a request's name, whether the time was in models, and nanoseconds. `runs` is one
        run's model, plan, cold and nanoseconds; `operators` is model, plan, cold, place, type, name and
        nanoseconds.
        """
        records = [self._records.popleft() for _ in range(len(self._records))]
        calls: dict[ModelInfo | None, list[RunRecord]] = defaultdict(list)
        for record in records:
            for call in record.calls() if record.published else [record]:
                if call.is_request:
                    calls[call.model].append(call)
        requests: dict[str, list[Request]] = defaultdict(list)
        for _ in range(len(self._requests)):
            request = self._requests.popleft()
            requests[self._bounded(request.name)].append(request)
        totals = _operator_totals(record for record in records if record.weight and not record.is_outlier)
        totals |= {"latencies": [], "requests": [], "model_time": []}
        for model, own in calls.items():
            times_ns = [call.caller_latency_ns for call in own if not call.status]
            totals["latencies"] += _counted(_label(model), times_ns, len(own))
        for name, named in requests.items():
            sound = [request for request in named if not request.status]
            times_ns, model_ns = [each.duration_ns for each in sound], sum(each.model_ns for each in sound)
            totals["requests"] += _counted(name, times_ns, len(named))
            totals["model_time"] += [[name, True, model_ns], [name, False, sum(times_ns) - model_ns]]
        return totals

    def _bounded(self, name: str) -> str:
        if len(self._request_names) < _MAX_REQUEST_NAMES:
            self._request_names.add(name)
        return name if name in self._request_names else "(other)"


def _counted(name: str, times_ns: list[int], count: int) -> list[list[Any]]:
    """`count` includes the failures, which have no time."""
    counts = Counter(rounded_ns(times_ns).tolist()) + Counter({None: count - len(times_ns)})
    return [[name, *item] for item in counts.items()]


def _operator_totals(sampled: Iterable[RunRecord]) -> dict[str, list[list[Any]]]:
    by_model: dict[ModelInfo | None, deque[RunRecord]] = defaultdict(lambda: deque(maxlen=_MAX_DECODED_RUNS))
    for record in sampled:
        for call in record.calls():
            if call.weight and not call.status:
                by_model[call.model].append(call)
    runs, operators_ns = [], Counter[tuple[Any, ...]]()
    for model, calls in by_model.items():
        for call in calls:
            section = _label(model), call.plan, bool(call.cold)
            runs.append([*section, call.duration_ns])
            steps, times_ns = call.timings()
            operators = operators_of(steps)
            own_ns = operators.own_ns(operators.durations_ns(times_ns)).tolist()
            for step, ns in zip(operators.steps, own_ns, strict=True):
                operators_ns[*section, *_described(step)] += ns
    return {"runs": runs, "operators": [[*key, ns] for key, ns in operators_ns.most_common(_MAX_OPERATORS)]}


def _label(model: ModelInfo | None) -> str:
    return model_label(model.name, model.hash) if model else ""


def _described(step: Step) -> tuple[str, str, str]:
    place = f"{step.subgraph}:{step.index}" if step.subgraph else str(step.index)
    return place, step.tag, step.operator.name if step.operator else ""


class SharedCount:
    """A file to which each process adds a byte for each run that it takes.

    An append is atomic, so the place where the byte lands is the run's number among all the processes.
    """

    def __init__(self, path: Path, runs: int) -> None:
        self._file = OwnFile(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
        self._runs, self._is_spent = runs, False
        self._lock = threading.RLock()
        call_after_fork(self._after_fork)

    def take(self) -> bool:
        """Whether this process may observe one more run."""
        with self._lock:
            if not self._is_spent:
                os.write(self._file.fileno(), b".")
                self._is_spent = os.lseek(self._file.fileno(), 0, os.SEEK_CUR) > self._runs
            return not self._is_spent

    def close(self) -> None:
        with self._lock:
            self._is_spent = True
            self._file.close()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self.close()


class Quota:
    """Takes the runs that `sampler` picks, or every run, for as long as the shared count allows.

    It has no `keep`, since whoever asks for a number of runs expects the events of that many.
    """

    def __init__(self, count: SharedCount, sampler: Sampler | None) -> None:
        self._count, self._sampler = count, sampler
        self.tracks_cost = sampler is not None and getattr(sampler, "tracks_cost", True)
        self.skip = getattr(sampler, "skip", None)

    def decide(self) -> float:
        weight = self._sampler.decide() if self._sampler else 1.0
        return weight if weight and self._count.take() else 0.0

    def record(self, observed: bool, duration_ns: int) -> None:
        if self._sampler:
            self._sampler.record(observed, duration_ns)
