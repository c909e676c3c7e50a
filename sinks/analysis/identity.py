"""Which models and operators of different sources are the same."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

from sinks.analysis.wording import grouped
from sinks.arrow.catalog import Catalog, Row

OperatorKey = tuple[int | None, int, int, str, str]
OPERATOR_COLUMNS = "model", "subgraph", "index", "phase", "type"
"""The column names that a summary gives to the parts of an `OperatorKey`."""
Origin = tuple[str, int | None]
"""A source and a model's index in it, by which the catalog describes the model."""

_PATH = "path"
_HASH_DIGITS = 8
_NAMED_SETTINGS = 2


@dataclass(frozen=True)
class ModelIdentity:
    number: int | None
    """The model's index on its bus, or the next free number if another model in the logs has that."""
    name: str
    """With its folder, its settings or its hash, if another model in the logs has the same name."""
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
    described = list(map(_settings_alone, all_properties))
    values = {
        name: list(dict.fromkeys(str(settings.get(name, "unset")) for settings in described))
        for name in sorted({name for settings in described for name in settings})
    }
    return {name: found for name, found in values.items() if len(found) > 1}


def _settings_alone(properties: str) -> Row:
    """Where a model's file lies is no setting."""
    return {name: value for name, value in settings_of(properties).items() if name != _PATH}


class Models:
    """Identifies models across sources by their settings and their hash, or else their name and path.

    Two copies on one bus stay distinct.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._known: dict[Origin, ModelIdentity] = {}
        self._by_content: dict[tuple[str, int], ModelIdentity] = {}
        self._numbers: set[int] = set()
        twins: Counter[tuple[str, str]] = Counter()
        for row in sorted(catalog.tables["models"].values(), key=lambda row: (row["model"], row["name"])):
            properties = json.dumps(json.loads(row["properties"]))
            file = row["hash"] or [row["name"], settings_of(properties).get(_PATH)]
            content = json.dumps([file, _settings_alone(properties)], sort_keys=True)
            twins[row["source"], content] += 1
            self._known[row["source"], row["model"]] = self._identity(
                (content, twins[row["source"], content]), row["model"], row["name"], row["hash"], properties
            )
        named = _named_apart(list(self._by_content.values()))
        self._known = {origin: named[model.number] for origin, model in self._known.items()}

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


def _named_apart(models: list[ModelIdentity]) -> dict[int | None, ModelIdentity]:
    """Lengthen the names that several models have, in one way after another, until they all differ."""
    by_number = {model.number: model for model in models}
    for lengthened in (_with_folders, _with_settings, _with_hashes, _with_numbers):
        for alike in grouped(by_number.values(), lambda model: model.name).values():
            if len(alike) > 1 and len(set(names := lengthened(alike))) > 1:
                by_number |= {m.number: replace(m, name=name) for m, name in zip(alike, names, strict=True)}
    return by_number


def _with_folders(models: Sequence[ModelIdentity]) -> list[str]:
    """Put the nearest folders that differ before each name."""
    paths = [PurePath(str(settings_of(model.properties).get(_PATH, ""))) for model in models]
    folders = [
        path.parts[:-1] if model.name in (path.stem, path.name) else path.parts
        for path, model in zip(paths, models, strict=True)
    ]
    depth = next(n for n in itertools.count(1) if len({parts[-n:] for parts in folders}) == len(set(folders)))
    return [
        "/".join([*(part.strip("/") for part in parts[-depth:]), model.name])
        for parts, model in zip(folders, models, strict=True)
    ]


def _with_settings(models: Sequence[ModelIdentity]) -> list[str]:
    names = list(differing_settings(model.properties for model in models))[:_NAMED_SETTINGS]
    settings = (settings_of(model.properties) for model in models)
    texts = (", ".join(f"{name} {own.get(name, 'unset')}" for name in names) for own in settings)
    return [f"{model.name} ({text})" for model, text in zip(models, texts, strict=True)]


def _with_hashes(models: Sequence[ModelIdentity]) -> list[str]:
    return [f"{model.name} {model.hash[:_HASH_DIGITS]}".strip() for model in models]


def _with_numbers(models: Sequence[ModelIdentity]) -> list[str]:
    return [f"{model.name} #{model.number}" for model in models]
