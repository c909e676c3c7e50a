"""A summary's tables of generation and of loading."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from sinks.analysis.histogram import Histograms
from sinks.analysis.rows import Rows, Tally
from sinks.analysis.scan import Log
from sinks.arrow.catalog import Row

_TEXT, _INT = pa.string(), pa.int64()
_MAX_LOADED = 1000
_OTHER_MODELS = "(other models)", "", "", 0

GENERATION_SCHEMA = pa.schema(
    {"name": _TEXT, "origin": _TEXT, "count": _INT, "failed": _INT}
    | {"first_token_ns": _INT, "first_token_p99_ns": _INT, "tokens_per_second": pa.float64()}
    | {"prompt_tokens": _INT, "output_tokens": _INT, "batch_size": _INT}
)
LOADS_SCHEMA = pa.schema(
    {"name": _TEXT, "path": _TEXT, "count": _INT, "in_requests": _INT, "total_ns": _INT}
    | {"file": _TEXT, "line": _INT}
)

_Model = tuple[str, str | None]
"""A model's name and origin."""
_LENGTHS = "prompt_tokens", "output_tokens", "batch_size"


class GenerationTotals(Tally):
    """Each figure is a median over the generations that did not fail."""

    table = "requests"
    columns = (
        "model_name", "model_origin", "status", "first_token_ns", "decode_ns", *_LENGTHS,
    )  # fmt: skip

    def __init__(self, log: Log) -> None:
        self._histograms: Histograms[tuple[_Model, str]] = Histograms()
        self._counts: Counter[_Model] = Counter()
        self._failures: Counter[_Model] = Counter()

    def add(self, rows: Rows) -> None:
        if rows.batch["model_name"].null_count == rows.batch.num_rows:
            return
        values = {name: rows.numbers(name) for name in self.columns[2:]}
        is_failed, decode_ns = values.pop("status") != 0, values.pop("decode_ns")
        later_tokens = values["output_tokens"] - 1
        values["token_ns"] = np.where(later_tokens > 0, decode_ns // np.maximum(later_tokens, 1), -1)
        for model, own in rows.split("model_name", "model_origin"):
            if model[0] is not None:
                sound = own[~is_failed[own]]
                self._counts[model] += len(own)
                self._failures[model] += len(own) - len(sound)
                for name, column in values.items():
                    if len(known := column[sound[column[sound] >= 0]]):
                        number = self._histograms.number((model, name))
                        self._histograms.count(np.full(len(known), number), known)

    def compact(self) -> None:
        self._histograms.compact()

    def merge(self, other: GenerationTotals) -> None:
        self._histograms.merge(other._histograms)
        self._counts.update(other._counts)
        self._failures.update(other._failures)

    def rows(self) -> list[Row]:
        """Return a row of `GENERATION_SCHEMA` for each model, the busiest first."""
        histograms, rows = self._histograms.by_key, []
        namesakes = Counter(name for name, _ in self._counts)
        for model, count in self._counts.most_common():
            (name, origin), row = model, dict.fromkeys(GENERATION_SCHEMA.names)
            row["name"] = f"{name} ({origin})" if origin and namesakes[name] > 1 else name
            row |= {"origin": origin, "count": count, "failed": self._failures[model]}
            for column in "first_token_ns", *_LENGTHS:
                row[column] = found.quantile_ns(0.5) if (found := histograms.get((model, column))) else None
            if found := histograms.get((model, "first_token_ns")):
                row["first_token_p99_ns"] = found.quantile_ns(0.99)
            if found := histograms.get((model, "token_ns")):
                row["tokens_per_second"] = 1e9 / max(1, found.quantile_ns(0.5))
            rows.append(row)
        return rows


class LoadTotals(Tally):
    """Counts the loads of each model, and finds the line of the program that asks for most of them."""

    table = "loads"
    columns = (
        "model_name", "path", "file", "line", "step", "request", "duration_ns", "source", "start_ns",
    )  # fmt: skip

    def __init__(self, log: Log) -> None:
        self._sums: dict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
        """By model and place."""

    def add(self, rows: Rows) -> None:
        durations_ns, is_in_request = rows.numbers("duration_ns"), rows.numbers("request") >= 0
        for (*key, step), own in rows.split(*self.columns[:5]):
            sums = Counter(total_ns=int(durations_ns[own].sum()))
            if step == "open":
                sums.update(count=len(own), in_requests=int(is_in_request[own].sum()))
            self._add(tuple(key), sums)

    def merge(self, other: LoadTotals) -> None:
        for key, sums in other._sums.items():
            self._add(key, sums)

    def rows(self) -> list[Row]:
        """Return a row of `LOADS_SCHEMA` for each model, the one that took longest first."""
        rows: dict[tuple[str, str], Row] = {}
        for (name, path, file, line), sums in sorted(self._sums.items(), key=lambda item: -item[1]["count"]):
            row = rows.setdefault((name, path), {"name": name, "path": path, "file": file, "line": line})
            row |= {column: row.get(column, 0) + sums[column] for column in LOADS_SCHEMA.names[2:5]}
        return sorted(rows.values(), key=lambda row: -row["total_ns"])

    def _add(self, key: tuple[Any, ...], sums: Counter[str]) -> None:
        self._sums[key if key in self._sums or len(self._sums) < _MAX_LOADED else _OTHER_MODELS].update(sums)
