"""What `optap run` tells the processes that it starts, through their environment."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

DEFAULT_BUDGET = 0.02
MAX_SIZE_HELP = (
    "Keep the log's whole folder within this size, such as 500MB or 2GiB, by deleting its oldest detail and"
    " then its oldest rows. By default, what this command writes keeps to 1GB, and nothing else is deleted."
)
_DEFAULT_MAX_BYTES, _LEAST_MAX_BYTES = 10**9, 32_000
_PREFIX = "OPTAP_RUN_"
_NOT_TEXT: dict[str, type] = {"every": int, "budget": float, "otel": bool, "max_bytes": int}
_IN_USE = "in-use"
_BOOTSTRAP = __file__.rpartition(os.sep)[0] + os.sep + "bootstrap"


class Settings(NamedTuple):
    """Where calls go, and which get detail. With no `every`, those are chosen within the `budget`."""

    out: str | None = None
    every: int | None = None
    budget: float | None = None
    metrics: str | None = None
    """The folder from which the Prometheus endpoint serves."""
    otel: bool = False
    max_bytes: int | None = None
    group: str | None = None
    """With `max_bytes`, the log's limit: see `size_limit`."""
    capture: str | None = None
    """The folder in which `optap tune` collects the models and their inputs, in place of tapping them."""
    requests: str | None = None
    """The functions whose calls are requests, each as MODULE:FUNCTION, with spaces between them."""
    since: str | None = None
    """When the command began, if its log held runs already."""

    @property
    def records(self) -> bool:
        return bool(self.out or self.metrics or self.otel)

    @classmethod
    def inherited(cls) -> Settings:
        given = {name: os.environ.get(_PREFIX + name.upper()) for name in cls._fields}
        return cls(**{name: _NOT_TEXT.get(name, str)(text) for name, text in given.items() if text})

    def environment(self) -> dict[str, str]:
        """Return this process's environment, changed so that any Python started in it is observed."""
        variables = unobserved_environment()
        variables |= {_PREFIX + name.upper(): str(value) for name, value in self._asdict().items() if value}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOTSTRAP, variables.get("PYTHONPATH")]))
        variables.setdefault("ORT_DISABLE_TELEMETRY", "1")
        return variables


def size_limit(out: str | None, max_size: str | None) -> tuple[int | None, str | None]:
    """Return the `max_total_bytes` and `group` for the sinks of one command, or raise ValueError.

    `out` is the log's absolute path or its URI, and `max_size` is what --max-size was given.
    """
    is_local = out is not None and "://" not in out
    if max_size is None:
        return (_DEFAULT_MAX_BYTES, os.urandom(6).hex()) if is_local else (None, None)
    if out is None:
        raise ValueError("--max-size limits a log; add --out LOG")
    if not is_local:
        raise ValueError("--max-size needs a local folder; give the bucket a lifecycle rule instead")
    size = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) *(?:([kmgt])(i?))?b?", max_size.strip().lower())
    if not size:
        raise ValueError(f"--max-size is a size such as 500MB or 2GiB, not {max_size!r}")
    max_bytes = round(float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " "))
    if max_bytes < _LEAST_MAX_BYTES:
        raise ValueError(f"--max-size must be at least 32kB, not {max_bytes:,} bytes; give one such as 500MB")
    return min(max_bytes, 2**62), None


def unobserved_environment() -> dict[str, str]:
    """Return this process's environment without what `optap run` needs."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(_PREFIX)}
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
    return int(os.environ.setdefault(f"{_PREFIX}PID", str(os.getpid())))
