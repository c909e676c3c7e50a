"""Which layer takes the time, and how much work each operator does. docs/layers.md explains the columns."""

from sinks.analysis.layers.facts import OPERATOR_FACT_COLUMNS, with_operator_facts
from sinks.analysis.layers.tree import LAYERS_SCHEMA, layer_rows

__all__ = ["LAYERS_SCHEMA", "OPERATOR_FACT_COLUMNS", "layer_rows", "with_operator_facts"]
