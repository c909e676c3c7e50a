"""Leaves the import names `instrument`, `sinks` and `runtime` to the program that `optap run` observes.

The agent loads those packages as `_optap.runtime` and so on, and their import statements are redirected. So
the program may import a `runtime` of its own at any time. If it asks for optap's, it gets the agent's copy,
and if it asked first, the agent uses the program's: a process never has two.
"""

from __future__ import annotations

import builtins
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

PRIVATE = "_optap"
PACKAGES = "instrument", "sinks", "runtime"
_EARLY_PACKAGE = "sinks.delivery"
ROOT = __file__.rsplit(os.sep, 3)[0] + os.sep
"""The folder that holds optap's four packages. It is a string because pathlib is slow to import."""


def install() -> None:
    """Redirect the imports of every module of optap's that is loaded from now on. Safe to repeat."""
    if PRIVATE not in sys.modules:
        parent = sys.modules[PRIVATE] = ModuleType(PRIVATE)
        parent.__path__ = [ROOT]
        sys.meta_path.insert(0, _Finder())
        # Importing this as usual would load `sinks` and numpy first, in every process.
        early = sys.modules[f"{PRIVATE}.{_EARLY_PACKAGE}"] = ModuleType(f"{PRIVATE}.{_EARLY_PACKAGE}")
        early.__path__ = [ROOT + _EARLY_PACKAGE.replace(".", os.sep)]


def is_ours(file: str | None, packages: Sequence[str] = PACKAGES) -> bool:
    """Say whether a source file is in one of these packages of optap's."""
    return str(file).startswith(tuple(ROOT + package + os.sep for package in packages))


def _import(
    name: str,
    globals: dict[str, object] | None = None,
    locals: dict[str, object] | None = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> ModuleType:
    top = name.partition(".")[0]
    if level or top not in PACKAGES or _is_programs_copy(top):
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(f"{PRIVATE}.{name}", globals, locals, fromlist)
    return module if fromlist else sys.modules[f"{PRIVATE}.{top}"]


def _is_programs_copy(package: str) -> bool:
    return f"{PRIVATE}.{package}" not in sys.modules and is_ours(
        getattr(sys.modules.get(package), "__file__", None)
    )


class _RedirectingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import}
        super().exec_module(module)


class _SharingLoader(SourceFileLoader):
    """Gives the program the agent's copy of a module, with the submodules that it has loaded."""

    def exec_module(self, module: ModuleType) -> None:
        private = f"{PRIVATE}.{self.name}"
        sys.modules[self.name] = importlib.import_module(private)
        for name, loaded in list(sys.modules.items()):
            if name.startswith(private + "."):
                sys.modules[name.removeprefix(PRIVATE + ".")] = loaded


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        loader: type[SourceFileLoader]
        if top == PRIVATE or name.startswith("optap."):
            loader = _RedirectingLoader
        elif (top in PACKAGES and f"{PRIVATE}.{top}" in sys.modules) or name.startswith(_EARLY_PACKAGE):
            loader = _SharingLoader
        else:
            return None
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.origin and is_ours(spec.origin, (*PACKAGES, "optap"))):
            return None
        spec.loader = loader(name, spec.origin)
        return spec
