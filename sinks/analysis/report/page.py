"""Fills in the page's templates, with the rows of a diff and of tensor ranges if they are asked for."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from importlib.resources import files
from pathlib import PurePath

import jinja2

from instrument import TensorInfo, TensorKey
from sinks.analysis.diff.comparison import Diff, diff_of
from sinks.analysis.diff.samples import TALLIES, Side
from sinks.analysis.identity import OPERATOR_COLUMNS
from sinks.analysis.report import wording
from sinks.analysis.report.privacy import Privacy
from sinks.analysis.report.sections import describe
from sinks.analysis.report.wording import operator_label, with_short_names
from sinks.analysis.scan import Log, scan
from sinks.analysis.selection import Selection
from sinks.analysis.wording import duration, times
from sinks.arrow.catalog import Row
from sinks.files import StrPath, without_keys
from sinks.minmax.reader import read_ranges
from sinks.minmax.recording import Recording
from sinks.text import counted, printable

_log = logging.getLogger("optap")


@dataclass(frozen=True)
class Ranges:
    runs: int
    owners: list[str]
    """The names of the logs' models on which the ranges were recorded."""
    warning: str
    """Empty if the ranges are known to be those of a model in the logs."""
    rows: list[Row]
    exclusions: list[Row]


def ranges_of(path: StrPath, models: Collection[Row]) -> Ranges:
    """Read a ranges file, and check it against the rows of the logs' `models` tables."""
    recording = read_ranges(path)
    names = {model["hash"]: model["name"] for model in models}
    owners = {number: names[hash] for number, hash in recording.hashes.items() if hash and hash in names}
    file, logged = PurePath(path).name, ", ".join(sorted(set(names.values()))) or "any in the log"
    warning = ""
    if not recording.hashes:
        warning = f"{file} does not say which model its ranges are of, so it may be another than {logged}."
    elif not owners:
        warning = (
            f"The ranges in {file} were recorded on another model than {logged}, and say nothing about it. "
            "Record them on this model with `optap calibrate`."
        )

    def tensor(key: TensorKey) -> Row:
        model = owners.get(key.model, f"model {key.model}") if len(recording.hashes) > 1 else ""
        order = ((key.model << 12 | key.subgraph) << 1 | (key.position != TensorInfo.INPUT)) << 24 | key.index
        return {"label": _label(key, model), "order": order, "name": recording.names.get(key, "")}

    extremes = recording.ranges("absolute")
    rows = [
        tensor(key)
        | {"low": low, "high": high, "width": high - low, "min": extremes[key][0], "max": extremes[key][1]}
        for key, (low, high) in recording.ranges().items()
    ]
    exclusions = [tensor(key) | dict(counts) for key, counts in sorted(_exclusions(recording).items())]
    rows.sort(key=lambda row: row["order"])
    tables = with_short_names(rows), with_short_names(exclusions)
    return Ranges(recording.runs, sorted(set(owners.values())), warning, *tables)


def _exclusions(recording: Recording) -> dict[TensorKey, Counter[str]]:
    totals: dict[TensorKey, Counter[str]] = defaultdict(Counter)
    for found in recording.exclusions:
        totals[found.key].update(runs=1, nans=found.nans, infinities=found.infinities, masks=found.masks)
    return totals


def _label(key: TensorKey, model: str) -> str:
    if key.position == TensorInfo.INPUT:
        label = f"Input #{key.index}"
    else:
        label = f"Output {f'#{key.position} ' * bool(key.position)}of operator #{key.index}"
    return label + f" of subgraph {key.subgraph}" * bool(key.subgraph) + f" in {model}" * bool(model)


def changed_operators(diff: Diff) -> list[Row]:
    """Return the operators of both logs, those with a `verdict` first and then by time gained or lost."""
    verdicts = {
        _key(row): verdict
        for verdict, table in (("slower", diff.regressions), ("faster", diff.improvements))
        for row in table.to_pylist()
    }
    rows = [row | {"verdict": verdicts.get(_key(row), "")} for row in diff.operators.to_pylist()]
    rows.sort(key=lambda row: (not row["verdict"], -abs(row["raw_change_per_run_ns"] or 0)))
    return with_short_names(rows)


def lone_operators(diff: Diff) -> list[Row]:
    """Return the operators that only one log has, slowest first."""
    rows = [row | {"side": f"only {row['side']}"} for row in diff.unmatched.to_pylist()]
    return with_short_names(sorted(rows, key=lambda row: -row["per_run_ns"]))


def _key(row: Row) -> tuple[object, ...]:
    return row["plan"], *(row[column] for column in OPERATOR_COLUMNS)


def render(
    logs: list[StrPath],
    baseline: list[StrPath],
    ranges: StrPath | None,
    select: Selection,
    *,
    describe_baseline: bool,
    show_private: bool,
) -> str:
    """Return the HTML of a page about `logs`, with a diff if `baseline` is not empty."""
    after, before = Log(logs, select), Log(baseline)
    tensors = None
    if ranges is not None:
        tensors = ranges_of(
            ranges, [row for log in (after, before) for row in log.catalog.tables["models"].values()]
        )
        if tensors.warning:
            _log.warning("%s", printable(tensors.warning))
    described, new = describe(after, *TALLIES * bool(baseline))
    old_described, old = describe(before, *TALLIES) if describe_baseline else (None, scan(before, *TALLIES))
    names = _names([*logs, *baseline])
    privacy = Privacy([after, before], select, show_private=show_private)
    for row in (*described.summary.loads.to_pylist(), *described.summary.advice.to_pylist()):
        privacy.hide_paths(map(row.get, ("name", "path", "file")))
    return _template(privacy).render(
        name=", ".join(names[: len(logs)]),
        baseline_name=", ".join(names[len(logs) :]),
        log=described,
        selection=wording.selection_in_words(select),
        baseline=old_described,
        diff=diff_of(Side(*old), Side(*new)) if baseline else None,
        ranges=tensors,
    )


def _names(logs: list[StrPath]) -> list[str]:
    """Name the logs with no more of their paths than tells them apart, since a page is passed around."""
    paths = [PurePath(without_keys(log)).parts or (str(log),) for log in logs]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(PurePath(*path[-depth:])) for path in paths]


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _template(privacy: Privacy) -> jinja2.Template:
    folder = files(__package__) / "templates"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (folder / name).read_text(encoding="utf-8")),
        autoescape=True,
        extensions=["jinja2.ext.do"],
        # Whatever is written loses its folders and has control characters escaped, so no template can forget.
        finalize=lambda value: _lines(privacy.text(value)) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    writers = duration, times, wording.change, wording.amount, wording.shapes, operator_label, counted
    readers = changed_operators, lone_operators, wording.own_findings, wording.outside_operators
    environment.filters |= {function.__name__: function for function in (*writers, *readers)}
    environment.filters["grouped"] = "{:,}".format
    environment.globals["privacy"] = privacy
    return environment.get_template("page.html")
