"""Models that are run together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime.graph.model import Model


class Port(NamedTuple):
    """An input or an output of a model's first subgraph."""

    model: int
    position: int


@dataclass(frozen=True)
class Package:
    """A plain model file is a package of one, with no ports: it has that model's signatures."""

    models: tuple[Model, ...]
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    sources: Mapping[Port, Port] = field(default_factory=dict)
    """For a model's input, the earlier model's output that feeds it."""

    @property
    def is_plain(self) -> bool:
        return not self.outputs
