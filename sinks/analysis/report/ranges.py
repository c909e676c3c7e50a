"""The tensor ranges that a page lists, and whose they are."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePath

from instrument import TensorInfo, TensorKey
from sinks.analysis.report.names import with_short_names
from sinks.arrow.catalog import Row
from sinks.files import StrPath
from sinks.minmax.reader import Recording, read_ranges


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
        tensor(key) | {"low": low, "high": high, "min": extremes[key][0], "max": extremes[key][1]}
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
