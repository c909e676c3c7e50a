"""A log's summary: how long its requests and calls took, where the time went, and which were the slowest."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from sinks.analysis.advice import notes
from sinks.analysis.advice.findings import findings
from sinks.analysis.advice.rules import ADVICE_SCHEMA, advise
from sinks.analysis.advice.view import SAMPLED_TABLES, LogView, RowSample, Rule
from sinks.analysis.display.overview import lay_out
from sinks.analysis.facts import SHAPE
from sinks.analysis.identity import OPERATOR_COLUMNS
from sinks.analysis.layers import LAYERS_SCHEMA, OPERATOR_FACT_COLUMNS, layer_rows, with_operator_facts
from sinks.analysis.rows import Tally
from sinks.analysis.scan import Log, scan
from sinks.analysis.selection import Selection
from sinks.analysis.summary.calls import CallTotals, RequestTotals
from sinks.analysis.summary.generation import GENERATION_SCHEMA, LOADS_SCHEMA, GenerationTotals, LoadTotals
from sinks.analysis.summary.grouping import Census, Grouping
from sinks.analysis.summary.sections import Section
from sinks.analysis.summary.slowest import SlowestRows, SlowestRuns, slowest_rows
from sinks.analysis.summary.totals import Kind, SummaryTotals, amounts_vary
from sinks.analysis.wording import Result, grouped
from sinks.arrow.catalog import Row
from sinks.arrow.expiry import read_expired
from sinks.arrow.reader import Logs

_SHOWN_WIDTH, _SHOWN_ROWS = 80, 10
_TEXT, _INT, _FLOAT = pa.string(), pa.int64(), pa.float64()
_STATISTICS = dict.fromkeys(("count", "median_ns", "p95_ns", "p99_ns", "mean_ns"), _INT)
_LATENCY = _STATISTICS | {"max_ns": _INT, "total_ns": _INT, "tail_share": _FLOAT}
_PART = {"per_run_ns": _INT, "share": _FLOAT, "tail_share": _FLOAT}
_OPERATOR = {"section": _INT, "model": _INT, "subgraph": _INT, "index": _INT, "phase": _TEXT, "type": _TEXT}
_OPERATOR |= {"name": _TEXT, "backend": _TEXT, **_STATISTICS, **_PART}
_CAUSE = {name: _OPERATOR[name] for name in OPERATOR_COLUMNS}

SCHEMAS = {
    "requests": pa.schema(
        {"name": _TEXT, "group": _TEXT, **_LATENCY, "failed": _INT}
        | dict.fromkeys(("per_s", "calls", "model_share", "tail_model_share", "tail_gc_share"), _FLOAT)
    ),
    "models": pa.schema(
        {"model": _INT, "name": _TEXT, "hash": _TEXT, "group": _TEXT, "calls": _INT, **_LATENCY}
        | {"failed": _INT, "cold": _INT, "cold_ns": _INT, "calls_per_s": _FLOAT}
        | dict.fromkeys(("observed_calls", "control_calls", "slowed_calls", "outliers_without_events"), _INT)
        | {"cost": _FLOAT, "cost_low": _FLOAT, "cost_high": _FLOAT, "cost_text": _TEXT}
        | {"prefill_ns": _INT, "decode_ns": _INT}
    ),
    "sections": pa.schema(
        {"section": _INT, "model": _INT, "name": _TEXT, "hash": _TEXT, "properties": _TEXT, "plan": _TEXT}
        | {"group": _TEXT}
        | {"warm_runs": _INT, "cold_runs": _INT, "failed_runs": _INT, **_STATISTICS, "unattributed_ns": _INT}
        | {f"unobserved_{name}": _INT for name in _STATISTICS}
        | {"unobserved_failed_runs": _INT, "felt_median_ns": _INT, "rounding_ns": _INT}
        | {"typical_ns": _INT, "outlier_runs": _INT, "slow_runs": _INT}
    ),
    "operators": pa.schema(_OPERATOR | OPERATOR_FACT_COLUMNS),
    "layers": LAYERS_SCHEMA,
    "generation": GENERATION_SCHEMA,
    "loads": LOADS_SCHEMA,
    "advice": ADVICE_SCHEMA,
    "kernels": pa.schema(_OPERATOR),
    "types": pa.schema(
        {"section": _INT, "type": _TEXT, "phase": _TEXT, "operators": _INT, **_STATISTICS, **_PART}
    ),
    "scopes": pa.schema({"section": _INT, "name": _TEXT, **_STATISTICS, **_PART}),
    "sizes": pa.schema(
        {"section": _INT, "model": _INT, "smallest": _TEXT, "largest": _TEXT}
        | {"min_elements": _INT, "max_elements": _INT, **_STATISTICS}
    ),
    "slowest": pa.schema(
        {"source": _TEXT, "host": _TEXT, "run": _INT, "time": _TEXT, "model": _INT, "plan": _TEXT}
        | {"cold": pa.bool_(), "failed": pa.bool_(), "duration_ns": _INT}
        | {"causes": pa.list_(pa.struct({**_CAUSE, "excess_ns": _INT}))}
        | {"pid": _INT, "attributes": pa.map_(_TEXT, _TEXT), "input_shapes": pa.list_(pa.list_(_INT))}
        | {"cpu_ns": _INT, "gc_ns": _INT, "trace_id": _TEXT, "usual_ns": _INT}
        | {"cause_kind": _TEXT, "cause": _TEXT}
        | {"name": _TEXT, "request": _INT, "calls": _INT, "model_ns": _INT, "outside_ns": _INT}
        | {"models": pa.list_(pa.struct({"model": _INT, "name": _TEXT, "calls": _INT, "duration_ns": _INT}))}
    ),
}


@dataclass(frozen=True, repr=False)
class Summary(Result):
    """docs/analysis.md explains the columns."""

    runs: int
    """The runs whose events are in the logs, cold and failed ones too."""
    dropped_runs: int
    sections: pa.Table
    """A row for each model and plan that has events. The tables of operators refer to it by `section`."""
    operators: pa.Table
    types: pa.Table
    kernels: pa.Table
    scopes: pa.Table
    slowest: pa.Table
    notes: tuple[str, ...]
    """Sentences that warn where the figures could mislead, or that the selection matches nothing."""
    findings: tuple[str, ...]
    """What the tables come to, in sentences, with the most important first."""
    layers: pa.Table
    sizes: pa.Table
    """The latency of each model's calls, by the size of their inputs."""
    models: pa.Table
    """A row for each model, from all its calls, as the caller waited."""
    requests: pa.Table
    """A row for each name of a request."""
    generation: pa.Table
    """A row for each model that generates tokens."""
    loads: pa.Table
    """A row for each model that was loaded."""
    advice: pa.Table
    """A row for each piece of `Advice`, with the largest gain first."""

    def __repr__(self) -> str:
        return lay_out(vars(self), _SHOWN_WIDTH, _SHOWN_ROWS).as_text()

    def _repr_html_(self) -> str:
        return lay_out(vars(self), _SHOWN_WIDTH, _SHOWN_ROWS).as_html()


def summarize(
    logs: Logs,
    *,
    select: Selection | None = None,
    by: Collection[str] = (),
    slowest: int = 0,
    scheduler: str | None = None,
    rules: Iterable[Rule] = (),
) -> Summary:
    """The latency of all requests and calls, and where the time of a typical call goes.

    `by` shape, request, host, minute, hour, day or an attribute's name splits the figures; `by` backend or
    phase regroups `types`. `slowest` is the number of requests to explain. With the address of a Dask
    `scheduler`, its workers read the segments. `rules` give advice beside the built-in ones.
    """
    return summarize_with(Log(logs, select, scheduler), by=by, slowest=slowest, rules=rules)[0]


def summarize_with(
    log: Log,
    *makers: Callable[[Log], Tally],
    by: Collection[str] = (),
    slowest: int = 0,
    rules: Iterable[Rule] = (),
) -> tuple[Summary, list[Any]]:
    """Summarize a log, and fill other tallies in the same pass.

    The list has the tallies of the events, the calls and the requests, and then those of the `makers`.
    """
    grouping = Grouping(log, by)
    events, calls, requests, generations, loads, *rest = scan(
        log,
        partial(SummaryTotals, sums_amounts=amounts_vary(log), grouping=grouping),
        partial(CallTotals, grouping=grouping),
        partial(RequestTotals, grouping=grouping),
        GenerationTotals,
        LoadTotals,
        *makers,
        *[partial(RowSample, table=table) for table in SAMPLED_TABLES],
        *[partial(SlowestRuns, count=slowest, place_of=grouping.host)] * bool(slowest),
        *[partial(SlowestRows, table=table, count=slowest) for table in ("calls", "requests") if slowest],
    )
    tables: dict[str, list[Row]] = {name: [] for name in SCHEMAS}
    tables |= {"models": calls.rows(), "requests": requests.rows()}
    tables |= {"generation": generations.rows(), "loads": loads.rows()}
    found = _add_sections(tables, events, calls, grouping.built_in)
    found += _add_sizes(tables, is_split=SHAPE in grouping.built_in)
    # The program's blocks are around the calls of its models, so they would count the same time again.
    tables["models"] = [row for row in tables["models"] if row["model"] is not None] or tables["models"]
    found += [note for model in tables["models"] for note in notes.left_out_calls(model)]
    if log.sieve.conditions and not (events.runs or tables["models"] or tables["requests"]):
        found += Census.of(log.whole(), list(log.sieve.conditions)).descriptions()
    expired = read_expired(log.paths)
    found += notes.about_log(log, tables["sections"], expired)
    tables["operators"] = with_operator_facts(tables["operators"], log.catalog, log.models)
    tables["layers"] = layer_rows(tables["operators"])
    if slowest:
        tables["slowest"] = slowest_rows(log, rest[-3], rest[-2], rest[-1], calls)
    view = LogView(log, tables, rest[len(makers) :][: len(SAMPLED_TABLES)])
    tables["advice"], failures = advise(view, rules)
    found += failures
    dropped_runs = notes.lost(log.catalog, expired, "dropped_runs")
    arrow = {name: pa.Table.from_pylist(rows, SCHEMAS[name]) for name, rows in tables.items()}
    summary = Summary(
        events.runs, dropped_runs, **arrow, notes=tuple(dict.fromkeys(found)), findings=findings(tables)
    )
    return summary, [events, calls, requests, *rest[: len(makers)]]


def _add_sections(
    tables: dict[str, list[Row]], totals: SummaryTotals, calls: CallTotals, by: Collection[str]
) -> list[str]:
    """Add the rows of all sections to the tables, and return the notes on them."""
    histograms = totals.histograms.by_key
    sections = grouped(histograms, lambda series: series.section)
    operators = {(s.backend, s.phase) for s in histograms if s.kind in (Kind.OPERATOR, Kind.KERNEL)}
    has_runs = bool(histograms or tables["models"] or tables["requests"])
    found = list(notes.empty_selection(totals.log.sieve, operators, has_runs=has_runs))
    in_order = sorted(sections, key=lambda key: (key[0].number is None, key[0].number, *key[1:]))
    for number, (model, plan, group) in enumerate(in_order):
        rows = Section({series: histograms[series] for series in sections[model, plan, group]}, totals).rows(
            by
        )
        (section,) = rows["sections"]
        section |= {**vars(model), "model": model.number, "plan": plan, "group": group.name}
        section |= calls.section_columns(model, plan, group)
        found += [*notes.coarse_clock(section), *notes.launch_times(section)]
        for name, own in rows.items():
            tables[name] += [{"section": number, **row} for row in own]
    return found


def _add_sizes(tables: dict[str, list[Row]], *, is_split: bool) -> list[str]:
    """List each model's sizes under each of its sections, or under none, and return the notes on them."""
    sections, found = grouped(tables["sections"], lambda row: (row["model"], row["group"])), list[str]()
    for model in tables["models"]:
        for number in [row["section"] for row in sections[model["model"], model["group"]]] or [None]:
            tables["sizes"] += [{"section": number, "model": model["model"], **row} for row in model["sizes"]]
        if not (is_split or model.get("decode_ns")):  # a generation's shapes always vary
            found += notes.mixed_shapes(model, model["sizes"])
    if is_split and tables["models"] and not tables["sizes"]:
        found.append("These runs have no input shapes, as in logs that older versions of optap wrote.")
    return found
