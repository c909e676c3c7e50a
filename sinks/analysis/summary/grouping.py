"""Splits runs by their input shapes or an attribute, into a few groups however many values there are."""

from __future__ import annotations

import difflib
import zlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from instrument import UsageError
from sinks.analysis.facts import SHAPE, Shapes, attribute_text, attributes_at, request_numbers, values_at
from sinks.analysis.identity import ModelIdentity, Models
from sinks.analysis.runs import COLUMNS, Numbers, PlacedEvents, models_at
from sinks.analysis.scan import Log

MAX_GROUPS = 12
_RANGES = 8
_MAX_COUNTED_VALUES = 20_000
_MAX_LISTED = 10

Label = tuple[int, str]
"""A group's place in the order of groups, and its name."""


class Census:
    """Counts how often each value occurs. The groups follow from it, so it needs a pass of its own."""

    columns: tuple[str, ...] = (*COLUMNS, "start_ns", "detail")

    def __init__(self, log: Log, names: Sequence[str]) -> None:
        self.runs = 0
        self.counts: dict[tuple[str, ModelIdentity | None], Counter[Any]] = defaultdict(Counter)
        """By name and, for shapes, by model. Beyond a limit it holds the commonest values and a sample."""
        self.attribute_names: set[str] = set()
        self._names, self._models = names, log.models

    def add(self, events: PlacedEvents) -> None:
        batch, invokes = events.batch, np.flatnonzero(events.is_invoke)
        request = request_numbers(batch)
        self.runs += len(invokes)
        if len(self.attribute_names) < _MAX_COUNTED_VALUES:
            self.attribute_names.update(*attributes_at(batch, invokes)[1])
        for name in self._names:
            for model, rows in _by_model(events, invokes, name, self._models):
                index, values = values_at(batch, rows, name)
                counts = self.counts[name, model]
                once = np.unique(request[rows] * len(values) + index) % len(values)  # for each request
                for value, count in zip(values, np.bincount(once).tolist(), strict=True):
                    if value is not None:
                        counts[value] += count

    def merge(self, other: Census) -> None:
        self.runs += other.runs
        self.attribute_names |= other.attribute_names
        for key, counts in other.counts.items():
            self.counts[key].update(counts)
        self.compact()

    def compact(self) -> None:
        for key, counts in self.counts.items():
            if len(counts) > 2 * _MAX_COUNTED_VALUES:
                kept = sorted(counts, key=lambda value: (-counts[value], zlib.crc32(ascii(value).encode())))
                self.counts[key] = Counter({value: counts[value] for value in kept[:_MAX_COUNTED_VALUES]})

    def checked(self, built_in: Collection[str]) -> Census:
        """Refuse a name that no run has, and say which there are."""
        for name in self._names:
            if name != SHAPE and self.runs and not self.counts.get((name, None)):
                raise UsageError(
                    f"a summary cannot be split by {name!r}{self._guess(name, built_in)}; choose from "
                    f"{', '.join(built_in)}, or an attribute: {self._listed_names()}"
                )
        return self

    def descriptions(self) -> Iterator[str]:
        """Yield a sentence on each name: which values it has, or which names there are instead."""
        for name in self._names:
            counts = sum((found for key, found in self.counts.items() if key[0] == name), Counter[Any]())
            if counts:
                yield f"The runs have {name} {_listed([_text(value) for value, _ in counts.most_common()])}."
            else:
                guess = self._guess(name, [SHAPE])
                yield f"No run has the attribute {name!r}{guess}; {self._listed_names()}."

    def _guess(self, name: str, others: Collection[str]) -> str:
        known = {known.lower(): known for known in (*others, *sorted(self.attribute_names)) if known != name}
        close = difflib.get_close_matches(name.lower(), known, 1, 0.75)
        return f" (did you mean {known[close[0]]!r}?)" if close else ""

    def _listed_names(self) -> str:
        names = _listed(sorted(self.attribute_names))
        return f"these runs have {names or 'none; a program sets them with optap.annotate'}"


class Buckets:
    """The groups of one name: each value if there are few, or else ranges, or the commonest and "other"."""

    def __init__(self, counts: Counter[Any]) -> None:
        self._starts: list[Any] = []
        self._ranges: list[str] = []
        ordered = [value for value in counts if not isinstance(value, str)]
        if len(counts) > MAX_GROUPS and len(ordered) > len(counts) / 2:
            self._cut_into_ranges(sorted(ordered), counts)
            counts = Counter()
        commonest = sorted(counts, key=lambda value: (-counts[value], str(value)))
        named = commonest if len(commonest) <= MAX_GROUPS else commonest[: MAX_GROUPS - 1]
        named.sort(key=lambda value: (isinstance(value, str), value))
        self._named = {value: (place, _text(value)) for place, value in enumerate(named)}

    def label(self, value: Any) -> Label:
        if value is None:
            return MAX_GROUPS + 1, "(none)"
        if self._ranges and not isinstance(value, str):
            place = max(0, bisect_right(self._starts, value) - 1)
            return place, self._ranges[place]
        return self._named.get(value, (MAX_GROUPS, "(other)"))

    def _cut_into_ranges(self, values: list[Any], counts: Counter[Any]) -> None:
        """Cut where each range gets an equal part of the runs, and at wide gaps, so rare giants stand out."""
        before = np.cumsum([0, *(counts[value] for value in values)])
        cuts = set(np.searchsorted(before, before[-1] * np.arange(_RANGES) / _RANGES).tolist())
        sizes = np.array([value.elements if isinstance(value, Shapes) else value for value in values], float)
        jumps = np.divide(sizes[1:], sizes[:-1], out=np.ones(len(sizes) - 1), where=sizes[:-1] > 0)
        widest = np.argsort(-jumps, kind="stable")[: MAX_GROUPS - _RANGES - 1]
        cuts |= {int(at) + 1 for at in widest if jumps[at] > 2}
        starts = sorted(cuts - {len(values)})
        for start, end in zip(starts, [*starts[1:], len(values)], strict=True):
            self._starts.append(values[start])
            self._ranges.append(" to ".join(dict.fromkeys(map(_text, (values[start], values[end - 1])))))


class Grouping:
    """Labels each `invoke` event by the buckets that a census led to."""

    def __init__(self, names: Sequence[str], census: Census, models: Models) -> None:
        self._names, self._models = names, models
        self._buckets = {key: Buckets(counts) for key, counts in census.counts.items()}

    def labels(self, events: PlacedEvents) -> tuple[Numbers, list[tuple[Label, ...]]]:
        """Return the groups in a batch, and for each row the index of its run's group."""
        invokes = np.flatnonzero(events.is_invoke)
        request = request_numbers(events.batch)
        combined: Numbers = np.zeros(len(request), np.int64)
        groups: list[tuple[Label, ...]] = [()]
        for name in self._names:
            number, labels = self._labels_of(name, events, invokes, request)
            pairs, combined = np.unique(combined * len(labels) + number, return_inverse=True)
            groups = [(*groups[pair // len(labels)], labels[pair % len(labels)]) for pair in pairs.tolist()]
        return combined, groups

    def _labels_of(
        self, name: str, events: PlacedEvents, invokes: Numbers, request: Numbers
    ) -> tuple[Numbers, list[Label]]:
        nothing = Buckets(Counter())
        numbers = {nothing.label(None): 0}
        number = np.zeros(len(request), np.int64)
        for model, rows in _by_model(events, invokes, name, self._models):
            index, values = values_at(events.batch, rows, name)
            labels = map(self._buckets.get((name, model), nothing).label, values)
            number[rows] = np.array([numbers.setdefault(label, len(numbers)) for label in labels])[index]
        # A call with no value of its own, such as a program's outer run, takes the first of its request.
        of_request = np.zeros(request[-1] + 1, np.int64)
        labelled = np.flatnonzero(number)[::-1]
        of_request[request[labelled]] = number[labelled]
        number = number[events.owner]
        named = [(place, f"{name}={text}") for place, text in numbers]
        return np.where(number, number, of_request[request]), named


def _by_model(
    events: PlacedEvents, invokes: Numbers, name: str, models: Models
) -> Iterable[tuple[ModelIdentity | None, Numbers]]:
    """Split the rows by model if `name` is the shape, since each model has shapes of its own."""
    if name != SHAPE or not invokes.size:
        return [(None, invokes)] if invokes.size else []
    number, identities = models_at(events, invokes, models)
    return [(model, invokes[number == at]) for at, model in enumerate(identities)]


def _listed(texts: Sequence[str]) -> str:
    return ", ".join(texts[:_MAX_LISTED]) + " and more" * (len(texts) > _MAX_LISTED)


def _text(value: object) -> str:
    if isinstance(value, Shapes):
        return value.text
    return f"{value:.10g}" if isinstance(value, float) else attribute_text(value)
