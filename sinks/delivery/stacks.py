"""Samples the Python stacks of the requests in flight, and says how each spent the time between two samples.

One thread does this for the process. It starts with a request, and ends once there has been none for a while.
"""

from __future__ import annotations

import gc
import logging
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextvars import Context
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from operator import attrgetter
from time import perf_counter_ns, thread_time_ns
from types import FrameType
from typing import Any, NamedTuple

from instrument import Request, call_after_fork, paused_ns, raise_if_interruption, requests_in_flight
from sinks.delivery.resources import start_thread, unpatched
from sinks.delivery.threads import (
    NOWHERE,
    Place,
    Usage,
    cpu_time_ns,
    frames_of_other_threads,
    get_ident,
    is_in_engine,
    place_of,
    stack_of,
    throttled_ns,
    usage_of,
    without_collecting,
)

PERIOD_NS = 20_000_000
_IDLE_NS = 2_000_000_000
_COST_SHARE = 0.003
"""How much of one core the looks may use. Waking up costs about as much again."""
_MAX_SAVED_NS = 20e6
_ROUTINE_NS = 100_000_000
_LATE_SHARE = 0.4
_LONG_NS = PERIOD_NS // 2
_REQUESTS_PER_LOOK = 6
_MAX_SAMPLES = 256
_MAX_ENTRIES = 8
_MAX_AWAITS = 200
_LEAST_NS = 1_000_000

_sleep = unpatched("time", "sleep")


class _Moment(NamedTuple):
    """What the sampler knew of the process after a look. Threads go by their native ids."""

    time_ns: int
    usage: dict[int, Usage]
    throttled_ns: int = 0
    late_ns: int = 0
    """When the sampler last woke late, as it does if it has to wait for the interpreter lock."""


@dataclass(slots=True)
class _Sample:
    """A stretch of a request's time, and where the request was at the end of it."""

    end_ns: int
    time_ns: int
    place: Place
    state: str = ""
    """It is "awaiting" or "loop" for a suspended task, and "running" where the system tells no more."""
    cpu_ns: int = 0
    core_ns: int = 0
    lock_ns: int = 0
    other: Place = NOWHERE
    """Where the thread that held the lock was, or the task that held the loop."""
    awaited: int = 0
    is_in_model: bool = False


@dataclass(slots=True)
class _Trail:
    """What is kept with a request between two looks. It refers to its tasks only weakly."""

    time_ns: int
    usage: dict[int, Usage] = field(default_factory=dict)
    thread: int = 0
    """The thread that was working for it at the last look, or 0 if it was suspended."""
    children: list[weakref.ref[Any]] = field(default_factory=list)
    samples: list[_Sample] = field(default_factory=list)

    def add(self, sample: _Sample) -> None:
        self.leave_out_pauses()
        self.time_ns = sample.end_ns
        self.samples.append(sample)
        if len(self.samples) > _MAX_SAMPLES:
            self.samples = _thinned(self.samples)

    def leave_out_pauses(self) -> None:
        """Do so for the latest sample, and not at once: a collection may be under way as it is taken."""
        for last in self.samples[-1:]:
            last.time_ns -= paused_ns(last.end_ns - last.time_ns, last.end_ns, 0)


class StackSampler:
    """Fills `Request.stacks`. A serving thread pays for `begin`, and for `finish` after a long request."""

    def __init__(self) -> None:
        self._reset()
        call_after_fork(self._reset)

    def _reset(self) -> None:
        self._running = unpatched("_thread", "allocate_lock")()
        self._is_running = self._has_failed = False
        self._old_ns: float = _LONG_NS
        self._idents: dict[int, int] = {}
        """Python's id of each thread that has worked for a request, by its native id."""
        self._joined: dict[int, tuple[int, int]] = {}
        """When each pool thread took up its latest work, and its CPU time then."""
        self._before = _Moment(0, {})
        self._due_ns = self._busy_ns = self._search_due_ns = self._last_old = self._late_ns = 0

    def begin(self, request: Request) -> None:
        """Note who serves a request that has just begun on this thread."""
        worker, modules = None, sys.modules
        if (tasks := modules.get("_asyncio")) and (loop := tasks._get_running_loop()):
            worker = modules["asyncio"].current_task(loop)
        elif find := getattr(modules.get("greenlet"), "getcurrent", None):
            worker = find()
            if worker.parent is None and "gevent" not in modules:  # it is just the thread
                worker = None
        request.origin = worker is not None and weakref.ref(worker), thread_time_ns()
        self._idents[request.thread], self._busy_ns = get_ident(), request.start_ns
        if not self._is_running:
            self._start()

    def add_thread(self) -> int:
        """Note that the calling thread works for a request, and return its native id."""
        thread = threading.get_native_id()
        self._idents[thread], self._joined[thread] = get_ident(), (perf_counter_ns(), thread_time_ns())
        return thread

    def leave_out(self, request: Request, start_ns: int, end_ns: int) -> None:
        """Note that a model ran between these times, so that no function is blamed for them."""
        for sample in reversed(request.trail.samples):
            if sample.end_ns < start_ns:
                break
            sample.is_in_model |= sample.end_ns <= end_ns

    def finish(self, request: Request) -> None:
        """Account for the time since the last look, which a stall may have kept from coming, and sum up."""
        try:
            trail, end_ns = request.trail or _Trail(request.start_ns), request.start_ns + request.duration_ns
            is_here = threading.get_native_id() == request.thread
            is_overdue = end_ns - self._due_ns > _switch_ns()
            # A request that ends within its usual time is spared this, unless a sample of it needs an end.
            is_stalled = request.duration_ns > (_LONG_NS if trail.samples else 1.5 * self._old_ns)
            # A task or greenlet that no look has seen may have been suspended, unless all stood still.
            was_running = (
                trail.thread == request.thread if trail.samples else is_overdue or not request.origin[0]
            )
            if is_here and is_stalled and was_running:
                now = _Moment(end_ns, {}, throttled_ns(), end_ns if is_overdue else self._late_ns)
                trail.add(self._measure(request, trail, request.thread, NOWHERE, now))
            trail.leave_out_pauses()
            request.stacks, request.trail = _entries(trail.samples) or None, None
        except Exception as error:
            raise_if_interruption(error)
            self._fail(error)

    def _start(self) -> None:
        if self._running.acquire(blocking=False):
            self._is_running, self._due_ns = True, perf_counter_ns() + PERIOD_NS
            thread = threading.get_native_id()
            usage = usage_of(thread)
            self._before = _Moment(perf_counter_ns(), {thread: usage} if usage else {}, throttled_ns())
            try:
                start_thread(self._serve)
            except RuntimeError as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        if not (self._has_failed or sys.is_finalizing()):
            self._has_failed = True
            logging.getLogger("optap").warning("some requests have no stack samples: %r", error)

    def _serve(self) -> None:
        saved_ns, woke_ns = _MAX_SAVED_NS, perf_counter_ns()
        while woke_ns - self._busy_ns < _IDLE_NS:
            if (left_ns := self._due_ns - perf_counter_ns()) > 0:  # a stall may have held up its very start
                _sleep(left_ns / 1e9)
            last_ns, woke_ns = woke_ns, perf_counter_ns()
            if woke_ns - self._due_ns > _LATE_SHARE * _switch_ns():
                self._late_ns = woke_ns
            saved_ns = min(saved_ns + (woke_ns - last_ns) * _COST_SHARE, _MAX_SAVED_NS)
            try:
                saved_ns -= self._look_if_due(woke_ns, saved_ns)
            except Exception as error:
                self._fail(error)
            self._due_ns = perf_counter_ns() + PERIOD_NS
        self._running.release()
        self._is_running = False
        if requests_in_flight():  # one began just now
            self._busy_ns = perf_counter_ns()
            self._start()

    def _look_if_due(self, now_ns: int, saved_ns: float) -> int:
        """Return the CPU time that it cost. Routine looks leave some savings for stalled requests."""
        requests = requests_in_flight()
        stalled = self._stalled(requests, now_ns)
        is_routine = now_ns - self._before.time_ns > _ROUTINE_NS and saved_ns > _MAX_SAVED_NS / 4
        if not (is_routine or (stalled and saved_ns > 0)):
            return 0
        start_ns = thread_time_ns()
        self._look(requests if is_routine else stalled)
        return max(0, thread_time_ns() - start_ns - paused_ns(now_ns, perf_counter_ns(), 0))

    def _stalled(self, requests: list[Request], now_ns: int) -> list[Request]:
        """Return those that are older than this program's requests usually get, and are due for a sample."""
        if not requests:
            return []
        self._busy_ns, old_ns = now_ns, self._old_ns
        # Streams that stay open for minutes say nothing of the others. The first request is the oldest.
        recent = [request for request in requests if now_ns - request.start_ns < _IDLE_NS]
        if recent and now_ns - recent[0].start_ns > old_ns:
            if recent[0].id != self._last_old:  # one long stall must not hide the next
                self._old_ns, self._last_old = old_ns * 1.1, recent[0].id
            return [each for each in recent if now_ns - each.start_ns > old_ns and _is_due(each, now_ns)]
        self._old_ns = max(_LONG_NS, old_ns * 0.99)
        return []

    def _look(self, requests: list[Request]) -> None:
        now = _Moment(perf_counter_ns(), {}, throttled_ns(), self._late_ns)
        if requests := [request for request in requests if request.origin]:
            frames = frames_of_other_threads()
            requests.sort(key=lambda request: request.trail.time_ns if request.trail else request.start_ns)
            for request in requests[:_REQUESTS_PER_LOOK]:
                if not request.duration_ns:
                    self._sample(request, frames, now)
        for thread in self.threads().keys() - now.usage.keys():
            if usage := usage_of(thread, self._before.usage.get(thread)):
                now.usage[thread] = usage
            elif sys.platform == "linux" or len(self._idents) > _MAX_SAMPLES:
                self._idents.pop(thread, None)
                self._joined.pop(thread, None)
        self._before = now

    def threads(self) -> dict[int, int]:
        """Return Python's id of each of its threads, by the native id."""
        # `threading.enumerate` takes a lock, which under gevent is not for real threads.
        listed = list(vars(threading)["_active"].items())
        return {thread.native_id: ident for ident, thread in listed if thread.native_id} | self._idents

    def _sample(self, request: Request, frames: dict[int, FrameType], now: _Moment) -> None:
        trail = request.trail = request.trail or _Trail(request.start_ns)
        worker = request.origin[0] and request.origin[0]()
        thread, waiting, awaited = request.thread, list[FrameType](), None
        if helpers := list(request.helpers):
            thread = helpers[-1]
        elif hasattr(worker, "get_coro"):
            thread, waiting, awaited = self._find_work(request, trail, worker, now.time_ns)
        elif worker and (frame := without_collecting(partial(getattr, worker, "gr_frame"))):
            waiting, awaited = stack_of(frame), frame
        place = place_of(stack_of(frames.get(self._idents.get(thread, 0))))
        if awaited is None:
            sample = self._measure(request, trail, thread, place, now)
        else:
            state = "awaiting" if place is NOWHERE else "loop"
            sample = _Sample(now.time_ns, now.time_ns - trail.time_ns, place_of(waiting), state)
            sample.other, sample.awaited, trail.thread, trail.usage = place, id(awaited), 0, {}
            _acquit_loop(trail.samples, sample)
        trail.add(sample)

    def _find_work(
        self, request: Request, trail: _Trail, task: Any, now_ns: int
    ) -> tuple[int, list[FrameType], object]:
        """Return the thread to look at and, if the request is suspended, its stack and what it awaits."""
        asyncio, loop = sys.modules["asyncio"], task.get_loop()
        running = asyncio.current_task(loop)
        if running is task or (running and request.holds(_context_of(running))):
            return request.thread, [], None
        children = [child for each in trail.children if (child := each()) and not child.done()]
        if not children and now_ns - request.start_ns > _LONG_NS and now_ns > self._search_due_ns:
            start_ns = thread_time_ns()
            others = asyncio.all_tasks(loop) - {task}
            children = list(islice((t for t in others if request.holds(_context_of(t))), _REQUESTS_PER_LOOK))
            trail.children = list(map(weakref.ref, children))
            self._search_due_ns = now_ns + round((thread_time_ns() - start_ns) / _COST_SHARE)
        found = []
        for each in [*children, task]:
            coroutines = list(_awaits(each.get_coro()))
            if helper := _pool_thread(coroutines):
                self._idents[helper.native_id] = helper.ident
                return helper.native_id, [], None
            stack = without_collecting(partial(list, map(attrgetter("cr_frame"), reversed(coroutines))))
            found.append((list(filter(None, stack)), getattr(each, "_fut_waiter", None) or each))
        # A middleware awaits the task in which the handler runs, so a child says more than its parent.
        return request.thread, *max(found, key=lambda each: place_of(each[0]).leaf is not None)

    def _measure(self, request: Request, trail: _Trail, thread: int, place: Place, now: _Moment) -> _Sample:
        """Divide the time since the request's last sample by what the thread did in it."""
        start_ns, usage, earlier = trail.time_ns, usage_of(thread), trail.usage.get(thread)
        if usage:
            now.usage[thread] = usage
            joined_ns, cpu_ns = self._joined.get(thread, (0, 0))
            if thread == request.thread and not trail.samples:
                earlier = self._usage_when(thread, start_ns, request.origin[1], usage)
            elif thread in request.helpers and (joined_ns > start_ns or not earlier):
                start_ns = max(start_ns, joined_ns)
                earlier = self._usage_when(thread, joined_ns, cpu_ns, usage)
        trail.thread, trail.usage = thread, {thread: usage} if usage else {}
        sample = _Sample(now.time_ns, max(0, now.time_ns - start_ns), place)
        if not (usage and earlier):
            sample.state = "running"
            return sample
        sample.cpu_ns = usage.cpu_ns - earlier.cpu_ns
        sample.core_ns = max(0, usage.core_wait_ns - earlier.core_wait_ns)
        if now.late_ns > start_ns:
            sample.core_ns = max(sample.core_ns, now.throttled_ns - self._before.throttled_ns)
        # A first sample rests on an estimate, and so needs better evidence.
        if now.late_ns > start_ns - _ROUTINE_NS * bool(trail.samples):
            # If the sampler was starved, the lock explains the wakings better than an estimate does.
            if not trail.samples and now.time_ns - self._due_ns > sample.time_ns / 2:
                earlier = self._before.usage.get(thread, earlier)
            self._find_lock_wait(sample, thread, usage.wakings - earlier.wakings)
        return sample

    def _find_lock_wait(self, sample: _Sample, thread: int, wakings: int) -> None:
        """A thread that waits for the lock wakes after each switch interval to ask for it, unlike a sleeper.

        A loop of short sleeps wakes as often, so there must also be a holder, or a starved sampler.
        """
        blocked_ns, asked_ns = sample.time_ns - sample.cpu_ns - sample.core_ns, wakings * _switch_ns()
        starved_ns = sample.end_ns - self._due_ns
        if blocked_ns < _LEAST_NS or wakings < 2:
            return
        lock_ns = blocked_ns if 2 * asked_ns > blocked_ns else asked_ns
        sample.other = self._holder(thread, lock_ns)
        is_held = sample.other is not NOWHERE
        if is_held and starved_ns > sample.time_ns / 2 and lock_ns == blocked_ns:
            # Nobody got the lock, so a wait for a core on which to ask for it cost nothing more.
            sample.lock_ns, sample.core_ns = sample.time_ns - sample.cpu_ns, 0
        elif is_held or starved_ns > lock_ns / 4:
            sample.lock_ns = lock_ns

    def _usage_when(self, thread: int, time_ns: int, cpu_ns: int, latest: Usage) -> Usage:
        """Estimate a thread's totals at a moment since the last look, when it had used this CPU time."""
        before = self._before
        if (seen := before.usage.get(thread)) is None:  # it is new
            seen = Usage(0, 0, 0) if cpu_ns < _LONG_NS else latest
        used_ns = max(0, cpu_ns - seen.cpu_ns)
        growth, idle_ns = used_ns / max(seen.cpu_ns, _LONG_NS), max(0, time_ns - before.time_ns - used_ns)
        core_wait_ns = seen.core_wait_ns + min(round(seen.core_wait_ns * growth), idle_ns)
        return Usage(cpu_ns, core_wait_ns, round(seen.wakings * (1 + growth)))

    def _holder(self, waiter: int, waited_ns: int) -> Place:
        """Return where the thread is that computed most since the last look, if that can explain the wait."""
        threads, frames = self.threads(), frames_of_other_threads()
        used_ns = Counter[int]()
        for thread in threads.keys() - {waiter}:
            earlier = self._before.usage.get(thread)
            used_ns[thread] = (cpu_time_ns(thread) or 0) - (earlier.cpu_ns if earlier else 0)
        for thread, cpu_ns in used_ns.most_common(_REQUESTS_PER_LOOK):
            stack = stack_of(frames.get(threads[thread]))
            if cpu_ns > waited_ns / 4 and not is_in_engine(stack):
                return place_of(stack)
        return NOWHERE


def _is_due(request: Request, now_ns: int) -> bool:
    """The longer a stall has lasted, the fewer further samples it needs."""
    return not request.trail or now_ns - request.trail.time_ns > (now_ns - request.start_ns) / 6


def _switch_ns() -> int:
    return round(sys.getswitchinterval() * 1e9)


def _context_of(task: Any) -> Any:
    """`Task.get_context` came with Python 3.12."""
    if hasattr(task, "get_context"):
        return task.get_context()
    return next((each for each in gc.get_referents(task) if type(each) is Context), None)


def _awaits(coroutine: Any) -> Iterator[Any]:
    """Yield a suspended coroutine, the one that it awaits, and so on."""
    for _ in range(_MAX_AWAITS):
        if not hasattr(coroutine, "cr_await"):
            return
        yield coroutine
        coroutine = coroutine.cr_await


def _pool_thread(coroutines: list[Any]) -> Any:
    """Return the thread of anyio's pool that one of these coroutines waits for."""
    waiting = [each for each in coroutines if each.cr_code.co_name == "run_sync_in_worker_thread"]
    if not waiting:
        return None
    variables = gc.get_referents(waiting[-1])  # `f_locals` would make a copy that keeps them alive
    if thread := next((each for each in variables if issubclass(type(each), threading.Thread)), None):
        return thread
    # From anyio 4.17 on, only the thread knows of its job. That frame, and so the copy, ends with the job.
    contexts = [id(each) for each in variables if type(each) is Context]
    for ident, innermost in frames_of_other_threads().items():
        for frame in stack_of(innermost):
            if frame.f_code.co_qualname == "WorkerThread._run_job":
                if id(without_collecting(partial(getattr, frame, "f_locals")).get("context")) in contexts:
                    return vars(threading)["_active"].get(ident)
                break
    return None


def _acquit_loop(samples: list[_Sample], latest: _Sample) -> None:
    """A task that still awaits the same thing after the loop has moved on was not held up by the loop."""
    for sample in reversed(samples):
        is_same_wait = (sample.awaited, sample.place) == (latest.awaited, latest.place)
        if not is_same_wait or sample.state != "loop" or sample.other.function == latest.other.function:
            break
        sample.state = "awaiting"


def _thinned(samples: list[_Sample]) -> list[_Sample]:
    """Let one sample stand for each pair in the older half, so that a request may last for ever."""
    half = _MAX_SAMPLES // 2
    for dropped, kept in zip(samples[:half:2], samples[1:half:2], strict=True):
        for name in ("time_ns", "cpu_ns", "core_ns", "lock_ns"):
            setattr(kept, name, getattr(kept, name) + getattr(dropped, name))
    return samples[1:half:2] + samples[half:]


def _entries(samples: list[_Sample]) -> list[dict[str, Any]]:
    """Add up the samples by state and place, and return the largest sums."""
    times_ns, counts = Counter[tuple[str, Place]](), Counter[tuple[str, Place]]()
    core_ns = 0
    for sample in reversed(samples):
        # The system tells of a wait for a core when it ends, so a part may belong to earlier samples.
        core_ns += sample.core_ns
        idle_ns = 0 if sample.state else max(0, sample.time_ns - sample.cpu_ns)
        own_core_ns = min(core_ns, idle_ns)
        core_ns -= own_core_ns
        lock_ns = min(sample.lock_ns, idle_ns - own_core_ns)
        parts_ns = {("core", NOWHERE): own_core_ns, ("lock", sample.other): lock_ns}
        if sample.state == "loop":
            parts_ns["loop", sample.other] = sample.time_ns
        elif sample.place is not NOWHERE and not sample.is_in_model:
            waiting_ns = idle_ns - own_core_ns - lock_ns
            state = sample.state or ("waiting" if waiting_ns > sample.cpu_ns else "computing")
            parts_ns[state, sample.place] = sample.time_ns - own_core_ns - lock_ns
        for key, time_ns in parts_ns.items():
            if time_ns > (_LEAST_NS if key[0] in ("core", "lock") else 0):
                times_ns[key] += time_ns
                counts[key] += 1
    return [
        {"state": state, "time_ns": time_ns, "samples": counts[state, place], **place._asdict()}
        for (state, place), time_ns in times_ns.most_common(_MAX_ENTRIES)
    ]


SAMPLER = StackSampler()
