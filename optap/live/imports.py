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

from optap.live.faults import leave_out_this_frame

Hook = Callable[[ModuleType], None]


def call_after_import(hooks: Mapping[str, Hook]) -> None:
    """Call each hook with the module of its name: now if that is imported, and after each later import."""
    finder = next((each for each in sys.meta_path if isinstance(each, _Finder)), None)
    if finder is None:
        sys.meta_path.insert(0, finder := _Finder())
    for name, hook in hooks.items():
        finder.hooks.setdefault(name, []).append(hook)
        if module := sys.modules.get(name):
            hook(module)


class _Finder:
    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}
        self.interrupted: dict[str, ModuleType] = {}
        """Whole modules that Python forgot, because a signal's exception came during their hooks."""
        self._seeking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.hooks or name in self._seeking:
            return None
        try:
            self._seeking.add(name)  # another library's finder may ask all the others, as this one does
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._seeking.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands for a module's own loader until the module runs."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name, interrupted = module.__name__, self._finder.interrupted
        module.__loader__ = module.__spec__.loader = self._loader
        try:
            if name in interrupted:  # numpy and PyTorch cannot run twice in a process
                sys.modules[name] = interrupted[name]
            else:
                self._loader.exec_module(module)
                interrupted[name] = sys.modules.get(name, module)
            for hook in self._finder.hooks.get(name, ()):
                hook(interrupted[name])
            del interrupted[name]
        except BaseException as error:
            leave_out_this_frame(error)
            raise
