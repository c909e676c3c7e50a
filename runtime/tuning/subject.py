"""What is tuned, a change to it, and what an engine brings so that its models can be tuned."""

from __future__ import annotations

import itertools
import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from runtime.errors import InputError
from runtime.model.graph import Array
from sinks.delivery.threads import quota_cores
from sinks.text import counted

MAX_SAMPLES, MAX_SAMPLES_BYTES = 256, 128 << 20

Feeds = Mapping[str, Array]
"""The arrays of one call, by the names of the inputs."""


@dataclass(frozen=True)
class Subject:
    """One model as it is used today. It is sent to child processes, so all of it must be fit for pickle."""

    name: str
    runner: type[Runner]
    model: Path
    """The file that the runner loads."""
    settings: Mapping[str, Any]
    """The runner says what they mean. One that is absent has the engine's default."""
    samples: Sequence[Feeds] = ()
    is_random: bool = False
    """Whether the samples were made up, in which case no change that alters answers is accepted."""
    calls: int = 1
    """How often the program called it, which weighs it against the program's other models."""
    path: str = ""
    """The file as the user knows it, for the lines to paste. It is empty if there is none."""
    place: str = ""
    """Where the program makes the model, as FILE:LINE."""
    cores: tuple[int, ...] = ()
    """The cores that the program may use, if they are not those of this process."""
    axis_orders: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For each input that came as a view and not in one block, its axes from the widest stride down."""

    def with_first_of(self, samples: Iterable[Feeds]) -> Subject:
        """Return the subject with copies of as many of these as are tuned on."""
        copies: list[Feeds] = []
        size_bytes = 0
        for feeds in itertools.islice(samples, MAX_SAMPLES):
            if not copies:
                axis_orders = axis_orders_of(feeds)
            copies.append({name: x.copy() for name, x in feeds.items()})
            size_bytes += sum(x.nbytes for x in feeds.values())
            if size_bytes > MAX_SAMPLES_BYTES:
                break
        if not copies:
            raise InputError("there are no samples to tune with; an iterator gives its samples only once")
        return replace(self, samples=copies, axis_orders=axis_orders)

    def thread_changes(self, present: int, line: str = "") -> Iterator[Change]:
        """Yield a change for each other count of threads. A `line` to paste has {} in the count's place."""
        for count in self.thread_counts():
            if count != present:
                lines = (line.format(count),) if line else ()
                yield Change(counted(count, "thread"), "threads", {"threads": count}, lines)

    def thread_counts(self) -> list[int]:
        """Return the counts that are worth a trial: one, two, four, half of the cores, and all."""
        own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        cores = min(len(self.cores) or own or 1, math.ceil(quota_cores() or sys.maxsize))
        return sorted(count for count in {1, 2, 4, cores // 2, cores} if 1 <= count <= cores)


def axis_orders_of(feeds: Feeds) -> dict[str, tuple[int, ...]]:
    """Return what a subject with such inputs has as its `axis_orders`."""
    return {
        name: tuple(sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])))
        for name, x in feeds.items()
        if not x.flags.c_contiguous
    }


@dataclass(frozen=True)
class Change:
    """One thing to try. One that is not lossy is made to all of a program's models that offer its name."""

    name: str
    kind: str
    """Changes of one kind, such as "threads" or "precision", exclude one another."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """They are laid over the subject's."""
    lines: tuple[str, ...] = ()
    """What to paste. "{model}" stands for the path of the file that `make` writes."""
    is_lossy: bool = False
    rounding_db: float = 60.0
    """From this SQNR up, a change that is not lossy has only rounded differently."""
    make: Callable[[Subject, Path], object] | None = None
    """Writes the changed model to the path. It runs in a child, and sees only the samples to tune on."""
    suffix: str = ""
    """That of the file that `make` writes, if it is not the subject's."""
    runner: type[Runner] | None = None
    """Another engine, which runs that file with `settings` alone. Its own changes are then tried on top."""


class Runner(ABC):
    """An engine's part in tuning. Instances call the bare engine, and are timed only in child processes."""

    is_slow_to_start: ClassVar[bool] = False
    """If so, one child serves several trials, so `__init__` must set all that is global to the process."""
    concatenate: ClassVar[str] = "np.concatenate"
    """How the lines to paste join inputs into a batch."""
    before_batch: ClassVar[tuple[str, ...]] = ()
    """The lines to paste that say what the engine needs before it takes a batch."""
    place_is: ClassVar[str] = "made"
    """What happens to a model at its subject's `place`."""
    contiguous: ClassVar[str] = "np.ascontiguousarray({})"

    @abstractmethod
    def __init__(self, subject: Subject) -> None:
        """Load the model with its settings."""

    def prepare(self, feeds: Feeds) -> Any:
        """Return what `run` takes, with the strides kept. This is not timed."""
        return feeds

    @abstractmethod
    def run(self, prepared: Any) -> Any:
        """Make one call, as the program would. This is timed."""

    @abstractmethod
    def outputs(self, result: Any) -> dict[str, Array]:
        """Return what `run` gave as real numbers. Two engines' outputs are paired by position."""

    @classmethod
    @abstractmethod
    def changes(cls, subject: Subject) -> Iterator[Change]:
        """Yield the engine's own changes that apply. This runs in the parent."""

    @classmethod
    def is_resizable(cls, subject: Subject, axis: int) -> bool:
        """Tell whether the inputs may have another size along the batch's axis (0) or the sequence's (1)."""
        return True

    @classmethod
    def notes(cls, subject: Subject) -> list[str]:
        """Return what the user should know of the model, whatever the trials show."""
        return []

    @classmethod
    def lines(cls, subject: Subject, changes: Iterable[Change]) -> list[str]:
        """Return the lines to paste for this engine's changes, which `subject` already has."""
        return [line for change in changes for line in change.lines]
