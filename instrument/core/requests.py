"""The application's requests. Each holds the calls of every model that it uses, on any bus.

A request belongs to the process and to no bus, so the requests in flight and their observers are kept here.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from threading import get_native_id
from time import perf_counter_ns
from typing import Any, TypeVar, cast

from instrument.annotations import (
    CURRENT_BLOCK,
    MAX_TEXT_LENGTH,
    Value,
    annotate,
    bounded,
    current_context,
    leave_requests,
)
from instrument.core.events import Source, Status
from instrument.errors import UsageError, raise_if_interruption
from instrument.pauses import PAUSES, paused_ns

Function = TypeVar("Function", bound=Callable[..., Any])

_MAX_INTERVALS = 512
_KEPT_STRETCHES = 64
_LONG_NS = 10_000_000


class Request:
    """One request of the application. Observers get it once it has ended, and must not change it."""

    name: str
    """It may be set at any time before the end, as when a route becomes known."""
    id: int
    """No other request has it, in any process."""
    outer: Request | None
    """The request that it lies in, as a `generate` may lie in a web request."""
    source: Source
    thread: int
    """The operating system's id of the thread that began it."""
    start_ns: int
    duration_ns = 0
    status: int = Status.OK
    """`Status.ERROR` if it raised. Whoever opened it may also set that, as for an HTTP status of 500."""
    attributes: Mapping[str, Value] = {}
    trace_id = ""
    calls = 0
    """How many calls of models it held, with those of the requests inside it."""
    model_ns = 0
    """For how long at least one of those calls was running."""
    gc_ns = 0
    """How long Python's garbage collector ran during it, on any thread."""
    load_ns = 0
    """How long it spent loading models."""
    phase = ""
    """In a `generate`, `PREFILL` until the first token has been chosen, and then `DECODE`."""
    model_name: str | None = None
    """For a `generate`, the name of the model. This field and the six below are None for other requests."""
    model_origin: str | None = None
    """What the model was loaded from, such as its name on a hub."""
    first_token_ns: int | None = None
    """How long after its start the first new token had been chosen. It is None if there was none."""
    decode_ns: int | None = None
    """How long it took from the first new token to the last."""
    prompt_tokens: int | None = None
    """The length of each prompt, with its padding. It is None for a prompt that is sound or an image."""
    output_tokens: int | None = None
    """How many tokens were added to the longest sequence."""
    batch_size: int | None = None
    """How many prompts it was given."""
    block: list[Any] | None = None
    """Until it ends, the block of `annotate` through which calls find it."""
    stacks: list[dict[str, Any]] | None = None
    """What its stack samples found, the longest first, as in the log's column of this name."""
    helpers: Sequence[int] = ()
    """The threads that are inside its `run` just now."""
    origin: Any = None
    trail: Any = None
    """These two are the stack sampler's own notes."""

    def __init__(self, name: str, outer: Request | None) -> None:
        self.name, self.outer, self.id, self.source = name, outer, next(_process.ids), _process.source
        self._intervals_ns: list[tuple[int, int]] = []
        self._stretches_ns: list[tuple[int, int]] = []
        self.thread, self.start_ns = get_native_id(), perf_counter_ns()

    def add_call(self, start_ns: int, end_ns: int) -> None:
        """The bus calls this for each call of a model, from any thread."""
        if not self.duration_ns:
            self.calls += 1
            self._intervals_ns.append((start_ns, end_ns))
            if not self.calls % _MAX_INTERVALS:  # a request may be one loop over a whole data set
                self._shorten_calls()
        if self.outer:
            self.outer.add_call(start_ns, end_ns)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function on a thread that works for this request meanwhile."""
        if (watcher := _process.watcher) is None:
            return function(*args, **kwargs)
        helpers = vars(self).setdefault("helpers", [])
        helpers.append(thread := watcher.add_thread())
        try:
            return function(*args, **kwargs)
        finally:
            helpers.remove(thread)

    def holds(self, context: Context | None) -> bool:
        """Return whether the task that has this context works for it, or for a request inside it."""
        block = context.get(CURRENT_BLOCK) if context else None
        found = block and block[3]
        while found and found is not self:
            found = found.outer
        return found is self

    def end(self, *, failed: bool = False) -> None:
        """End it and tell the observers. Any thread may call it, and later calls do nothing."""
        end_ns = perf_counter_ns()
        if _process.in_flight.pop(self.id, None) is None:  # it has ended, or began before a fork
            return
        self.duration_ns, self.name = end_ns - self.start_ns or 1, bounded(str(self.name), MAX_TEXT_LENGTH)
        if block := self.block:  # the tasks that it started may go on, and are no part of it
            self.block, block[2:] = None, (None, self.outer)
        if failed:
            self.status = Status.ERROR
        if self.calls:
            self.model_ns = min(_length_ns(self._take_stretches()), self.duration_ns)
        if PAUSES[-1][0] > self.start_ns:
            self.gc_ns = paused_ns(self.start_ns, end_ns, 0)
        if (self.trail or self.duration_ns > _LONG_NS) and self.origin and (watcher := _process.watcher):
            watcher.finish(self)
        for hook in tuple(_hooks):  # one sink may be attached to many models, and is here once
            try:
                hook(self)
            except Exception as error:
                raise_if_interruption(error)
                for subscription in filter(None, [each() for each in tuple(_hooks.get(hook, ()))]):
                    subscription.fail(error)

    def _take_stretches(self) -> list[tuple[int, int]]:
        """Hand over the stretches of time in which a call was running, in order.

        Calls may overlap, on several threads or one inside another, and that time counts once.
        """
        intervals_ns, self._intervals_ns = self._intervals_ns, []
        earlier_ns, self._stretches_ns = self._stretches_ns, []
        if self.trail and (watcher := _process.watcher):
            for start_ns, end_ns in intervals_ns:
                watcher.leave_out(self, start_ns, end_ns)
        stretches_ns, reached_ns = [], 0
        for start_ns, end_ns in sorted(earlier_ns + intervals_ns):
            if end_ns > reached_ns:
                stretches_ns.append((max(start_ns, reached_ns), end_ns))
                reached_ns = end_ns
        return stretches_ns

    def _shorten_calls(self) -> None:
        """Join all but the latest stretches into one that is as long as they are together, to bound memory.

        They are not simply added up, because a call that is still running may turn out to cover them.
        """
        stretches_ns = self._take_stretches()
        if older_ns := stretches_ns[:-_KEPT_STRETCHES]:
            end_ns = older_ns[-1][1]
            stretches_ns[:-_KEPT_STRETCHES] = [(end_ns - _length_ns(older_ns), end_ns)]
        self._stretches_ns.extend(stretches_ns)


def _length_ns(stretches_ns: list[tuple[int, int]]) -> int:
    return sum(end_ns - start_ns for start_ns, end_ns in stretches_ns)


class request:
    """Make a `with` block, or each call of a function, a request with this name and these attributes.

    It holds the calls of every model inside it: on the calling thread or asyncio task, and in the tasks that
    it starts. The attributes are those of `annotate`, so each call carries them too. Entering gives the
    `Request`. One object is one `with` block at a time; as a decorator it serves any number of calls at once.
    """

    def __init__(self, name: str, /, **attributes: object) -> None:
        if not isinstance(name, str):
            raise UsageError(f'a request needs a name, as in optap.request("search"), not {name!r}')
        self._name, self._attributes = name, attributes

    def __enter__(self) -> Request:
        opened = self._request = Request(self._name, current_request())
        self._block = annotate(**self._attributes)
        try:
            opened.block = self._block.enter(opened)
            opened.attributes, opened.trace_id = current_context()[:2]
            _process.in_flight[opened.id] = opened
            if watcher := _process.watcher:
                watcher.begin(opened)
        except BaseException:  # a signal's, after which `__exit__` is not called
            self.__exit__(BaseException)
            raise
        return opened

    def note_trace(self) -> None:
        """Give the request the caller's trace, if it began before there was one."""
        self._request.trace_id = self._request.trace_id or current_context()[1]

    def pause(self) -> None:
        """Step out of the request without ending it, as a generator does when it yields."""
        self._block.__exit__()

    def resume(self) -> None:
        """Step into it again, on any thread."""
        if self._request.block:
            self._request.block = self._block.enter(self._request)

    def __exit__(self, error_type: type[BaseException] | None, *exc_info: object) -> None:
        try:
            self._block.__exit__()
        finally:
            self._request.end(failed=error_type not in (None, GeneratorExit))

    def __call__(self, function: Function) -> Function:
        return decorated(function, functools.partial(request, self._name, **self._attributes), "request")


def decorated(function: Function, new_block: Callable[[], Any], what: str) -> Function:
    """Return a function or a coroutine function that makes each call inside `with new_block():`."""

    @functools.wraps(function)
    def in_block(*args: Any, **kwargs: Any) -> Any:
        with new_block():
            return function(*args, **kwargs)

    @functools.wraps(function)
    async def awaited_in_block(*args: Any, **kwargs: Any) -> Any:
        with new_block():
            return await function(*args, **kwargs)

    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"a {what} would time only the making of a generator; use `with` inside it")
    return cast(Function, awaited_in_block if inspect.iscoroutinefunction(function) else in_block)


def current_request() -> Request | None:
    """Return the innermost request that the calling thread or task is in, and that has not ended."""
    found: Request | None = CURRENT_BLOCK.get()[3]
    while found and found.duration_ns:
        found = found.outer
    return found


def carried(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that, on any thread, runs in the caller's request and with the caller's attributes.

    No other context variable goes with it. Outside a request, it is the function itself.
    """
    block, found = CURRENT_BLOCK.get(), current_request()
    if found is None:
        return function

    def run_in_request(*args: Any, **kwargs: Any) -> Any:
        before = CURRENT_BLOCK.get()
        try:
            CURRENT_BLOCK.set(block)
            return found.run(function, *args, **kwargs)
        except BaseException as error:
            traceback = error.__traceback__
            while traceback and traceback.tb_frame.f_globals is globals():  # as without optap
                traceback = traceback.tb_next
            error.__traceback__ = traceback
            raise
        finally:
            CURRENT_BLOCK.set(before)

    return run_in_request


def process_source() -> Source:
    """Return the source of what belongs to this process and to no bus."""
    return _process.source


def are_requests_followed() -> bool:
    """Say whether any observer would hear of a request."""
    return bool(_hooks)


def requests_in_flight() -> list[Request]:
    """Return the requests that have begun and not ended, for as long as something samples their stacks."""
    return list(_process.in_flight.values()) if _process.watcher else []


def follow_requests(subscription: Any, *, is_following: bool) -> None:
    """Start or stop giving every request of the process to a subscription's hooks."""
    for hook in subscription.hooks.requests:
        forget = functools.partial(_forget, hook)
        if is_following:
            _hooks.setdefault(hook, {})[weakref.ref(subscription, forget)] = None
            _choose_watcher()
        else:
            forget(weakref.ref(subscription))


def _forget(hook: Callable[[Request], object], subscription: weakref.ref[Any]) -> None:
    subscriptions = _hooks.get(hook, {})
    subscriptions.pop(subscription, None)
    if not subscriptions:
        _hooks.pop(hook, None)
        _choose_watcher()


def _choose_watcher() -> None:
    """Stacks are sampled only while a sink that keeps them gets the requests. It brings the sampler."""
    watchers = [getattr(getattr(hook, "__self__", None), "request_watcher", None) for hook in list(_hooks)]
    _process.watcher = next(filter(None, watchers), None)


class _Process:
    """What the requests of one process share. A forked child starts afresh."""

    watcher: Any = None

    def __init__(self) -> None:
        self.source = Source.of_now()
        self.ids = itertools.count(int.from_bytes(os.urandom(4)) >> 1 << 32)
        self.in_flight: dict[int, Request] = {}


_process = _Process()
_hooks: dict[Callable[[Request], object], dict[weakref.ref[Any], None]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.__init__)  # type: ignore[misc]
    os.register_at_fork(after_in_child=leave_requests)  # or a pool's worker would stay in one for good
