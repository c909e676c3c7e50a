"""What a rule receives, which is a log in bounded memory, and the advice that it gives."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from instrument import LAUNCH_SUFFIX
from sinks.analysis.facts import facts_of
from sinks.analysis.identity import settings_of
from sinks.analysis.rows import Rows, Tally
from sinks.analysis.runs import scrambled
from sinks.analysis.scan import Log
from sinks.analysis.wording import grouped
from sinks.arrow.catalog import Row
from sinks.arrow.schema import SEGMENTED

SAMPLED_TABLES = "calls", "requests", "loads"
_MAX_ROWS = 10_000
_STRETCH_BITS = 30  # about a second


@dataclass(frozen=True)
class Advice:
    """One cause of lost time, and what to change."""

    kind: str
    """A short name for the cause, such as "threads"."""
    cause: str
    """One sentence in plain words."""
    evidence: str
    """What was measured."""
    cure: str
    """The line of code or the setting."""
    cost_ns: float = 0
    """About how much of the log's time the cause costs in all. Advice is ranked by it."""
    gain: float | None = None
    """How many times faster the program's work would be, if the log supports an estimate."""
    model: str | None = None
    file: str | None = None
    """With `line` and `function`, the place in the program. Left out, it is where `model` is called."""
    line: int | None = None
    function: str | None = None

    def at(self, place: Place) -> Advice:
        """Return the same advice, pointing to that line of the program."""
        return replace(self, **place._asdict())


Rule = Callable[["LogView"], Iterable[Advice] | Advice | None]


class RowSample(Tally):
    """A tally of all the rows of a short log, or of whole seconds chosen evenly from a long one."""

    def __init__(self, log: Log, table: str) -> None:
        self.table, self.columns = table, tuple(SEGMENTED[table].names)
        self._batch = pa.RecordBatch.from_pylist([], SEGMENTED[table]).replace_schema_metadata()
        self._ranks = np.zeros(0, np.int64)

    def add(self, rows: Rows) -> None:
        start_ns = rows.numbers("start_ns")
        ranks = scrambled(start_ns >> _STRETCH_BITS)
        is_wanted = start_ns >= 0
        if len(self._ranks) == _MAX_ROWS:
            is_wanted &= ranks < self._ranks[-1]
        if is_wanted.any():
            self._keep(rows.batch.select(self.columns).filter(pa.array(is_wanted)), ranks[is_wanted])

    def merge(self, other: RowSample) -> None:
        self._keep(other._batch, other._ranks)

    def rows(self) -> list[Row]:
        return list(self._batch.sort_by("start_ns").to_pylist())

    def _keep(self, batch: pa.RecordBatch, ranks: np.ndarray) -> None:
        ranks = np.concatenate([self._ranks, ranks])
        order = np.argsort(ranks, kind="stable")[:_MAX_ROWS]
        both = pa.Table.from_batches([self._batch, batch.replace_schema_metadata()]).take(order)
        self._batch, self._ranks = next(iter(both.combine_chunks().to_batches()), self._batch), ranks[order]


class Place(NamedTuple):
    """A line of the program. `Advice.at` points to it."""

    file: str | None = None
    line: int | None = None
    function: str | None = None

    @classmethod
    def of(cls, row: Row) -> Place:
        return cls(*map(row.get, cls._fields))


@dataclass(frozen=True, repr=False, eq=False)
class ModelView:
    """One model of a log, with all its instances in all processes."""

    number: int
    name: str
    settings: Row
    """Its `properties` in the log."""
    count: int
    """With `total_ns` and `median_ns`, a figure of all its calls."""
    total_ns: int
    median_ns: int
    calls: list[Row]
    """Its rows among `LogView.calls`."""
    operators: list[Row] = field(default_factory=list)
    """The summary's rows for the plan that ran most."""
    loaded_at: Place = field(default_factory=Place)
    section: Row = field(default_factory=dict)
    """That plan's row in the summary's `sections`, with its `kernels`."""
    kernels: list[Row] = field(default_factory=list)

    @cached_property
    def inspections(self) -> list[Row]:
        """What each of its inspected calls showed, with the columns of that call."""
        return [call | facts_of(call["inspection"]) for call in self.calls if call["inspection"]]

    @cached_property
    def facts(self) -> Row:
        """The latest value of each fact among `inspections`, such as "engine" and "threads"."""
        return {name: value for each in self.inspections for name, value in each.items()}

    def share_with(self, fact: str) -> float:
        """Return the share of its inspected calls in which a fact is true, or is there and not 0."""
        return sum(bool(each.get(fact)) for each in self.inspections) / max(1, len(self.inspections))

    @property
    def is_on_cpu(self) -> bool:
        """Whether its operators' times are those of their work, and not of queueing that on a device."""
        return bool(self.section) and not self.section["plan"].endswith(LAUNCH_SUFFIX)

    @property
    def engine(self) -> str:
        """It is "onnxruntime", "torch", "litert", or empty for an engine of your own."""
        return str(self.facts.get("engine", ""))

    @property
    def called_at(self) -> Place:
        """The line of the program that called it, in the latest call of which that is known."""
        callers = self.facts.get("callers")
        return Place(**callers[0]) if callers else Place()


class LogView:
    """The selected part of a log. What an earlier release did not record is None, or has no rows."""

    def __init__(self, log: Log, tables: Mapping[str, list[Row]], samples: Iterable[RowSample]) -> None:
        self.log = log
        self.tables = tables
        """The rows of each of the summary's tables, which are figures of the whole log."""
        rows = {sample.table: sample.rows() for sample in samples}
        self.calls = [call for call in rows["calls"] if call["model"] is not None and not call["block"]]
        """Like `requests` and `loads`, up to 10,000 rows in order of time: all, or whole seconds."""
        self.requests, self.loads = rows["requests"], rows["loads"]
        self.models = self._models()
        """The model that took the most time comes first."""

    def process_of(self, row: Row) -> tuple[str | None, int | None]:
        """Return the host and the process id of a call, a request or a load."""
        source = self.log.catalog.row("sources", row["source"])
        return source.get("host"), source.get("pid")

    def name_of(self, load: Row) -> str:
        """Return the name under which `models` lists the model that a load made."""
        is_tapped = load["model"] is not None
        return (
            self.log.models.of(load["source"], load["model"]).name if is_tapped else str(load["model_name"])
        )

    @cached_property
    def usage(self) -> list[Row]:
        """What a process used in each stretch of time between two readings, with the `source` of a call."""
        return [
            facts_of(call["usage"]) | {"source": call["source"]} for call in self.calls if call.get("usage")
        ]

    @cached_property
    def model_ns(self) -> int:
        """The time of all calls of all models."""
        return sum(model.total_ns for model in self.models)

    @cached_property
    def work_ns(self) -> float:
        """All the time that the program spent serving: in models, and around them. Idle time is left out."""
        around_ns = sum(each["outside_ns"] for each in self.usage)
        ratio = max(0, around_ns) / max(1, sum(each["calls_ns"] for each in self.usage))
        if outermost := [row for row in self.requests if row["outer"] is None and row["calls"]]:
            model_ns = max(1, sum(row["model_ns"] for row in outermost))
            ratio = sum(row["duration_ns"] for row in outermost) / model_ns - 1
        return float(self.model_ns * (1 + ratio))

    def gain_of(self, saved_ns: float) -> float | None:
        """Return how many times faster the program's work is without this much of its time."""
        return self.work_ns / (self.work_ns - saved_ns) if 0 < saved_ns < self.work_ns else None

    def _models(self) -> list[ModelView]:
        identified = grouped(self.calls, lambda call: self.log.models.of(call["source"], call["model"]))
        groups = grouped(self.tables["models"], lambda row: row["model"])
        loads = {self.name_of(row): row for row in self.loads if row["step"] == "open"}
        models = [
            ModelView(
                identity.number or 0, identity.name, settings_of(identity.properties),
                count=sum(row["calls"] for row in rows),
                total_ns=sum(map(_time_with_cold_ns, rows)),
                median_ns=max(rows, key=lambda row: row["count"])["median_ns"],
                calls=calls,
                **self._main_plan(identity.number),
                loaded_at=Place.of(loads.get(identity.name, {})),
            )
            for identity, calls in identified.items()
            if (rows := groups.get(identity.number))
        ]  # fmt: skip
        return sorted(models, key=lambda model: -model.total_ns)

    def _main_plan(self, model: int | None) -> Row:
        """Return the section with operators or kernels that has the most runs, and those."""
        own = {
            name: [row for row in self.tables[name] if row["model"] == model]
            for name in ("operators", "kernels")
        }
        sections = [self.tables["sections"][row["section"]] for rows in own.values() for row in rows]
        main = max(sections, key=lambda section: section.get("count") or 0, default={})
        found = {
            name: [row for row in rows if row["section"] == main["section"]] for name, rows in own.items()
        }
        return {"section": main, **found}


def _time_with_cold_ns(row: Row) -> int:
    return int(row["total_ns"] + (row["cold_ns"] if row["is_first_left_out"] else 0))


def for_each_model(rule: Callable[[LogView, ModelView], Advice | None]) -> Rule:
    """Turn a rule about one model into a rule about a log. Its advice gets that model's name."""

    @wraps(rule)
    def apply(view: LogView) -> Iterator[Advice]:
        for model in view.models:
            if advice := rule(view, model):
                yield replace(advice, model=model.name)

    return apply
