"""Notes that warn a summary's reader where its figures could mislead."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from sinks.analysis.identity import ModelIdentity, settings_of
from sinks.analysis.selection import Selection, Sieve
from sinks.analysis.summary.tally import Kind, Origin, Series
from sinks.arrow.catalog import Catalog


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
