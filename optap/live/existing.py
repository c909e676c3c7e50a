"""Finds the models that a program made before the agent started.

LiteRT refuses to run while anything else refers to its native interpreter. So `gc.get_objects` is not used:
a request on another thread would fail while that list lived.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any

from optap.live.hooks import ENGINE_CLASSES
from optap.live.isolation import is_ours

_CONTAINERS = dict, list, tuple, MethodType
_CONTAINER_DEPTH = 3


def existing_models() -> list[object]:
    """Return the engines' objects that optap's sessions do not own, and the torch modules with no parent."""
    models = instances(_with_subclasses(_loaded(ENGINE_CLASSES)))
    owned = _held_by_optap() if models else set()
    if modules := instances(_with_subclasses(_loaded({"torch.nn": "Module"}))):
        from runtime.engines.torch.interception import models_among

        models += models_among(modules)
    return [each for each in models if id(each) not in owned]


def instances(classes: Iterable[type]) -> list[Any]:
    """Return the objects of exactly these classes. Each refers to its class, which is how it is found."""
    kinds = set(classes)
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds] if kinds else []


def _loaded(classes: dict[str, str]) -> list[type]:
    found = (getattr(sys.modules.get(module), name, None) for module, name in classes.items())
    return [each for each in found if isinstance(each, type)]


def _with_subclasses(classes: Iterable[type]) -> Iterator[type]:
    for each in classes:
        yield each
        yield from _with_subclasses(type.__subclasses__(each))


def _held_by_optap() -> set[int]:
    """Return the ids of what the runtime's objects hold, directly or in containers."""
    holders = instances(
        value
        for name, module in list(sys.modules.items())
        if "runtime" in name and is_ours(getattr(module, "__dict__", {}).get("__file__"))
        for value in list(vars(module).values())
        # A stand-in for a native interpreter is such a class too, and it is not to be held.
        if isinstance(value, type) and value.__module__ == name and not name.endswith(".litert.interception")
    )
    held: set[int] = set()
    for _ in range(_CONTAINER_DEPTH):
        # Each of these loops runs in C, so no other thread gets a turn while it holds a native interpreter.
        held.update(map(id, _referents(holders)))
        holders = [
            each
            for kind in _CONTAINERS
            for each in list(filter(partial(type.__instancecheck__, kind), _referents(holders)))
        ]
    return held


def _referents(holders: list[object]) -> Iterator[object]:
    return chain.from_iterable(map(gc.get_referents, holders))
