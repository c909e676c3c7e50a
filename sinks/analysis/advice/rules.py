"""The list of rules, and the ranking of the advice that they give."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import partial

import pyarrow as pa

from sinks.analysis.advice import inputs, process, settings, starting
from sinks.analysis.advice.view import Advice, LogView, Rule
from sinks.arrow.catalog import Row

RULES: list[Rule] = [
    process.threads,
    process.starved,
    process.collection,
    process.outside_model,
    starting.reload,
    starting.warm_up,
    settings.precision,
    settings.delegate,
    settings.optimization,
    settings.autograd,
    inputs.copy,
    inputs.padding,
    inputs.batching,
    inputs.cache,
]

ENTRY_POINTS = "optap.rules"
ADVICE_SCHEMA = pa.schema(
    dict.fromkeys(("kind", "cause", "evidence", "cure"), pa.string())
    | {"cost_ns": pa.int64(), "gain": pa.float64(), "model": pa.string()}
    | {"file": pa.string(), "line": pa.int64(), "function": pa.string()}
)
_LEAST_SHARE = 0.08


def advise(view: LogView, own_rules: Iterable[Rule] = ()) -> tuple[list[Row], list[str]]:
    """Return the rows of advice with the costliest cause first, and a note for each rule that failed."""
    rows, notes = list[Row](), list[str]()
    for name, rule in _named_rules(own_rules):
        try:
            found = rule(view)
            given = [_row(view, each) for each in ([found] if isinstance(found, Advice) else found or ())]
        except Exception as error:
            notes.append(f"The rule {name} failed, so its advice is missing: {error!r}.")
        else:
            least_ns = _LEAST_SHARE * view.work_ns if rule in RULES else -1
            rows += [row for row in given if row["cost_ns"] >= least_ns]
    return sorted(rows, key=lambda row: -row["cost_ns"]), notes


def _named_rules(own_rules: Iterable[Rule]) -> Iterator[tuple[str, Rule]]:
    for rule in (*RULES, *own_rules):
        yield getattr(rule, "__name__", repr(rule)), rule
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        yield entry.name, partial(_load_and_apply, entry.load)


def _load_and_apply(load: Callable[[], Rule], view: LogView) -> Iterable[Advice] | Advice | None:
    return load()(view)


def _row(view: LogView, advice: Advice) -> Row:
    """Raise if the advice does not fit the table, so that the rule that gave it takes the blame."""
    model = next((model for model in view.models if model.name == advice.model), None)
    if model and advice.file is None:
        advice = advice.at(model.called_at if model.called_at.file else model.loaded_at)
    row = asdict(advice) | {"cost_ns": round(advice.cost_ns)}
    row["gain"] = round(advice.gain * 100) / 100 if advice.gain else None
    (checked,) = pa.Table.from_pylist([row], ADVICE_SCHEMA).to_pylist()
    return dict(checked)
