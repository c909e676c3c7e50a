"""What `optap run` tells the processes that it starts, through their environment."""

from __future__ import annotations

import os
from typing import NamedTuple

DEFAULT_BUDGET = 0.02
_OUT, _EVERY, _BUDGET = "OPTAP_RUN_OUT", "OPTAP_RUN_EVERY", "OPTAP_RUN_BUDGET"
_METRICS, _OTEL = "OPTAP_RUN_METRICS", "OPTAP_RUN_OTEL"
_OUTERMOST = "OPTAP_RUN_PID"
_IN_USE = "in-use"
_BOOTSTRAP = __file__.rpartition(os.sep)[0] + os.sep + "bootstrap"


class Settings(NamedTuple):
    """Where runs go, and which. With no `every`, they are sampled within the `budget`."""

    out: str | None = None
    every: int | None = None
    budget: float | None = None
    metrics: str | None = None
    """The folder from which the Prometheus endpoint serves."""
    otel: bool = False

    @property
    def records(self) -> bool:
        return bool(self.out or self.metrics or self.otel)

    @classmethod
    def inherited(cls) -> Settings:
        every, budget = os.environ.get(_EVERY), os.environ.get(_BUDGET)
        sampling = int(every) if every else None, float(budget) if budget else None
        return cls(os.environ.get(_OUT), *sampling, os.environ.get(_METRICS), _OTEL in os.environ)

    def environment(self) -> dict[str, str]:
        """Return this process's environment, changed so that any Python started in it is observed."""
        variables = unobserved_environment()
        given = zip((_OUT, _EVERY, _BUDGET, _METRICS, _OTEL), self, strict=True)
        variables.update({name: str(value) for name, value in given if value})
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOTSTRAP, variables.get("PYTHONPATH")]))
        variables.setdefault("ORT_DISABLE_TELEMETRY", "1")
        return variables


def unobserved_environment() -> dict[str, str]:
    """Return this process's environment without what `optap run` needs."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("OPTAP_RUN_")}
    entries = variables.pop("PYTHONPATH", "").split(os.pathsep)
    if path := os.pathsep.join(entry for entry in entries if entry != _BOOTSTRAP):
        variables["PYTHONPATH"] = path
    return variables


def hold_metrics(folder: str) -> None:
    """Keep the endpoint serving until this process and its forks have ended.

    The lock is held by a mapping of the file, and not by a descriptor, which a daemon would close. Python's
    own `mmap` would keep a descriptor too.
    """
    import ctypes
    import fcntl
    import mmap

    descriptor = os.open(f"{folder}/{_IN_USE}", os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        map_file = ctypes.CDLL(None).mmap
        map_file(None, ctypes.c_size_t(1), mmap.PROT_READ, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
    finally:
        os.close(descriptor)


def wait_for_metrics_holders(folder: str) -> None:
    """Return once no process is left that called `hold_metrics`."""
    import fcntl

    fcntl.flock(os.open(f"{folder}/{_IN_USE}", os.O_RDONLY | os.O_CREAT, 0o600), fcntl.LOCK_EX)


def outermost_pid() -> int:
    """Return the first Python process in this one's ancestry under `optap run`. The first to ask is it."""
    return int(os.environ.setdefault(_OUTERMOST, str(os.getpid())))
