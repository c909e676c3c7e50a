"""What an engine says of its model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from instrument import TelemetrySource
from instrument.counters import BackendProfilingContext


class OperatorDescription(NamedTuple):
    """One operator of a model, as `optap inspect` lists it."""

    subgraph: int
    index: int  # type: ignore[assignment]
    type: str
    name: str = ""
    backend: str = ""
    output_shapes: Sequence[tuple[int, ...]] = ()
    note: str = ""
    """Why it runs where it does, if that is not the first choice."""


class BackendDescription(NamedTuple):
    """Something that does a model's arithmetic. Each gets telemetry events and counters under its name."""

    name: str
    properties: Mapping[str, str] = {}
    weights_bytes: int = 0
    source: TelemetrySource = TelemetrySource.CUSTOM_DELEGATE
    counters: BackendProfilingContext | None = None


@dataclass(frozen=True)
class ModelDescription:
    """What an engine says of its model, for logs, telemetry and `optap inspect`."""

    name: str
    hash: str = ""
    operators: Sequence[OperatorDescription] = ()
    backends: Sequence[BackendDescription] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Anything more for the settings event, such as the number of subgraphs."""
    notes: Sequence[str] = ()
    """Sentences that tell a user what cannot be observed in this model, and why."""
