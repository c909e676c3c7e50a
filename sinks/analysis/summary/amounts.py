"""Adds up the multiply-adds and bytes of operators whose shapes change from call to call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sinks.analysis.identity import Models
from sinks.analysis.runs import NOBODY, Numbers, PlacedEvents
from sinks.analysis.summary.distinct import groups_of
from sinks.analysis.summary.series import Series
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.schema import AMOUNTS, OPERATOR_KEY


def amounts_vary(catalog: Catalog, models: Models) -> bool:
    """Whether some operator's amounts differ between calls or processes. If not, the catalog has them all."""
    first: dict[object, list[int]] = {}
    for (source, model, *place), row in catalog.tables["operator_facts"].items():
        amounts = [row[name] for name in AMOUNTS]
        if row["varying"] or first.setdefault((models.of(source, model).number, *place), amounts) != amounts:
            return True
    return False


class AmountTotals:
    """For each series, the sum of each of the `AMOUNTS`. It is NaN if the log lacks that of some call."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._totals: dict[Series, NDArray[np.float64]] = {}

    def add(self, events: PlacedEvents, number: Numbers, series: Sequence[Series]) -> None:
        """`number` has each event's position in `series`."""
        rows = np.flatnonzero(events.is_operator & (number != NOBODY))
        if not len(rows):
            return
        # An event has its own amounts only where they differ from the first ones of its process.
        group, examples = groups_of([number[rows], events.source[rows]])
        keys = events.batch.select(OPERATOR_KEY).take(rows[examples]).to_pylist()
        firsts = [self._catalog.row("operator_facts", *key.values()) for key in keys]
        details = events.batch["detail"].take(rows).fill_null("").dictionary_encode()
        sums = []
        for name in AMOUNTS:
            own = _amount_in(details.dictionary, name)[details.indices.to_numpy()]
            first = np.array([row.get(name) or np.nan for row in firsts])[group]
            sums.append(np.bincount(group, np.where(np.isnan(own), first, own)))
        for at, totals in zip(number[rows[examples]].tolist(), np.transpose(sums), strict=True):
            self._add(series[at], totals)

    def merge(self, other: AmountTotals) -> None:
        for series, totals in other._totals.items():
            self._add(series, totals)

    def means(self, group: Iterable[Series], calls: int) -> Row:
        """Return the mean of each amount over the calls of these series, or None where it is not known."""
        unknown = np.full(len(AMOUNTS), np.nan)
        totals = np.sum([self._totals.get(series, unknown) for series in group], axis=0)
        return {name: round(n / calls) if n >= 0 else None for name, n in zip(AMOUNTS, totals, strict=True)}

    def _add(self, series: Series, totals: NDArray[np.float64]) -> None:
        self._totals[series] = self._totals.get(series, 0) + totals


def _amount_in(details: pa.Array, name: str) -> NDArray[np.float64]:
    found = pc.struct_field(pc.extract_regex(details, rf'"{name}":(?P<amount>\d+)'), "amount")
    amounts: NDArray[np.float64] = found.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return amounts
