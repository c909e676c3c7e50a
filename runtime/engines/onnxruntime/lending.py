"""Profiles a run that has the application's own RunOptions, which other threads may be using too.

They cannot be replaced by a copy: their entries and adapters cannot be listed, and `terminate` may be set at
any time. onnxruntime reads their profiling switch once, as a run starts, and then empties the profile's file.
So the switch is on for one starting run at a time, until its file is seen to be emptied.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

from instrument import call_after_fork
from runtime.engines.onnxruntime.captures import MemoryCapture
from runtime.engines.onnxruntime.profiler import RunProfiler
from runtime.engines.onnxruntime.switch import ProfilingSwitch
from runtime.errors import PlanError

_MARK = b" "
_POLL_S, _LONGEST_WAIT_S = 50e-6, 0.5


class BorrowedCapture(MemoryCapture):
    """Serves one run."""

    is_over = False

    def __init__(self, switch: ProfilingSwitch, options: Any) -> None:
        super().__init__(switch, options)
        os.write(self._descriptor, _MARK)

    def is_awaited(self) -> bool:
        """Return whether its run may still read the switch."""
        return not self.is_over and os.fstat(self._descriptor).st_size == len(_MARK)

    def switch_off(self) -> None:
        self._switch.disable(self.options)


class _Link(weakref.ref[object]):
    """A weak reference to the options by which every tap finds the same loan."""

    loan: Loan


class Loan:
    """Keeps the books of one RunOptions. Each call that uses them lies between `enter` and `leave`."""

    def __init__(self, options: Any) -> None:
        self._starting: BorrowedCapture | None = None
        self._lock, self._plain_calls = threading.RLock(), 0
        link = _Link(options, lambda _: None)  # without a callback, it might be shared
        link.loan = self
        weakref.finalize(options, id, link).atexit = False  # this keeps the link for as long as the options
        call_after_fork(self._after_fork)

    @staticmethod
    def of(options: Any) -> Loan:
        def first() -> Loan | None:
            loans = [link.loan for link in weakref.getweakrefs(options) if isinstance(link, _Link)]
            return loans[-1] if loans else None  # the oldest, should two threads have made one each

        return first() or (Loan(options) and first())  # type: ignore[return-value]

    def enter(self, options: Any, profiler: RunProfiler | None) -> BorrowedCapture | None:
        """Return a capture if there is a `profiler` and no unprofiled call might see the switch go on."""
        with self._lock:
            if starting := self._starting:
                deadline_s = time.monotonic() + _LONGEST_WAIT_S
                while starting.is_awaited() and time.monotonic() < deadline_s:
                    time.sleep(_POLL_S)
                self._switch_off()
            if profiler and profiler.capture_type is MemoryCapture and not self._plain_calls:
                with suppress(PlanError):  # they are of a subclass
                    try:
                        self._starting = BorrowedCapture(profiler.switch, options)
                    except OSError:
                        profiler.switch.disable(options)
                    else:
                        return self._starting
            self._plain_calls += 1
            return None

    def leave(self, capture: BorrowedCapture | None) -> bytes:
        """Take what `enter` gave, and return the text of the profile, if there is one."""
        if capture:
            capture.is_over = True
        with self._lock:
            if capture is None:
                self._plain_calls = max(0, self._plain_calls - 1)
                return b""
            if self._starting is capture:
                self._switch_off()
        return capture.take().removeprefix(_MARK)

    def _switch_off(self) -> None:
        starting, self._starting = self._starting, None
        if starting:
            starting.switch_off()

    def _after_fork(self) -> None:
        self._lock, self._plain_calls = threading.RLock(), 0
        self._switch_off()
