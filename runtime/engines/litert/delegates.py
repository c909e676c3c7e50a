"""Loads the delegates that a Config names."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from runtime.errors import ModelError


def is_loaded(delegate: Any) -> bool:
    """Whether this entry of `Config.delegates` is the user's own object, and not a path with options."""
    return not isinstance(delegate, tuple)


def name_of(delegate: Any) -> str:
    """A delegate goes by its library's name, as `edgetpu` for libedgetpu.so.1."""
    path = getattr(getattr(delegate, "_library", None), "_name", "") if is_loaded(delegate) else delegate[0]
    return Path(path).name.partition(".")[0].removeprefix("lib") or "delegate"


def load(delegate: Any) -> Any:
    """Return a new delegate for a path, and the user's own as it is."""
    if is_loaded(delegate):
        return delegate
    from ai_edge_litert.interpreter import Delegate

    class Quiet(Delegate):  # type: ignore[misc]
        """LiteRT's finaliser raises, or destroys a null pointer, if the delegate failed to load."""

        def __del__(self) -> None:
            if getattr(self, "_delegate_ptr", None):
                super().__del__()

    path, options = delegate
    try:
        return Quiet(str(Path(path).absolute()) if Path(path).exists() else path, options)
    except (OSError, AttributeError, ValueError) as error:
        reason = str(error) or "it refuses to start; check its options and its device"
        raise ModelError(f"cannot load the delegate {path}: {reason}") from error
