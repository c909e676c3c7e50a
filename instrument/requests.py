"""The application's requests. Each holds the calls of every model that it uses, on any bus.

A request belongs to the process and to no bus, so the requests in flight and their observers are kept here.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import weakref
from collections.abc import Callable, Mapping
from threading import get_native_id
from time import perf_counter_ns
from typing import Any, TypeVar, cast

from instrument.annotations import CURRENT_BLOCK, MAX_TEXT_LENGTH, Value, annotate, bounded, current_context
from instrument.core.events import Source, Status
from instrument.errors import UsageError
from instrument.pauses import PAUSES, paused_ns

_Function = TypeVar("_Function", bound=Callable[..., Any])

_MAX_INTERVALS = 512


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
    model_name: str | None = None
    """For a `generate`, the name of the model. This field and the five below are None for other requests."""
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

    def __init__(self, name: str, outer: Request | None) -> None:
        self.name, self.outer, self.id, self.source = name, outer, next(_process.ids), _process.source
        self._intervals_ns: list[tuple[int, int]] = []
        self.thread, self.start_ns = get_native_id(), perf_counter_ns()

    def add_call(self, start_ns: int, end_ns: int) -> None:
        """The bus calls this for each call of a model, from any thread."""
        self.calls += 1
        self._intervals_ns.append((start_ns, end_ns))
        if not self.calls % _MAX_INTERVALS:  # a request may be one loop over a whole data set
            self._add_up_calls()
        if self.outer:
            self.outer.add_call(start_ns, end_ns)

    def end(self, *, failed: bool = False) -> None:
        """End it and tell the observers. Any thread may call it, and later calls do nothing."""
        end_ns = perf_counter_ns()
        if _process.in_flight.pop(self.id, None) is None:  # it has ended, or began before a fork
            return
        self.duration_ns, self.name = end_ns - self.start_ns, bounded(str(self.name), MAX_TEXT_LENGTH)
        self.status = Status.ERROR if failed else self.status
        self._add_up_calls()
        self.model_ns = min(self.model_ns, self.duration_ns)
        if PAUSES[-1][0] > self.start_ns:
            self.gc_ns = paused_ns(self.start_ns, end_ns, 0)
        for hook, subscriptions in list(_hooks.items()):
            # One sink may be attached to many models, and must still get each request once.
            for subscription in itertools.islice(filter(None, (each() for each in tuple(subscriptions))), 1):
                try:
                    hook(self)
                except Exception as error:
                    subscription.fail(error)

    def _add_up_calls(self) -> None:
        """Calls may overlap, on several threads or one inside another, and that time counts once."""
        intervals_ns, self._intervals_ns, reached_ns = self._intervals_ns, [], 0
        for start_ns, end_ns in sorted(intervals_ns):
            if end_ns > reached_ns:
                self.model_ns += end_ns - max(start_ns, reached_ns)
                reached_ns = end_ns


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
        outer = current_request()
        opened = self._request = Request(self._name, outer)
        self._block = annotate(**self._attributes)
        self._block.enter(opened)
        opened.attributes, opened.trace_id, *_ = current_context()
        _process.in_flight[opened.id] = opened
        return opened

    def __exit__(self, error_type: type[BaseException] | None, *exc_info: object) -> None:
        try:
            self._block.__exit__()
        finally:
            self._request.end(failed=error_type not in (None, GeneratorExit))

    def __call__(self, function: _Function) -> _Function:
        name, attributes = self._name, self._attributes

        @functools.wraps(function)
        def requested(*args: Any, **kwargs: Any) -> Any:
            with request(name, **attributes):
                return function(*args, **kwargs)

        @functools.wraps(function)
        async def requested_coroutine(*args: Any, **kwargs: Any) -> Any:
            with request(name, **attributes):
                return await function(*args, **kwargs)

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError("a request would time only the making of a generator; use `with` inside it")
        return cast(_Function, requested_coroutine if inspect.iscoroutinefunction(function) else requested)


def current_request() -> Request | None:
    """Return the innermost request that the calling thread or task is in, and that has not ended."""
    found: Request | None = CURRENT_BLOCK.get()[3]
    while found and found.duration_ns:
        found = found.outer
    return found


def follow_requests(subscription: Any, *, is_following: bool) -> None:
    """Start or stop giving every request of the process to a subscription's hooks."""
    for hook in subscription.hooks.requests:
        forget = functools.partial(_forget, hook)
        if is_following:
            _hooks.setdefault(hook, {})[weakref.ref(subscription, forget)] = None
        else:
            forget(weakref.ref(subscription))


def _forget(hook: Callable[[Request], object], subscription: weakref.ref[Any]) -> None:
    subscriptions = _hooks.get(hook, {})
    subscriptions.pop(subscription, None)
    if not subscriptions:
        _hooks.pop(hook, None)


class _Process:
    """What the requests of one process share. A forked child starts afresh."""

    def __init__(self) -> None:
        self.source = Source.of_now()
        self.ids = itertools.count(int.from_bytes(os.urandom(4)) >> 1 << 32)
        self.in_flight: weakref.WeakValueDictionary[int, Request] = weakref.WeakValueDictionary()


_process = _Process()
_hooks: dict[Callable[[Request], object], dict[weakref.ref[Any], None]] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process.__init__)  # type: ignore[misc]
