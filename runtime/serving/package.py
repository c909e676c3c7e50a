"""A session's models, from opened files to something that runs: one model, or those of a package."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from instrument import ModelInfo, Probe, Publisher, UsageError
from runtime.engines.base import BackendDescription, Engine, ModelDescription, Setup
from runtime.engines.registry import EngineRegistry
from runtime.inputs.signature import Signature
from runtime.model.graph import Array
from runtime.model.loading import ModelFiles
from runtime.model.nnpackage import Port, Wiring
from runtime.plans import Inputs
from runtime.serving.dispatcher import Dispatcher, Runner, StatefulDispatcher
from sinks.text import printable

_MAX_KNOWN_MODELS = 256


@dataclass(frozen=True)
class Package:
    """A plain model file is a package of one engine, with no wiring."""

    engines: Sequence[Engine]
    wiring: Wiring | None = None
    paths: Sequence[Path | None] = ()
    """The file of each engine, if the models came from files."""

    @classmethod
    def open(cls, files: ModelFiles, registry: EngineRegistry, *, use_mmap: bool = False) -> Package:
        with files.naming_the_origin():
            members = files.read(use_mmap=use_mmap)
            engines = [registry.open(file) for file in members]
            wiring = files.wiring([engine.signatures[None] for engine in engines])
            return cls(engines, wiring, [file.path for file in members])

    @property
    def foreign_settings(self) -> frozenset[str]:
        """The fields of Config that none of its engines takes."""
        return frozenset.intersection(*(engine.foreign_settings for engine in self.engines))

    @cached_property
    def signatures(self) -> dict[str | None, Signature]:
        """Each named signature and, under None, the one that runs by default."""
        if self.wiring is None:
            return dict(self.engines[0].signatures)
        members, ports = [engine.signatures[None] for engine in self.engines], self.wiring.inputs
        inputs = [members[port.model].inputs[port.position] for port in ports]
        if len({spec.name for spec in inputs}) < len(inputs):
            inputs = [
                replace(s, name=f"{port.model}:{s.name}") for port, s in zip(ports, inputs, strict=True)
            ]
        outputs = (members[port.model].outputs[port.position] for port in self.wiring.outputs)
        return {None: Signature(tuple(inputs), tuple(outputs))}


class PackageRunner(Runner):
    """Runs a package's models one after another."""

    is_sealed = False

    def __init__(self, wiring: Wiring, dispatchers: Sequence[Dispatcher]) -> None:
        self.info, self._wiring, self._dispatchers = dispatchers[0].info, wiring, dispatchers

    def run(self, request: Inputs, probe: Probe | None = None) -> list[Array]:
        self.is_cold = False
        given = dict(zip(self._wiring.inputs, request[1], strict=True))
        results: list[list[Array]] = []
        for number, dispatcher in enumerate(self._dispatchers):
            arrays = []
            for position in range(len(dispatcher.engine.signatures[None].inputs)):
                source = self._wiring.sources.get(port := Port(number, position))
                arrays.append(results[source.model][source.position] if source else given[port])
            if probe is None or dispatcher.is_off:
                results.append(dispatcher.run((0, arrays)))
                continue
            wants = probe.wants
            results.append(probe.record(dispatcher, (), dispatcher.run_in_own_name, (0, arrays), probe))
            probe.wants = wants
        return [results[port.model][port.position] for port in self._wiring.outputs]

    def ready_for(self, wants: int, wants_live: int) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.ready_for(wants, wants_live)

    def reset_state(self) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.reset_state()


class Prepared:
    """A package whose engines are prepared, and whose serving plans are built."""

    def __init__(self, package: Package, setup: Setup, publisher: Publisher) -> None:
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
            if package.paths and package.paths[position]:
                properties["path"] = str(package.paths[position])
            info = self._info_of(publisher.bus, model, properties)
            kind = Dispatcher if engine.state == "none" else StatefulDispatcher
            self.dispatchers.append(kind(engine, info, publisher))
            if config.log:
                _print_placement(model)
        wiring = package.wiring
        self.runner: Runner = PackageRunner(wiring, self.dispatchers) if wiring else self.dispatchers[0]

    def close(self) -> None:
        for dispatcher in self.dispatchers:
            dispatcher.close()

    def _info_of(self, bus: Any, model: ModelDescription, properties: dict[str, str]) -> ModelInfo:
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
