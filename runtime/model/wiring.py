"""How the models of a package are connected."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Port(NamedTuple):
    """An input or an output of a model's first subgraph."""

    model: int
    position: int


class Wiring(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    sources: Mapping[Port, Port]
    """For a model's input, the earlier model's output that feeds it."""
