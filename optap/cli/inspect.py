"""`optap inspect`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rich.console import Console

from optap.cli.models import with_engine_options
from optap.cli.options import ModelArgument
from optap.cli.tables import print_table, say, terminal
from runtime import Config, ModelDescription, ModelError, Session
from runtime.config import KEYS, TYPE_KEY_PREFIX, as_text
from runtime.inputs import format_shape

_DUMPS_OFF: Mapping[str, Any] = dict.fromkeys(("tracing_mode", "minmax_dump", "profiling_mode"), False)


@with_engine_options
def inspect(
    model: ModelArgument,
    *,
    config: Config,
) -> None:
    """Show a model's operators, where each would run, and the settings in effect."""
    console, failure = terminal(), None
    with Session(model, config) as session:
        config = session.config
        session.config = replace(config, **_DUMPS_OFF, trace_path=None, minmax_path=None)
        try:
            session.prepare()
        except ModelError as error:
            failure = error
        for position, description in enumerate(session.describe()):
            _print_model(console, position, description)
        for key, signature in (session.signatures or {"": session.signature()}).items():
            sides = ("input", signature.inputs), ("output", signature.outputs)
            ends = [[side, spec, spec.name] for side, specs in sides for spec in specs]
            print_table(console, f"Signature {key}", ["", "type", "name"], ends)
    print_table(console, "Configuration", ["key", "from", "value"], _settings(config))
    if failure:
        raise failure


def _print_model(console: Console, position: int, model: ModelDescription) -> None:
    say(console, f"{model.name} (model {position}), SHA-256 {model.hash[:16]}", "bold")
    for note in model.notes:
        say(console, note)
    has_subgraphs = any(operator.subgraph for operator in model.operators)
    rows = [
        [
            f"{operator.subgraph}:{operator.index}" if has_subgraphs else operator.index,
            operator.type,
            operator.backend,
            " ".join(map(format_shape, operator.output_shapes[:2])),
            operator.name,
            operator.note,
        ]
        for operator in model.operators
    ]
    print_table(
        console,
        "Operators",
        [">#", "type", "backend", "output", "name", "why" * any(row[-1] for row in rows)],
        rows,
    )


def _settings(config: Config) -> list[list[str]]:
    keys = {field: key for key, field in KEYS.items()} | {"op_backend_types": f"{TYPE_KEY_PREFIX}<type>"}
    return [
        [keys[name], config.origin(name), as_text(getattr(config, name))] for name in config.field_names()
    ]
