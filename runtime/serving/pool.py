"""Instances of one plan, so that threads can run side by side."""

from __future__ import annotations

import ctypes
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from weakref import WeakSet

from runtime.plans import Plan

_log = logging.getLogger("optap")

_RECHECK_S = 0.05


class Instance:
    """A place in a pool. If an interrupt makes a caller drop it, it is freed and the place opens again."""

    plan: Plan
    last_run_ns = 0
    """Zero until it has run."""


class PlanPool:
    """Grows on demand up to `limit` instances. Beyond that, callers wait their turn.

    With a limit of 1, or a plan that is thread-safe, all callers get the same instance. With `grows_aside`,
    new instances are built on another thread, and the caller takes whichever is free first.
    """

    def __init__(self, build: Callable[[], Plan], limit: int, *, grows_aside: bool = False) -> None:
        self._build, self._limit, self._grows_aside = build, limit, grows_aside
        first = Instance()
        first.plan = build()
        self._instances = WeakSet([first])
        self._is_shared = limit == 1 or first.plan.is_thread_safe
        self._shared = first if self._is_shared else None
        self._idle = [] if self._is_shared else [first]
        self._waiting = 0
        self._wakings: SimpleQueue[None] = SimpleQueue()

    def take(self) -> Instance:
        """Return the most recently used idle instance, whose memory is the likeliest to be in cache."""
        try:
            return self._shared or self._idle.pop()
        except IndexError:
            return self._grow_or_wait()

    def give_back(self, instance: Instance) -> None:
        if self._is_shared:
            self._shared = instance
        else:
            self._idle.append(instance)
        if self._waiting:
            self._wakings.put(None)

    def after_fork(self, *, drops_instances: bool) -> None:
        """Free the places of instances that other threads were running, or with `drops_instances` of all."""
        if drops_instances:
            for instance in self._instances:  # freeing one would wait for threads that the child lacks
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(instance.plan))
            self._idle, self._shared = [], None
        self._instances = WeakSet(filter(None, [*self._idle, self._shared]))
        self._waiting, self._wakings = 0, SimpleQueue()

    def _grow_or_wait(self) -> Instance:
        has_asked = False
        try:
            self._waiting += 1
            while True:
                with suppress(IndexError):
                    return self._shared or self._idle.pop()
                if not has_asked and len(self._instances) < (1 if self._is_shared else self._limit):
                    instance, has_asked = Instance(), True
                    self._instances.add(instance)
                    if not self._grows_aside or len(self._instances) == 1:
                        instance.plan = self._build()
                        return instance
                    threading.Thread(
                        target=self._grow, args=[instance], name="optap plan", daemon=True
                    ).start()
                    del instance
                with suppress(Empty):
                    self._wakings.get(timeout=_RECHECK_S)
                has_asked = has_asked and bool(self._instances)
        finally:
            self._waiting -= 1

    def _grow(self, instance: Instance) -> None:
        try:
            instance.plan = self._build()
        except Exception as error:
            self._limit = max(1, len(self._instances) - 1)
            _log.warning("observed requests will take turns: %s", error)
        else:
            self.give_back(instance)
