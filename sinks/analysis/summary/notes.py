"""Notes that warn a summary's reader where its figures could mislead."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from statistics import median

import pyarrow.compute as pc

from instrument import LAUNCH_SUFFIX, WAITING_COUNTER
from sinks.analysis.identity import ModelIdentity, Models, settings_of
from sinks.analysis.selection import Selection, Sieve
from sinks.analysis.summary.series import Kind, Origin, Series
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.reader import Logs, read_counter_batches

_NOTABLE_ROUNDING = 0.1
_VERY_DIFFERENT_SIZES = 2
_NOTABLE_SHARE_OF_RUNS = 0.05  # from here on the waits reach p95


def differing_settings(all_properties: Iterable[str]) -> dict[str, list[str]]:
    """Map each setting that differs between the models to its values, in order of appearance."""
    described = list(map(settings_of, all_properties))
    values = {
        name: list(dict.fromkeys(str(settings.get(name, "unset")) for settings in described))
        for name in sorted({name for settings in described for name in settings})
    }
    return {name: found for name, found in values.items() if len(found) > 1}


def mixed_settings(model: ModelIdentity, origins: Iterable[Origin], catalog: Catalog) -> Iterator[str]:
    mixed = differing_settings(row["properties"] for key in origins if (row := catalog.row("models", *key)))
    if differences := [f"{name} {' and '.join(sorted(values))}" for name, values in mixed.items()]:
        yield (
            f"The figures of {model.name} mix runs with different settings: {', '.join(differences)}. "
            "Summarize each recording alone, or compare two with `optap diff`."
        )


def mixed_shapes(section: Row, sizes: Sequence[Row]) -> Iterator[str]:
    """Yield a note if a section's inputs differ much in size. `sizes` are its rows of that table."""
    if sizes and sizes[-1]["max_elements"] >= _VERY_DIFFERENT_SIZES * max(1, sizes[0]["min_elements"]):
        yield (
            f"The figures of {section['name']} mix input shapes from {sizes[0]['smallest']} to "
            f"{sizes[-1]['largest']}. Compare them with `--by shape`."
        )


def coarse_clock(section: Row) -> Iterator[str]:
    """Yield a note if the engine's whole microseconds lose a notable part of the operators' time."""
    if rounding_ns := section.get("rounding_ns"):
        share = rounding_ns / (section["mean_ns"] - section["unattributed_ns"] + rounding_ns)
        if share > _NOTABLE_ROUNDING:
            yield (
                f"The operators of {section['name']} are too quick for the engine's whole microseconds, "
                f"which lose about {share:.0%} of their time. Use `--timing stepwise` for finer times."
            )


def launch_times(section: Row) -> Iterator[str]:
    """Yield a note if the model ran on a device that works asynchronously."""
    if section["plan"].endswith(LAUNCH_SUFFIX):
        yield (
            f"The times of {section['name']} are launch times: they say how long it took to queue work on "
            "the device, which may have done it later. Use the device's own profiler for kernel times."
        )


def waits_between_steps(logs: Logs, sections: Iterable[Row], models: Models, sieve: Sieve) -> Iterator[str]:
    """Yield a note for each model whose stepwise runs often waited to run Python."""
    stepwise_runs: dict[int | None, int] = defaultdict(int)
    for section in sections:
        if section["plan"].startswith("stepwise"):
            stepwise_runs[section["model"]] += section["warm_runs"] + section["cold_runs"]
    waits_us: dict[ModelIdentity, list[float]] = defaultdict(list)
    for batch in read_counter_batches(logs) if stepwise_runs else ():
        for row in batch.filter(pc.equal(batch["name"], WAITING_COUNTER)).to_pylist():
            if sieve.takes(row["source"], row["model"]):
                waits_us[models.of(row["source"], row["model"])].append(row["value"])
    for model, waits in waits_us.items():
        if 0 < stepwise_runs[model.number] * _NOTABLE_SHARE_OF_RUNS <= len(waits):
            yield (
                f"The stepwise times of {model.name} are spoilt: {len(waits):,} runs waited a median of "
                f"{median(waits) / 1000:,.0f} ms for the interpreter lock or a processor, and their "
                "operators were billed for it. Use the timed plan, or profile in a quiet process."
            )


def empty_selection(sieve: Sieve, all_series: Collection[Series]) -> Iterator[str]:
    """Yield a note if nothing was selected. `all_series` is not yet filtered by backend or phase."""
    selection = sieve.selection
    operators = [series for series in all_series if series.kind in (Kind.OPERATOR, Kind.KERNEL)]
    wanted = {name: value for name in ("backend", "phase") if (value := getattr(selection, name)) is not None}
    if not all_series:
        if selection != Selection():
            yield "The selection matches none of the runs in the logs."
    elif wanted and not any(sieve.takes_operator(series.backend, series.phase) for series in operators):
        asked = " and ".join(f"{name} {value!r}" for name, value in wanted.items())
        found = {" ".join(getattr(series, name) or "unnamed" for name in wanted) for series in operators}
        yield f"No operator has {asked}; these runs have {', '.join(sorted(found)) or 'no operators'}."
