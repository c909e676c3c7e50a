"""Calls a function when the program has imported a module.

wrapt can do this, but importing it loads asyncio and ssl. That would delay every process, and come before
gevent has patched them.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], None]


def call_after_import(hooks: Mapping[str, Hook]) -> None:
    """Call each hook with the module of its name: now if that is imported, and after each later import."""
    sys.meta_path.insert(0, _Finder(hooks))
    for name, hook in hooks.items():
        if module := sys.modules.get(name):
            hook(module)


class _Finder:
    def __init__(self, hooks: Mapping[str, Hook]) -> None:
        self._hooks = hooks
        self._seeking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._hooks or name in self._seeking:
            return None
        self._seeking.add(name)  # another library's finder may ask all the others, as this one does
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._seeking.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._hooks[name])  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands for a module's own loader until the module runs."""

    def __init__(self, loader: Any, hook: Hook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._hook(sys.modules.get(module.__name__, module))
