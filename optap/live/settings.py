"""What `optap run` tells the processes that it starts, through their environment."""

from __future__ import annotations

import os
from typing import NamedTuple

DEFAULT_BUDGET = 0.02
_OUT, _EVERY, _BUDGET = "OPTAP_RUN_OUT", "OPTAP_RUN_EVERY", "OPTAP_RUN_BUDGET"
_METRICS, _OTEL = "OPTAP_RUN_METRICS", "OPTAP_RUN_OTEL"
_OUTERMOST = "OPTAP_RUN_PID"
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


def lock_metrics(folder: str, *, is_writer: bool) -> None:
    """Hold a lock until this process and its forks end. Writers share it, and the endpoint waits for it."""
    import fcntl

    descriptor = os.open(f"{folder}/in-use", os.O_RDONLY | os.O_CREAT, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB if is_writer else fcntl.LOCK_EX)


def outermost_pid() -> int:
    """Return the first Python process in this one's ancestry under `optap run`. The first to ask is it."""
    return int(os.environ.setdefault(_OUTERMOST, str(os.getpid())))
