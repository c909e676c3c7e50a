"""Finds the models that a program made before the agent started."""

from __future__ import annotations

import gc
import sys
from types import MethodType
from typing import Any

from optap.live.hooks import ENGINE_CLASSES, TORCH_MODULES, is_torch_model
from optap.live.isolation import is_ours

_CONTAINERS = dict, list, tuple, MethodType
_CONTAINER_DEPTH = 3


def existing_models() -> list[object]:
    """Return the engines' objects that optap's sessions do not own, and the torch modules with no parent."""
    engines, modules = _loaded(ENGINE_CLASSES), _loaded({TORCH_MODULES: "Module"})
    everything = gc.get_objects() if engines or modules else []
    models = [each for each in everything if issubclass(type(each), engines)]
    owned = _held_by_optap(everything) if models else set()
    # One that is still being constructed has no children yet, and is noticed at its first call.
    layers = [each for each in everything if issubclass(type(each), modules) and "_modules" in vars(each)]
    owned.update(id(child) for layer in layers for child in list(layer._modules.values()))
    return [each for each in (*models, *filter(is_torch_model, layers)) if id(each) not in owned]


def _loaded(classes: dict[str, str]) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for module, name in classes.items())
    return tuple(each for each in found if isinstance(each, type))


def _held_by_optap(everything: list[Any]) -> set[int]:
    ours = {
        name
        for name, module in list(sys.modules.items())
        if "runtime" in name and is_ours(getattr(module, "__dict__", {}).get("__file__"))
    }
    kinds = {kind for kind in set(map(type, everything)) if str(kind.__module__) in ours}
    holders = [each for each in everything if type(each) in kinds]
    held: set[int] = set()
    for _ in range(_CONTAINER_DEPTH):
        reached = gc.get_referents(*holders)
        held.update(map(id, reached))
        holders = [each for each in reached if type(each) in _CONTAINERS]
    return held
