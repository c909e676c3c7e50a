"""Which models and operators of different sources are the same."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from sinks.arrow.catalog import Catalog, Row

OperatorKey = tuple[int | None, int, int, str, str]
OPERATOR_COLUMNS = "model", "subgraph", "index", "phase", "type"
"""The column names that a summary gives to the parts of an `OperatorKey`."""
Origin = tuple[str, int | None]
"""A source and a model's index in it, by which the catalog describes the model."""


@dataclass(frozen=True)
class ModelIdentity:
    number: int | None
    """The model's index on its bus, or the next free number if another model in the logs has that."""
    name: str
    hash: str = ""
    properties: str = "{}"

    def __hash__(self) -> int:
        return self.number or 0  # no two models of the logs have the same, and it is hashed very often


def settings_of(properties: str) -> Row:
    """Parse a model's properties. If they were stored as one text, return it under "properties"."""
    settings = json.loads(properties)
    return settings if isinstance(settings, dict) else {"properties": settings}


def differing_settings(all_properties: Iterable[str]) -> dict[str, list[str]]:
    """Map each setting that differs between the models to its values, in order of appearance."""
    described = list(map(settings_of, all_properties))
    values = {
        name: list(dict.fromkeys(str(settings.get(name, "unset")) for settings in described))
        for name in sorted({name for settings in described for name in settings})
    }
    return {name: found for name, found in values.items() if len(found) > 1}


class Models:
    """Identifies models across sources by hash, or else by name. Two copies on one bus stay distinct."""

    def __init__(self, catalog: Catalog) -> None:
        self._known: dict[tuple[str, int | None], ModelIdentity] = {}
        self._by_content: dict[tuple[str, int], ModelIdentity] = {}
        self._numbers: set[int] = set()
        twins: Counter[tuple[str, str]] = Counter()
        for row in sorted(catalog.tables["models"].values(), key=lambda row: (row["model"], row["name"])):
            content = row["hash"] or row["name"]
            twins[row["source"], content] += 1
            properties = json.dumps(json.loads(row["properties"]))
            self._known[row["source"], row["model"]] = self._identity(
                (content, twins[row["source"], content]), row["model"], row["name"], row["hash"], properties
            )

    def of(self, source: str, index: int | None) -> ModelIdentity:
        if index is None:
            return ModelIdentity(None, "program")
        return self._known.get((source, index)) or self._identity(("", -1 - index), index, f"model {index}")

    def operator_of(self, event: Row) -> OperatorKey:
        model = self.of(event["source"], event["model"]).number
        return model, event["metadata2"], event["metadata1"], event["phase"], event["tag"]

    def _identity(self, key: tuple[str, int], index: int, *description: str) -> ModelIdentity:
        if key not in self._by_content:
            number = next(number for number in itertools.count(index) if number not in self._numbers)
            self._numbers.add(number)
            self._by_content[key] = ModelIdentity(number, *description)
        return self._by_content[key]
