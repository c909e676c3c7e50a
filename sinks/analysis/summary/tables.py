"""Where a model's time goes: TFLite's tables, from logs alone."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import pyarrow as pa

from sinks.analysis.facts import SHAPE
from sinks.analysis.histogram import Histogram
from sinks.analysis.identity import ModelIdentity, Models
from sinks.analysis.layers import layer_rows, with_operator_facts
from sinks.analysis.result import Result
from sinks.analysis.selection import Selection, Sieve
from sinks.analysis.summary.amounts import amounts_vary
from sinks.analysis.summary.explained import slowest_rows
from sinks.analysis.summary.findings import findings
from sinks.analysis.summary.gaps import early_ends, expiry, read_expired, slowed_runs
from sinks.analysis.summary.grouping import Census, Grouping
from sinks.analysis.summary.left_ranges import left_ranges
from sinks.analysis.summary.notes import (
    coarse_clock,
    empty_selection,
    launch_times,
    mixed_settings,
    mixed_shapes,
    waits_between_steps,
)
from sinks.analysis.summary.scan import scan
from sinks.analysis.summary.schemas import SCHEMAS
from sinks.analysis.summary.section import Section
from sinks.analysis.summary.series import Origin, SectionKey, Series
from sinks.analysis.summary.tally import PERIODS_S, Tally
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.reader import Logs, as_list, list_segments, read_catalog

_GROUPS = ("model", "layer", SHAPE, "host", "backend", "phase", *PERIODS_S)


@dataclass(frozen=True)
class Summary(Result):
    """docs/analysis.md explains the columns."""

    runs: int
    """Observed runs in the logs, cold and failed ones too."""
    dropped_runs: int
    sections: pa.Table
    """A row for each model and plan. The other tables refer to it by `section`."""
    operators: pa.Table
    types: pa.Table
    kernels: pa.Table
    scopes: pa.Table
    slowest: pa.Table
    notes: tuple[str, ...] = ()
    """Sentences that warn where the figures could mislead, or that the selection matches nothing."""
    findings: tuple[str, ...] = ()
    """What the tables come to, in sentences, with the most important first."""
    layers: pa.Table = field(default_factory=SCHEMAS["layers"].empty_table)
    sizes: pa.Table = field(default_factory=SCHEMAS["sizes"].empty_table)
    """The latency of each section's runs, by the size of their inputs."""


def summarize(
    logs: Logs,
    *,
    select: Selection | None = None,
    by: Collection[str] = (),
    slowest: int = 0,
    scheduler: str | None = None,
) -> Summary:
    """Statistics of the warm runs that succeeded or, for a model and plan with none, of the cold ones.

    `by` shape, host, minute, hour, day or an attribute's name splits the sections; `by` backend or phase
    regroups `types`. `slowest` is the number of requests to explain. With the address of a Dask `scheduler`,
    its workers read the segments.
    """
    logs, (by, facts) = as_list(logs), _parse_groups(by)
    catalog = read_catalog(logs)
    models = Models(catalog)
    sieve = Sieve(select or Selection(), catalog, models)
    segments = list_segments(logs, "events")

    def census(names: list[str], sieve: Sieve) -> Census:
        return cast(Census, scan(segments, cast(Any, partial(Census, names, models, sieve)), scheduler))

    grouping = Grouping(facts, census(facts, sieve).checked(_GROUPS), models) if facts else None
    tally = scan(
        segments,
        partial(Tally, catalog, models, sieve, by, grouping, slowest, amounts_vary(catalog, models)),
        scheduler,
    )
    tables, notes = _section_tables(tally, catalog, models, by)
    if sieve.conditions and not tally.runs:
        notes += census(list(sieve.conditions.wanted), Sieve(Selection(), catalog, models)).descriptions()
    if SHAPE in facts and tally.runs and not tables["sizes"]:
        notes.append("These runs have no input shapes, as in logs that older versions of optap wrote.")
    notes += waits_between_steps(logs, tables["sections"], models, sieve)
    notes += left_ranges(logs, models, sieve)
    expired = read_expired(logs)
    notes += [*early_ends(logs), *expiry(expired, catalog), *slowed_runs(catalog, sieve)]
    tables["layers"] = layer_rows(tables["operators"], catalog, models)
    tables["operators"] = with_operator_facts(tables["operators"], catalog, models)
    tables["slowest"] = slowest_rows(tally.slowest, catalog, models)
    dropped_runs = sum(row["dropped_runs"] for row in (*catalog.tables["drops"].values(), *expired))
    arrow = {name: pa.Table.from_pylist(rows, SCHEMAS[name]) for name, rows in tables.items()}
    return Summary(
        tally.runs, dropped_runs, **arrow, notes=tuple(dict.fromkeys(notes)), findings=findings(tables)
    )


def _section_tables(
    tally: Tally, catalog: Catalog, models: Models, by: set[str]
) -> tuple[dict[str, list[Row]], list[str]]:
    """Return the rows of all sections by table, and the notes on them."""
    sieve = tally.sieve
    histograms = tally.histograms()
    unobserved, felt = (_latencies(table, catalog, models, tally, by) for table in ("latencies", "felt"))
    failures: Counter[tuple[ModelIdentity, str]] = Counter()
    for (source, index), row in catalog.tables["failures"].items():
        if not sieve.has_window and sieve.takes(source, index):
            failures[models.of(source, index), tally.label(source)] += row["count"]
    sections: dict[SectionKey, dict[Series, Histogram]] = defaultdict(dict)
    for series, histogram in histograms.items():
        sections[series.section][series] = histogram
    tables: dict[str, list[Row]] = {name: [] for name in SCHEMAS}
    notes = list(empty_selection(sieve, histograms))
    in_order = sorted(
        sections, key=lambda key: (key[0].number is None, key[0].number, key[1], tally.group_order[key[2]])
    )
    for number, (model, plan, group) in enumerate(in_order):
        rows = Section(sections[model, plan, group], tally, catalog).rows(by)
        rows["sections"][0] |= {**vars(model), "model": model.number, "plan": plan, "group": group}
        if own := felt.get((model, plan, group)):
            rows["sections"][0]["felt_median_ns"] = _statistics(own)["median_ns"]
        beside = unobserved.get((model, "", group), {}) if plan != "training" else {}
        if beside:
            statistics = _statistics(beside)
            rows["sections"][0] |= {f"unobserved_{name}": value for name, value in statistics.items()}
        rows["sections"][0]["unobserved_failed_runs"] = failures[model, group]
        notes += mixed_settings(model, {*tally.origins[model, plan, group], *beside}, catalog)
        if SHAPE not in by and (model.number is not None or number == 0):  # or its models have said it
            notes += mixed_shapes(rows["sections"][0], rows["sizes"])
        notes += coarse_clock(rows["sections"][0])
        notes += launch_times(rows["sections"][0])
        for name, found in rows.items():
            tables[name] += [{"section": number, **row} for row in found]
    return tables, notes


def _parse_groups(by: Collection[str]) -> tuple[set[str], list[str]]:
    """Return the built-in groups, in any letter case, and the facts to split by: attributes and the shape."""
    names = [name.strip() for part in ([by] if isinstance(by, str) else by) for name in part.split(",")]
    built_in = {name.lower() for name in names} & set(_GROUPS)
    facts = [SHAPE] * (SHAPE in built_in)
    facts += [name.removeprefix("attribute:") for name in names if name and name.lower() not in built_in]
    return built_in, list(dict.fromkeys(facts))


def _latencies(
    table: str, catalog: Catalog, models: Models, tally: Tally, by: set[str]
) -> dict[SectionKey, dict[Origin, dict[int, int]]]:
    """By section, how often each origin had each latency. Unobserved runs have a plan with no name."""
    found: dict[SectionKey, dict[Origin, dict[int, int]]] = defaultdict(dict)
    # The log does not say when these runs were, so they cannot stand beside a stretch of time.
    if not (tally.sieve.has_window or by & PERIODS_S.keys()):
        counts: dict[tuple[str, int | None, str], dict[int, int]] = defaultdict(dict)
        for row in catalog.tables[table].values():
            counts[row["source"], row["model"], row.get("plan", "")][row["latency_ns"]] = row["count"]
        for (source, index, plan), own in counts.items():
            if tally.sieve.takes(source, index):
                found[models.of(source, index), plan, tally.label(source)][source, index] = own
    return found


def _statistics(counts: Mapping[Origin, dict[int, int]]) -> Row:
    total: Counter[int] = Counter()
    for own in counts.values():
        total.update(own)
    return Histogram.of(total).statistics()
