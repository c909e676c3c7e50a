"""A session's settings."""

from __future__ import annotations

from dataclasses import dataclass

from instrument.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Config:
    threads: int = 1
    """How many threads an engine may use for one run."""
    backends: tuple[str, ...] = ("xnnpack", "litert")
    """In order of preference."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "backends", tuple(self.backends))
        if not isinstance(self.threads, int) or self.threads < 1:
            raise UsageError(f"threads must be a whole number of at least 1, not {self.threads!r}")
