"""Finds the engine for a model."""

from __future__ import annotations

from collections.abc import Iterator

from instrument import UsageError
from runtime.engines import BUILT_IN, EngineEntry, installed_engines
from runtime.engines.base import Adoption, Engine
from runtime.model.loading import ModelFile, unknown_format


class EngineRegistry:
    """Tries the given engines, then the built-in ones, then the entry points in the group `optap.engines`."""

    def __init__(self, *engines: type[Engine]) -> None:
        for engine in engines:
            if not (isinstance(engine, type) and issubclass(engine, Engine)):
                raise UsageError(f"an EngineRegistry takes subclasses of Engine, not {engine!r}")
        self._engines = engines

    def __iter__(self) -> Iterator[type[Engine]]:
        # Each is imported only if it is reached, which spares a tapped program's start-up.
        yield from self._engines
        yield from map(EngineEntry.load, BUILT_IN)
        yield from dict.fromkeys(map(EngineEntry.load, installed_engines()))

    def open(self, file: ModelFile) -> Engine:
        """Return the first engine that takes this file, or raise ModelError."""
        for engine_type in self:
            if engine := engine_type.open(file):
                return engine
        raise unknown_format(file)

    def adopt(self, target: object) -> Adoption:
        """Return the first engine's adoption of this object, or raise UsageError with what is accepted."""
        for engine_type in self:
            if adoption := engine_type.adopt(target):
                return adoption
        raise UsageError(
            f"cannot tap a {type(target).__name__}; tap takes {self.adoptable()}. "
            "For a model's path or bytes, use Session"
        )

    def adoptable(self) -> str:
        """List what `adopt` accepts."""
        return "; ".join(engine_type.adopts for engine_type in self if engine_type.adopts)
