"""From opened models and settings to something that runs."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from dataclasses import replace

from instrument import Bus, ModelInfo, UsageError
from runtime.engines.base import Setup
from runtime.engines.description import BackendDescription, ModelDescription
from runtime.serving.dispatcher import Dispatcher, StatefulDispatcher
from runtime.serving.package import Package, PackageRunner, Runner
from sinks.text import printable

_MAX_KNOWN_MODELS = 256


class Prepared:
    """A package whose engines are prepared, and whose serving plans are built."""

    def __init__(self, package: Package, setup: Setup, bus: Bus) -> None:
        config, setup = setup.config, replace(setup, backends={})
        if config.op_backend_map and len(package.engines) > 1:
            raise UsageError("OP_BACKEND_MAP cannot tell a package's models apart; use OP_BACKEND_<type>")
        for engine in package.engines:
            engine.prepare(setup)
        self.package = package
        self.is_stateful = any(engine.state != "none" for engine in package.engines)
        self.descriptions = [engine.describe() for engine in package.engines]
        self.backends = _merged([backend for model in self.descriptions for backend in model.backends])
        self.dispatchers: list[Dispatcher] = []
        for position, (engine, model) in enumerate(zip(package.engines, self.descriptions, strict=True)):
            properties = {
                "threads": str(config.threads),
                "executor": config.executor,
                "position": str(position),
            }
            properties["backends"] = ";".join(backend.name for backend in self.backends)
            for backend in self.backends:
                properties.update(backend.properties)
            info = self._info_of(bus, model, properties)
            self.dispatchers.append(
                (Dispatcher if engine.state == "none" else StatefulDispatcher)(engine, info)
            )
            if config.log:
                _print_placement(model)
        wiring = package.wiring
        self.runner: Runner = PackageRunner(wiring, self.dispatchers) if wiring else self.dispatchers[0]

    def close(self) -> None:
        for engine in self.package.engines:
            engine.close()

    def _info_of(self, bus: Bus, model: ModelDescription, properties: dict[str, str]) -> ModelInfo:
        """A model that is loaded again, once its earlier session has gone, is the same model in a log."""
        known: dict[ModelInfo, weakref.ref[Prepared]] = bus.cache.setdefault(Prepared, {})
        wanted = model.name, model.hash, properties
        for info, user in list(known.items()):
            is_free = (info.name, info.hash, info.properties) == wanted and user() is None
            if is_free and known.pop(info, None) is not None:  # another thread may take it first
                break
        else:
            info = bus.describe_model(*wanted)
        known[info] = weakref.ref(self)
        if len(known) > _MAX_KNOWN_MODELS:
            known.pop(next(iter(known.copy())), None)
        return info


def _merged(backends: Sequence[BackendDescription]) -> list[BackendDescription]:
    """Keep one description for each name, with the weights of all."""
    return [
        backend._replace(weights_bytes=sum(other.weights_bytes for other in backends if other.name == name))
        for name, backend in {backend.name: backend for backend in backends}.items()
    ]


def _print_placement(model: ModelDescription) -> None:
    for operator in model.operators:
        where = "the runtime" if operator.backend == "runtime" else operator.backend
        line = f"{model.name} {operator.subgraph}:{operator.index} {operator.type} runs on {where}"
        print(f"optap: {printable(line)}", file=sys.stderr)
