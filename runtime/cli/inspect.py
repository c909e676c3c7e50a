"""`optap inspect`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from runtime.cli.opening import prepare_quietly
from runtime.cli.options import ModelArgument, ThreadsOption, config_for
from runtime.cli.tables import print_table, say, terminal
from runtime.config import Config
from runtime.config_keys import KEYS, TYPE_KEY_PREFIX
from runtime.session import Session, served_model
from runtime.signature import format_shape

_DUMPS_OFF: Mapping[str, Any] = dict.fromkeys(("tracing_mode", "minmax_dump", "profiling_mode"), False)


def inspect(model: ModelArgument, threads: ThreadsOption = None) -> None:
    """Show a model's operators, where each would run, and the settings in effect."""
    console = terminal()
    with Session(model, config_for(threads)) as session:
        config = session.config
        session.config = replace(config, **_DUMPS_OFF, trace_path=None, minmax_path=None)
        prepare_quietly(session)
        for position, planner in enumerate(served_model(session).current().planners):
            graph, backends = planner.model, planner.backend_names()
            say(console, f"{graph.name} (model {position}), SHA-256 {graph.hash[:16]}", "bold")
            if planner.why_state_is_fixed:
                say(console, f"It stays on the fused plan, unobserved inside: {planner.why_state_is_fixed}.")
            rows = [
                [
                    f"{subgraph.index}:{operator.index}" if len(graph.subgraphs) > 1 else operator.index,
                    operator.type,
                    backends.get((subgraph.index, operator.index), "runtime"),
                    " ".join(
                        format_shape(subgraph.tensors[i].shape_signature or subgraph.tensors[i].shape)
                        for i in operator.outputs[:2]
                    ),
                    subgraph.operator_name(operator),
                ]
                for subgraph, operator in graph.operators()
            ]
            print_table(console, "Operators", [">#", "type", "backend", "output", "name"], rows)
        for key, signature in (session.signatures or {"": session.signature()}).items():
            sides = ("input", signature.inputs), ("output", signature.outputs)
            ends = [[side, spec, spec.name] for side, specs in sides for spec in specs]
            print_table(console, f"Signature {key}", ["", "type", "name"], ends)
    print_table(console, "Configuration", ["key", "from", "value"], _settings(config))


def _settings(config: Config) -> list[list[str]]:
    keys = {field: key for key, field in KEYS.items()} | {"op_backend_types": f"{TYPE_KEY_PREFIX}<type>"}
    return [[keys[name], config.origin(name), _text(getattr(config, name))] for name in config.field_names()]


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return ";".join(f"{key}={backend}" for key, backend in value.items())
    return ";".join(value) if isinstance(value, tuple) else "" if value is None else str(value)
