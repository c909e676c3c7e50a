"""The metrics' names, meanings and limits."""

from __future__ import annotations

from typing import NamedTuple

MAX_MODELS = 64
MAX_SERIES_OF_A_MODEL = 100
MAX_SERIES = 1000
MAX_LABEL_CHARACTERS = 128
OTHER = "(other)"
"""The label value that stands for all those past a limit."""

BOUNDS_NS = [step * 10**power for power in range(3, 10) for step in (10, 15, 20, 30, 50, 70)]
"""The upper bounds of the latency buckets, from 10 microseconds to 70 seconds."""
BOUND_LABELS = [*(repr(bound_ns / 1e9) for bound_ns in BOUNDS_NS), "+Inf"]

MODEL_LABELS = "model", "model_hash"


class Metric(NamedTuple):
    """One family of series. A counter's `name` lacks the `_total` that its samples have."""

    name: str
    type: str
    labels: tuple[str, ...]
    help: str


LATENCY = Metric(
    "optap_run_duration_seconds",
    "histogram",
    MODEL_LABELS,
    "How long successful runs took, whether they were sampled or not.",
)
ERRORS = Metric("optap_run_errors", "counter", MODEL_LABELS, "Runs that raised an error.")
SAMPLED = Metric("optap_sampled_runs", "counter", MODEL_LABELS, "Runs that were observed.")
OPERATOR_TIME = Metric(
    "optap_operator_seconds",
    "counter",
    (*MODEL_LABELS, "operator_type"),
    "Time in operators of each type, estimated for all runs from the sampled ones.",
)
LAYER_TIME = Metric(
    "optap_layer_seconds",
    "counter",
    (*MODEL_LABELS, "layer"),
    "Time in each top layer, estimated for all runs from the sampled ones.",
)
DROPPED = Metric("optap_dropped_runs", "counter", (), "Sampled runs that the metrics leave out.")
READING = Metric(
    "optap_reading",
    "gauge",
    (*MODEL_LABELS, "name", "units"),
    "The latest value of each counter that was published on the bus.",
)
METRICS = LATENCY, ERRORS, SAMPLED, OPERATOR_TIME, LAYER_TIME, DROPPED, READING

Series = tuple[Metric, tuple[str, ...]]
"""A metric and its label values."""
Changes = dict[Series, list[float]]
"""What to add to a counter, or to set a gauge to. For a histogram it is each bucket's count, then the sum."""
