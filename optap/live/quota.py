"""A sampler by which several processes take an exact number of runs between them."""

from __future__ import annotations

import os
import threading
from pathlib import Path

from instrument import Sampler, call_after_fork
from sinks.process.descriptors import OwnFile


class Tally:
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
    """Takes the runs that `sampler` picks, or every run, for as long as the tally allows."""

    def __init__(self, tally: Tally, sampler: Sampler | None) -> None:
        self._tally, self._sampler = tally, sampler
        self.tracks_cost = sampler is not None and getattr(sampler, "tracks_cost", True)
        self.skip = getattr(sampler, "skip", None)

    def decide(self) -> float:
        weight = self._sampler.decide() if self._sampler else 1.0
        return weight if weight and self._tally.take() else 0.0

    def record(self, observed: bool, duration_ns: int) -> None:
        if self._sampler:
            self._sampler.record(observed, duration_ns)
