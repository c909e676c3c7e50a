"""`optap inspect`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rich.console import Console

from optap.cli.opening import engine_banner_hidden, prepare_quietly
from optap.cli.options import ModelArgument, ThreadsOption, config_for
from optap.cli.tables import print_table, say, terminal
from runtime.config.keys import KEYS, TYPE_KEY_PREFIX
from runtime.config.settings import Config
from runtime.errors import ModelError
from runtime.executors.host_kernels import HOST_OPERATORS
from runtime.formats.loading import ModelFiles
from runtime.graph.model import Model
from runtime.graph.region import Region
from runtime.inputs.signature import format_shape
from runtime.planning.placement import OperatorKey
from runtime.session import Session, served_model

_DUMPS_OFF: Mapping[str, Any] = dict.fromkeys(("tracing_mode", "minmax_dump", "profiling_mode"), False)


def inspect(model: ModelArgument, threads: ThreadsOption = None) -> None:
    """Show a model's operators, where each would run, and the settings in effect."""
    console, failure = terminal(), None
    with Session(model, config_for(threads)) as session:
        config = session.config
        session.config = replace(config, **_DUMPS_OFF, trace_path=None, minmax_path=None)
        try:
            prepare_quietly(session)
        except ModelError as error:
            failure = error
            for position, graph in enumerate(ModelFiles(model).load().models):
                _print_model(console, position, graph, _support(graph, session))
        else:
            for position, planner in enumerate(served_model(session).current().planners):
                _print_model(
                    console, position, planner.model, planner.backend_names(), planner.why_state_is_fixed
                )
        for key, signature in (session.signatures or {"": session.signature()}).items():
            sides = ("input", signature.inputs), ("output", signature.outputs)
            ends = [[side, spec, spec.name] for side, specs in sides for spec in specs]
            print_table(console, f"Signature {key}", ["", "type", "name"], ends)
    print_table(console, "Configuration", ["key", "from", "value"], _settings(config))
    if failure:
        raise failure


def _print_model(
    console: Console,
    position: int,
    graph: Model,
    backends: Mapping[OperatorKey, str],
    why_fused: str | None = None,
) -> None:
    say(console, f"{graph.name} (model {position}), SHA-256 {graph.hash[:16]}", "bold")
    if why_fused:
        say(console, f"It stays on the fused plan, unobserved inside: {why_fused}.")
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


def _support(graph: Model, session: Session) -> dict[OperatorKey, str]:
    """The backend column of a model that cannot run: nothing is placed, so it marks only what is lacking."""
    marks = {(subgraph.index, operator.index): "" for subgraph, operator in graph.operators()}
    if graph.onnx:  # onnxruntime judges only whole files, and its error names the operator
        return marks
    config, registry = session.config, session.registry
    pins = config.op_backend_all, *config.op_backend_types.values(), *config.op_backend_map.values()
    backends = [registry.create(name, config) for name in {*registry.preferred_names(config), *pins} if name]
    with engine_banner_hidden():
        for subgraph, operator in graph.operators():
            region = Region.around(graph, subgraph, [operator])
            if operator.type not in HOST_OPERATORS and not any(b.supports(region) for b in backends):
                marks[subgraph.index, operator.index] = "UNSUPPORTED"
    return marks


def _settings(config: Config) -> list[list[str]]:
    keys = {field: key for key, field in KEYS.items()} | {"op_backend_types": f"{TYPE_KEY_PREFIX}<type>"}
    return [[keys[name], config.origin(name), _text(getattr(config, name))] for name in config.field_names()]


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return ";".join(f"{key}={backend}" for key, backend in value.items())
    return ";".join(value) if isinstance(value, tuple) else "" if value is None else str(value)
