"""What `optap run` tells the processes that it starts, through their environment."""

from __future__ import annotations

import os
from typing import NamedTuple

DEFAULT_BUDGET = 0.02
_OUT, _EVERY, _BUDGET = "OPTAP_RUN_OUT", "OPTAP_RUN_EVERY", "OPTAP_RUN_BUDGET"
_OUTERMOST = "OPTAP_RUN_PID"
_BOOTSTRAP = __file__.rpartition(os.sep)[0] + os.sep + "bootstrap"


class Settings(NamedTuple):
    """With no `out` nothing is recorded. With no `every`, runs are sampled within the `budget`."""

    out: str | None = None
    every: int | None = None
    budget: float | None = None

    @classmethod
    def inherited(cls) -> Settings:
        every, budget = os.environ.get(_EVERY), os.environ.get(_BUDGET)
        return cls(os.environ.get(_OUT), int(every) if every else None, float(budget) if budget else None)

    def environment(self) -> dict[str, str]:
        """Return this process's environment, changed so that any Python started in it is observed."""
        variables = unobserved_environment()
        given = zip((_OUT, _EVERY, _BUDGET), self, strict=True)
        variables.update({name: str(value) for name, value in given if value is not None})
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


def outermost_pid() -> int:
    """Return the first Python process in this one's ancestry under `optap run`. The first to ask is it."""
    return int(os.environ.setdefault(_OUTERMOST, str(os.getpid())))
