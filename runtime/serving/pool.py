"""Instances of one plan, so that threads can run side by side."""

from __future__ import annotations

import threading
from collections.abc import Callable
from time import perf_counter_ns

from runtime.planning.plans import Plan


class PlanPool:
    """Grows on demand up to `limit` instances; beyond that, callers wait their turn."""

    def __init__(self, name: str, build: Callable[[], Plan], limit: int) -> None:
        self.name = name
        self._build = build
        self._limit, self._room = limit, limit - 1
        self.waiting = 0
        self._changed = threading.Condition()
        self.first = build()
        self.idle = [self.first]

    def take(self) -> Plan:
        """The most recently used idle instance, whose memory is the likeliest to be in cache."""
        try:
            return self.idle.pop()
        except IndexError:
            return self._grow_or_wait()

    def give_back(self, plan: Plan) -> None:
        plan.last_run_ns = perf_counter_ns()
        self.idle.append(plan)
        if self.waiting:
            self.wake()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify()

    def after_fork(self, *, drops_instances: bool) -> None:
        """Instances that other threads were running are lost, and their places free."""
        if drops_instances:
            self._inherited = self.idle  # never freed, which would wait for their threads
            self.idle = []
        self._changed, self.waiting = threading.Condition(), 0
        self._room = self._limit - len(self.idle)

    def _grow_or_wait(self) -> Plan:
        with self._changed:
            self.waiting += 1
            try:
                while not self._room:
                    try:
                        return self.idle.pop()
                    except IndexError:
                        self._changed.wait()
            finally:
                self.waiting -= 1
            self._room -= 1
        try:
            return self._build()
        except BaseException:
            with self._changed:
                self._room += 1
                self._changed.notify()
            raise
