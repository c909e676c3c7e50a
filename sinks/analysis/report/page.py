"""Fills in the page's templates."""

from __future__ import annotations

import logging
from importlib.resources import files
from pathlib import PurePath

import jinja2

from sinks.analysis.diff.comparison import diff
from sinks.analysis.report import changes, units, wording
from sinks.analysis.report.names import operator_label
from sinks.analysis.report.ranges import ranges_of
from sinks.analysis.report.sections import describe
from sinks.analysis.selection import Selection
from sinks.arrow.reader import read_catalog
from sinks.files import StrPath
from sinks.text import counted, printable

_log = logging.getLogger("optap")


def render(
    logs: list[StrPath],
    baseline: list[StrPath],
    ranges: StrPath | None,
    select: Selection,
    *,
    describe_baseline: bool,
) -> str:
    """Return the HTML of a page about `logs`, with a diff if `baseline` is not empty."""
    tensors = None
    if ranges is not None:
        tensors = ranges_of(ranges, read_catalog([*logs, *baseline], counts=False).tables["models"].values())
        if tensors.warning:
            _log.warning("%s", printable(tensors.warning))
    names = _names([*logs, *baseline])
    return _template().render(
        name=", ".join(names[: len(logs)]),
        baseline_name=", ".join(names[len(logs) :]),
        log=describe(logs, select),
        selection=wording.selection_in_words(select),
        baseline=describe(baseline, select) if describe_baseline else None,
        diff=diff(baseline, logs) if baseline else None,
        ranges=tensors,
    )


def _names(logs: list[StrPath]) -> list[str]:
    """Name the logs with no more of their paths than tells them apart, since a page is passed around."""
    paths = [PurePath(log).parts or (str(log),) for log in logs]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(PurePath(*path[-depth:])) for path in paths]


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _template() -> jinja2.Template:
    folder = files(__package__) / "templates"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (folder / name).read_text(encoding="utf-8")),
        autoescape=True,
        extensions=["jinja2.ext.do"],
        # Whatever is written has its control characters escaped, so that no template can forget to.
        finalize=lambda value: _lines(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    writers = units.duration, units.change, units.amount, units.shapes, operator_label, counted
    readers = changes.changed_operators, changes.lone_operators, wording.own_findings
    environment.filters |= {function.__name__: function for function in (*writers, *readers)}
    environment.filters["grouped"] = "{:,}".format
    return environment.get_template("page.html")
