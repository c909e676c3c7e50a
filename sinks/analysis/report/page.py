"""Gathers what the page shows, and fills in its template."""

from __future__ import annotations

from importlib.resources import files
from pathlib import PurePath

import jinja2
import pyarrow.compute as pc

from sinks.analysis.diff.comparison import diff
from sinks.analysis.identity import settings_of
from sinks.analysis.report import charts, tables, units
from sinks.analysis.report.counters import bin_counters
from sinks.analysis.report.study import Study, study_runs
from sinks.analysis.summary.tables import Summary, summarize
from sinks.arrow.catalog import Row
from sinks.arrow.reader import read_catalog
from sinks.files import StrPath
from sinks.minmax.reader import read_ranges
from sinks.text import printable

_MAX_SECTIONS = 4
_MAX_COUNTERS = 9


def render(
    logs: list[StrPath], ranges: StrPath | None, compared: tuple[list[StrPath], list[StrPath]] | None
) -> str:
    """Return the page's HTML. `compared` holds the logs before and after, if a diff is wanted."""
    recording = None if ranges is None else read_ranges(ranges)
    summary, catalog = summarize(logs), read_catalog(logs)
    sections = summary.sections.to_pylist()
    busiest = sorted(sections, key=lambda row: -(row["count"] or 0) * (row["mean_ns"] or 0))
    counters = bin_counters(logs, catalog)
    # Those that never moved come last, as they say least.
    shown = sorted(counters, key=lambda key: (counters[key].lows.min() == counters[key].highs.max(), key))
    return _template().render(
        logs=_names(logs),
        summary=summary,
        sections=[_section(study, summary) for study in study_runs(logs, catalog, busiest[:_MAX_SECTIONS])],
        counters=[(key[0], charts.counter_over_time(counters[key], key[1])) for key in shown[:_MAX_COUNTERS]],
        counter_count=len(counters),
        recording=recording,
        ranges=recording and tables.range_rows(recording),
        exclusions=recording and tables.exclusion_rows(recording),
        diff=compared and diff(*compared),
        compared=compared and [_names(side) for side in compared],
    )


def _section(study: Study, summary: Summary) -> Row:
    section: Row = study.section | {"properties": settings_of(study.section["properties"])}
    for name in ("operators", "types", "kernels", "scopes"):
        rows = getattr(summary, name).filter(pc.field("section") == section["section"]).to_pylist()
        section[name] = sorted(rows, key=lambda row: -row["mean_ns"] * row["count"])
    section["slow_runs"] = study.runs[True]
    section["slow"] = tables.slow_run_rows(study, section["operators"] or section["kernels"])
    section |= {"over_time": None, "timelines": []}
    if study.latency and study.typical and study.slowest:
        section["over_time"] = charts.latency_over_time(study.over_time)
        section["distribution"] = charts.distribution(study.latency)
        for title, run in (("A typical run", study.typical), ("The slowest run", study.slowest)):
            if run.spans:
                section["timelines"].append((title, run, charts.timeline(run, max(1, run.duration_ns))))
    return section


def _names(logs: list[StrPath]) -> str:
    """List the logs' names without their folders, since a page is passed around."""
    return ", ".join(PurePath(log).name or str(log) for log in logs)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (files(__package__) / name).read_text(encoding="utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": units.duration, "printable": printable, "grouped": "{:,}".format}
    return environment.get_template("page.html")
