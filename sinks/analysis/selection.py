"""Which part of a log a question is about."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from instrument import UsageError
from sinks.analysis.facts import Shapes, attribute_text
from sinks.analysis.identity import Models
from sinks.analysis.rows import INVOKES, Links, Marker, Rows, invoke_rows
from sinks.analysis.runs import NOBODY, Columns, Numbers
from sinks.arrow.catalog import Catalog

Moment = datetime | str
"""A datetime or its ISO 8601 form; in UTC unless it names a zone."""

_OTHER, _WANTED = 1, 2
_CALLS = ""
"""In place of an attribute's name, the fact that a call is of the chosen model and runs."""


def _marks(name: str, texts: list[str], rows: Rows) -> Numbers:
    index, values = rows.values(name)
    is_match = np.array([any(_matches(value, text) for text in texts) for value in values], bool)
    has_value = np.array([value is not None for value in values], bool)
    marks: Numbers = np.where(is_match, _WANTED, _OTHER * has_value)[index]
    return marks


def _matches(value: object, wanted: str) -> bool:
    if value is None:
        return False
    if isinstance(value, Shapes):
        shapes = {part.split()[0] for part in value.text.strip("()").split(", ")}
        asked = wanted.lower().replace("[", "").replace("]", "")
        return asked == value.text or asked.replace(" ", "").replace(",", "x") in shapes
    if attribute_text(value) == (wanted.lower() if value in ("true", "false") else wanted):
        return True
    if isinstance(value, int | float):
        low, dots, high = wanted.partition("..")
        with suppress(ValueError):
            return (
                _number(low or "-inf") <= value <= _number(high or "inf") if dots else value == _number(low)
            )
    return False


def _number(text: str) -> float:
    """Whole numbers stay exact, since a float would make neighbouring long ids equal."""
    return int(text) if text.lstrip("-").isdigit() else float(text)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A filter on a log. Every field given must match; a run is kept whole, judged by its start time."""

    model: str | int | None = None
    """A name, a number as the summary shows it, or the first eight or more digits of a hash."""
    host: str | None = None
    backend: str | None = None
    phase: str | None = None
    since: Moment | None = None
    until: Moment | None = None
    runs: Collection[int] | str | None = None
    """Run numbers, or text such as "3,10-20"."""
    where: Mapping[str, object] | Collection[str] | str | None = None
    """Attributes that a run must have, as a mapping or as texts such as "tenant=eu" and "tokens=100..200".

    "shape", "trace_id" and "request", which is a request's name, count as attributes.
    Of several values for one name, any may match.
    """


def conditions_of(select: Selection) -> dict[str, list[str]]:
    """Return, for each name in `where`, the values of which a run must have one."""
    where, wanted = select.where or (), defaultdict[str, list[str]](list)
    if isinstance(where, Mapping):
        return {
            name: list(map(str, value if isinstance(value, list | tuple | set) else [value]))
            for name, value in where.items()
        }
    for condition in [where] if isinstance(where, str) else where:
        name, equals, text = condition.partition("=")
        if not (equals and name.strip()) or name.endswith(("!", "<", ">")):
            raise UsageError(f"{condition!r} is not a condition; write it as tenant=eu or tokens=100..200")
        wanted[name.strip()].append(text.strip())
    return wanted


class Sieve:
    """Applies a selection to the logs that one catalog describes."""

    def __init__(self, selection: Selection, catalog: Catalog, models: Models) -> None:
        self.selection = selection
        self._catalog, self._models = catalog, models
        self._since_ns, self._until_ns = _epoch_ns(selection.since), _epoch_ns(selection.until)
        self._runs = _spans(selection.runs)
        self._has_period = self._since_ns is not None or self._until_ns is not None
        self.conditions = conditions_of(selection)
        has_choice = self._runs is not None or selection.model is not None
        self.is_filtering = bool(has_choice or self._has_period or self.conditions or selection.host)
        self.links: dict[str, Links] = {}
        """For each of the `markers`. Whoever opens the logs fills them."""
        hosts = {row["host"].lower() for row in catalog.tables["sources"].values()}
        if selection.host is not None and selection.host.lower() not in hosts:
            names = ", ".join(sorted(hosts))
            raise UsageError(f"the logs have no host {selection.host!r}, only {names or 'none'}")
        if selection.model is not None and not any(self._is_model(*key) for key in catalog.tables["models"]):
            names = ", ".join(sorted({models.of(*key).name for key in catalog.tables["models"]}))
            raise UsageError(f"the logs have no model {selection.model!r}, only {names or 'none'}")

    def markers(self, *, has_requests: bool) -> dict[str, Marker]:
        """Return the facts that a row may have to inherit from another table before it can be judged."""
        markers: dict[str, Marker] = {
            name: partial(_marks, name, texts) for name, texts in self.conditions.items()
        }
        if has_requests and (self.selection.model is not None or self._runs is not None):
            markers[_CALLS] = self._call_marks
        return markers

    def selected(self, rows: Rows) -> Rows:
        """Return the selected calls or requests. A request is selected with any of its calls."""
        if not (self.is_filtering and len(rows)):
            return rows
        is_kept = rows.mapped(self._is_host, "source").astype(bool)
        if rows.table == "calls":
            is_kept &= self._call_marks(rows) == _WANTED
        if self._has_period:
            is_kept &= self._is_in_time(rows.wall_ns(self._catalog))
        if rows.table == "loads":  # a load is no run, has no attributes, and knows its model only by name
            models = self._catalog.tables["models"].items()
            names = [row["name"] for key, row in models if self.takes(*key)]
            is_named = pc.is_in(rows.batch["model_name"], pa.array(names, pa.string())).to_numpy(False)
            is_kept &= (is_named | (self.selection.model is None)) & (not (self.conditions or self._runs))
        for links in self.links.values() if rows.table != "loads" else ():
            is_kept &= links.of(rows) == _WANTED
        return Rows(rows.batch.filter(is_kept), rows.table)

    def takes(self, source: str, model: int | None) -> bool:
        return self._is_host(source) and (self.selection.model is None or self._is_model(source, model))

    def takes_counter(self, source: str, model: int | None) -> bool:
        """Return whether a counter is selected. A process-wide counter matches any model."""
        return self._is_host(source) if model is None else self.takes(source, model)

    def takes_operator(self, backend: str, phase: str) -> bool:
        wanted = (self.selection.backend, backend), (self.selection.phase, phase)
        return all(choice is None or choice.lower() == value.lower() for choice, value in wanted)

    def whole_runs(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the rows of the selected runs, whatever their backend and phase."""
        if not (batch.num_rows and self.is_filtering):
            return batch
        events = Columns(batch)
        run = events.run_numbers()
        starts = np.flatnonzero(np.diff(run, prepend=NOBODY))
        is_kept: Numbers = np.logical_or.reduceat(events.mapped(self.takes, "source", "model") > 0, starts)
        if self._has_period:
            is_kept &= self._is_in_time(np.minimum.reduceat(events.wall_ns(self._catalog), starts))
        is_kept &= self._is_among_runs(events.numbers("run")[starts])
        for name in self.conditions:
            invokes = invoke_rows(events)
            marks = self.links[name].of(Rows(batch.take(invokes), INVOKES))
            is_kept &= np.bincount(run[invokes[marks == _WANTED]], minlength=len(is_kept)) > 0
        return batch.filter(is_kept[run])

    def rows(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the rows of the selected runs, without operators of other backends and phases."""
        batch = self.whole_runs(batch)
        for name in ("backend", "phase"):
            if choice := getattr(self.selection, name):
                batch = batch.filter(pc.is_in(pc.utf8_lower(batch[name]), pa.array([choice.lower(), ""])))
        return batch

    def _call_marks(self, rows: Rows) -> Numbers:
        if rows.table != "calls":
            return np.zeros(len(rows), np.int64)
        is_taken = self._is_among_runs(rows.numbers("run"))
        if self.selection.model is not None:
            is_taken &= rows.mapped(self._is_model, "source", "model") > 0
        return np.where(is_taken, _WANTED, _OTHER)

    def _is_in_time(self, began_ns: Numbers) -> Numbers:
        until_ns = 2**63 if self._until_ns is None else self._until_ns
        return (began_ns >= max(0, self._since_ns or 0)) & (began_ns < until_ns)

    def _is_among_runs(self, runs: Numbers) -> Numbers:
        is_among = np.full(len(runs), self._runs is None)
        for first, last in self._runs or ():
            is_among |= (runs >= first) & (runs <= last)
        return is_among

    def _is_host(self, source: str) -> bool:
        host = self.selection.host
        return host is None or self._catalog.row("sources", source).get("host", "").lower() == host.lower()

    def _is_model(self, source: str, index: int | None) -> bool:
        model, wanted = self._models.of(source, index), str(self.selection.model).lower()
        is_hash_prefix = len(wanted) >= 8 and model.hash.startswith(wanted)
        own_name = self._catalog.row("models", source, index).get("name", model.name)
        return is_hash_prefix or wanted in (model.name.lower(), own_name.lower(), str(model.number))


def _epoch_ns(moment: Moment | None) -> int | None:
    if moment is None:
        return None
    try:
        time = datetime.fromisoformat(moment.strip()) if isinstance(moment, str) else moment
    except ValueError:
        raise UsageError(f"{moment!r} is not a time; write it as 2030-01-31T14:05, in UTC") from None
    return round(time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1e6) * 1000


def _spans(runs: Collection[int] | str | None) -> list[tuple[int, int]] | None:
    if not isinstance(runs, str):
        return None if runs is None else [(run, run) for run in runs]
    found = [re.fullmatch(r"(\d+)(?:-(\d+))?", part) for part in "".join(runs.split()).split(",")]
    if not all(found):
        raise UsageError(f"{runs!r} is not a selection of runs; write it as 3,10-20")
    return [(int(span[1]), int(span[2] or span[1])) for span in found if span]
