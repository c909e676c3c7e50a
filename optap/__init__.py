"""Tap a neural network while it serves.

This package has every name that `instrument`, `sinks` and `runtime` export. Each is loaded on first use, so
`import optap` itself loads no engine, no pyarrow and no numpy.
"""

import importlib
from typing import TYPE_CHECKING

_PACKAGES = "instrument", "sinks", "runtime"  # the lightest first, so that a name loads only what it needs

if TYPE_CHECKING:
    from instrument import *  # noqa: F403
    from runtime import *  # noqa: F403
    from sinks import *  # noqa: F403

    __version__: str
else:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> object:
        packages = map(importlib.import_module, _PACKAGES)
        if name == "__version__":
            return _installed_version()
        if name == "__all__":
            return sorted({export for package in packages for export in package.__all__} | {"listen"})
        for package in () if name.startswith("_") else packages:
            if name in package.__all__:
                return globals().setdefault(name, getattr(package, name))
        raise AttributeError(f"module 'optap' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]


def listen() -> None:
    """Let `optap ps`, `optap record` and `optap top` reach this process, and the children that it forks.

    Every model that exists or is made later is tapped, and idles until it is asked. Only the same user can
    connect. It is safe to repeat, and a socket that cannot be made is a warning on the "optap" logger.
    """
    importlib.import_module("optap.live.control").listen()
    with importlib.import_module("optap.live.safeguards").forks_held_back():
        importlib.import_module("optap.live.agent").agent()
        importlib.import_module("optap.live.boot").load_with_the_program()


def _installed_version() -> str:
    from importlib import metadata

    try:
        return metadata.version("optap")
    except metadata.PackageNotFoundError:
        return "(not installed, so its version is unknown)"
