"""An observer, its sink and its sampler, as data that a client can send."""

from __future__ import annotations

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from optap.live.protocol import RequestError

TIMES, RANGES, NAN, TOP = KINDS = "times", "ranges", "nan", "top"

SHORT_HASH = 8


def is_model(wanted: str, name: str, hash: str) -> bool:
    """A model goes by its name or, since many files are called model.onnx, by the start of its hash."""
    return wanted == name or (len(wanted) >= SHORT_HASH and hash.startswith(wanted))


def model_label(name: str, hash: str) -> str:
    return f"{name} ({hash[:SHORT_HASH]})" if hash else name


@dataclass(frozen=True)
class Recipe:
    """Making one checks it, and raises RequestError."""

    kind: str
    out: str | None = None
    """The absolute path of the log, of the ranges, or of the inputs that led to NaN. A log may be a URI."""
    model: str | None = None
    """The one model to observe: see `is_model`."""
    every: int | None = None
    budget: float | None = None
    runs: int | None = None
    """How many runs to observe, in all the processes that are given the same `tally`."""
    tally: str | None = None
    """The name of a file beside the sockets, in which those processes count their runs."""

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise RequestError(f"kind must be one of {', '.join(KINDS)}")
        for name in "out", "model", "tally":
            if not isinstance(getattr(self, name), str | None):
                raise RequestError(f"{name} must be text")
        for name in "every", "runs":
            count = getattr(self, name)
            if count is not None and (type(count) is not int or not 0 < count < 2**63):
                raise RequestError(f"{name} must be a whole number of at least 1")
        if self.budget is not None and (type(self.budget) not in (int, float) or not 0 < self.budget <= 1):
            raise RequestError("budget must be a share above 0 and at most 1, such as 0.02")
        if self.every and self.budget:
            raise RequestError("give --every or --budget, not both")
        if self.out is None and self.kind in (TIMES, RANGES):
            raise RequestError(f"give --out, to say where the {self.kind} go")
        if self.out is not None and not (
            Path(self.out).is_absolute() or (self.kind == TIMES and "://" in self.out)
        ):
            raise RequestError("out must be an absolute path or, for a log, a URI")
        if (self.runs is None) != (self.tally is None):
            raise RequestError("runs and tally go together")
        if self.tally is not None and (
            Path(self.tally).name != self.tally or not self.tally.endswith(".tally")
        ):
            raise RequestError("tally must be a file's name that ends in .tally, without a folder")

    @classmethod
    def from_json(cls, data: Any) -> Recipe:
        names = [field.name for field in fields(cls)]
        if not isinstance(data, dict) or "kind" not in data or not data.keys() <= set(names):
            raise RequestError(f"a recipe is an object with a kind, and no keys but {', '.join(names)}")
        return cls(**data)
