"""Notes that warn a summary's reader where its figures could mislead, or where the log lacks runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

from instrument import LAUNCH_SUFFIX, RANGES_CATEGORY, WAITING_COUNTER
from sinks.analysis.identity import ModelIdentity
from sinks.analysis.scan import Log
from sinks.analysis.selection import Selection, Sieve
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.expiry import Expired
from sinks.arrow.presence import State, sealed_dead_writers, unclosed_writers
from sinks.arrow.reader import LogFolder, Logs, as_list
from sinks.text import counted

_NOTABLE_ROUNDING = 0.1
_VERY_DIFFERENT_SIZES = 2
_NOTABLE_SHARE_OF_RUNS = 0.05  # from here on the waits reach p95
_NAMED = 3


def about_log(log: Log, sections: Iterable[Row], expired: Expired) -> Iterator[str]:
    """Yield the notes that concern no single section."""
    yield from waits_between_steps(log, sections)
    yield from left_ranges(log)
    yield from early_ends(log.paths)
    yield from expired.sentences()
    yield from lost_rows(log.catalog, expired)


def mixed_shapes(model: Row, sizes: Sequence[Row]) -> Iterator[str]:
    """Yield a note if a model's inputs differ much in size. `sizes` are its rows of that table."""
    if sizes and sizes[-1]["max_elements"] >= _VERY_DIFFERENT_SIZES * max(1, sizes[0]["min_elements"]):
        yield (
            f"The figures of {model['name']} mix input shapes from {sizes[0]['smallest']} to "
            f"{sizes[-1]['largest']}. Compare them with `--by shape`."
        )


def coarse_clock(section: Row) -> Iterator[str]:
    """Yield a note if the engine's whole microseconds lose a notable part of the operators' time."""
    if rounding_ns := section.get("rounding_ns"):
        share = rounding_ns / (section["typical_ns"] - section["unattributed_ns"] + rounding_ns)
        if share > _NOTABLE_ROUNDING:
            yield (
                f"The operators of {section['name']} are too quick for the engine's whole microseconds, "
                f"which lose about {share:.0%} of their time. `optap profile --timing stepwise` is finer."
            )


def launch_times(section: Row) -> Iterator[str]:
    """Yield a note if the model ran on a device that works asynchronously."""
    if section["plan"].endswith(LAUNCH_SUFFIX):
        yield (
            f"The times of {section['name']} are launch times: they say how long it took to queue work on "
            "the device, which may have done it later. Use the device's own profiler for kernel times."
        )


def waits_between_steps(log: Log, sections: Iterable[Row]) -> Iterator[str]:
    """Yield a note for each model whose stepwise runs often waited to run Python."""
    stepwise_runs: dict[int | None, int] = defaultdict(int)
    for section in sections:
        if section["plan"].startswith("stepwise"):
            stepwise_runs[section["model"]] += section["warm_runs"] + section["cold_runs"]
    waits_us: dict[ModelIdentity, list[float]] = defaultdict(list)
    for row in log.readings("name", WAITING_COUNTER) if stepwise_runs else ():
        waits_us[log.models.of(row["source"], row["model"])].append(row["value"])
    for model, waits in waits_us.items():
        if 0 < stepwise_runs[model.number] * _NOTABLE_SHARE_OF_RUNS <= len(waits):
            yield (
                f"The stepwise times of {model.name} are spoilt: {len(waits):,} runs waited a median of "
                f"{median(waits) / 1000:,.0f} ms for the interpreter lock or a processor, and their "
                "operators were billed for it. Use the timed plan, or profile in a quiet process."
            )


def empty_selection(sieve: Sieve, operators: Collection[tuple[str, str]], *, has_runs: bool) -> Iterator[str]:
    """Yield a note if nothing was selected. `operators` has each backend and phase in the selected runs."""
    selection = sieve.selection
    wanted = {name: value for name in ("backend", "phase") if (value := getattr(selection, name)) is not None}
    if not has_runs:
        if selection != Selection():
            yield "The selection matches none of the runs in the logs."
    elif wanted and not any(sieve.takes_operator(*operator) for operator in operators):
        asked = " and ".join(f"{name} {value!r}" for name, value in wanted.items())
        named = ({"backend": backend, "phase": phase} for backend, phase in operators)
        found = {" ".join(operator[name] or "unnamed" for name in wanted) for operator in named}
        yield f"No operator has {asked}; these runs have {', '.join(sorted(found)) or 'no operators'}."


def early_ends(logs: Logs) -> Iterator[str]:
    """Yield a note if a writer died, and another if it cannot be told from here whether one did."""
    states: list[tuple[str, State]] = []
    sealed: set[str] = set()
    for folder in map(LogFolder.existing, as_list(logs)):
        states += unclosed_writers(folder).items()
        sealed |= sealed_dead_writers(folder)
    alive, unsealed, unknown = (
        {writer for writer, state in states if state is wanted}
        for wanted in (State.ALIVE, State.DEAD, State.UNKNOWN)
    )
    if dead := (sealed | unsealed) - alive:
        advice = " Run `optap seal` on the log, so that other tools can read all of it." * bool(unsealed)
        yield (
            f"The log ends early: {counted(len(dead), 'writer')} died without closing it, so the runs of "
            f"the last few seconds before that may be missing.{advice}"
        )
    if unknown := unknown - alive - dead:
        yield (
            f"The log was not closed by {counted(len(unknown), 'writer')} that cannot be checked from here. "
            "Either it is still being written, or it ends early."
        )


def lost(catalog: Catalog, expired: Expired, column: str) -> int:
    """Add up a column of the table "drops", with the writers whose own counts have expired."""
    return sum(row[column] for row in (*catalog.tables["drops"].values(), vars(expired)))


def lost_rows(catalog: Catalog, expired: Expired) -> Iterator[str]:
    """Yield a note if a writer could not keep the rows of some calls or requests."""
    counts = {noun: lost(catalog, expired, f"lost_{noun}s") for noun in ("call", "request")}
    if lacking := [counted(count, noun) for noun, count in counts.items() if count]:
        yield f"The figures lack {' and '.join(lacking)}, lost when the writer failed or fell behind."


def left_out_calls(model: Row) -> Iterator[str]:
    """Yield notes on the calls that a model's other figures lack. `model` is a row of that table."""
    if calls := model["slowed_calls"]:
        yield (
            f"The unobserved figures of {model['name']} leave out {counted(calls, 'run')} that another "
            "observer, such as `optap record`, slowed down."
        )
    if calls := model["outliers_without_events"]:
        yield (
            f"The events of {counted(calls, 'slow, cold or failed call')} of {model['name']} were given up "
            "to keep the log small. They count in its latency, but have no operator times."
        )


@dataclass
class _Checks:
    """A RangeWatch's check is two counts of tensors, and then the readings of the tensors that it names."""

    counts: int = 0
    failed: int = 0
    last_failed: tuple[str, int] | None = None
    readings: dict[str, list[Row]] = field(default_factory=dict)
    """Those of the last check that failed, by name. The first of each is the share of runs."""

    def add(self, row: Row) -> None:
        check = row["source"], row["time_ns"]
        if row["units"] == "tensors":
            self.counts += 1
            if row["value"] and check != self.last_failed:
                self.failed, self.last_failed, self.readings = self.failed + 1, check, {}
        elif check == self.last_failed:
            self.readings.setdefault(row["name"], []).append(row)


def left_ranges(log: Log) -> Iterator[str]:
    """Yield a note for each model on which a RangeWatch had a finding."""
    by_model: dict[ModelIdentity, _Checks] = defaultdict(_Checks)
    for row in log.readings("category", RANGES_CATEGORY):
        by_model[log.models.of(row["source"], row["model"])].add(row)
    for model, checks in by_model.items():
        if checks.failed:
            named = [
                f"{name} ({', '.join(map(_amount, rows))})"
                for name, rows in checks.readings.items()
                if rows[0]["value"]
            ]
            yield (
                f"Traffic left the calibrated ranges of {model.name} in {checks.failed:,} of "
                f"{checks.counts // 2:,} checks. The last of those found first: {'; '.join(named[:_NAMED])}. "
                "Check how the inputs are prepared, or calibrate again on this traffic."
            )


def _amount(row: Row) -> str:
    value = f"{row['value']:.3g}" if row["value"] < 100 else f"{row['value']:,.0f}"
    return value + " " * (not row["units"].startswith("%")) + str(row["units"])
