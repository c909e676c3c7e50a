"""What a summary's histograms count."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from sinks.analysis.identity import ModelIdentity

SectionKey = tuple[ModelIdentity, str, str]
"""Model, plan and group."""


class Kind(IntEnum):
    RUN = 1
    OPERATOR = 2
    KERNEL = 3
    SCOPE = 4
    SIZE = 5
    """The runs again, apart by the class of their inputs' size, which is the series' `position`."""


class Series(NamedTuple):
    """What one histogram counts. The first five fields describe the run that the events were in."""

    group: str
    owner: ModelIdentity
    plan: str
    is_cold: bool
    is_failed: bool
    kind: Kind
    model: ModelIdentity
    subgraph: int
    position: int
    phase: str
    type: str
    backend: str

    @property
    def section(self) -> SectionKey:
        return self.owner, self.plan, self.group


Origin = tuple[str, int | None]
"""A source and a model's index in it, by which the catalog describes the model."""
