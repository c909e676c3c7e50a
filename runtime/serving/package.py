"""A session's models: one, or the connected models of a package."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from instrument import Probe
from runtime.engines.base import Engine
from runtime.engines.registry import EngineRegistry
from runtime.inputs.signature import Signature
from runtime.model.graph import Array
from runtime.model.loading import ModelFiles
from runtime.model.nnpackage import Port, Wiring
from runtime.plans import Inputs
from runtime.serving.dispatcher import Dispatcher


@dataclass(frozen=True)
class Package:
    """A plain model file is a package of one engine, with no wiring."""

    engines: Sequence[Engine]
    wiring: Wiring | None = None

    @classmethod
    def open(cls, files: ModelFiles, registry: EngineRegistry, *, use_mmap: bool = False) -> Package:
        with files.naming_the_origin():
            engines = [registry.open(file) for file in files.read(use_mmap=use_mmap)]
            return cls(engines, files.wiring([engine.signatures[None] for engine in engines]))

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


class PackageRunner:
    """Runs a package's models one after another. It has the methods of a `Dispatcher`."""

    def __init__(self, wiring: Wiring, dispatchers: Sequence[Dispatcher]) -> None:
        self.info, self.is_sealed = dispatchers[0].info, False
        self._wiring, self._dispatchers = wiring, dispatchers

    def run(self, request: Inputs, probe: Probe | None = None) -> list[Array]:
        given = dict(zip(self._wiring.inputs, request[1], strict=True))
        results: list[list[Array]] = []
        for number, dispatcher in enumerate(self._dispatchers):
            arrays = []
            for position in range(len(dispatcher.engine.signatures[None].inputs)):
                source = self._wiring.sources.get(port := Port(number, position))
                arrays.append(results[source.model][source.position] if source else given[port])
            if probe is None:
                results.append(dispatcher.run((0, arrays)))
                continue
            wants = probe.wants
            with probe.resumer()() as place:
                place.model = dispatcher.info
                results.append(dispatcher.run((0, arrays), probe))
            probe.wants = wants
        return [results[port.model][port.position] for port in self._wiring.outputs]

    def ready_for(self, wants: int, wants_live: int) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.ready_for(wants, wants_live)

    def free_twins(self, unused_since_ns: int) -> bool:
        return any([dispatcher.free_twins(unused_since_ns) for dispatcher in self._dispatchers])  # noqa: C419

    def reset_state(self) -> None:
        for dispatcher in self._dispatchers:
            dispatcher.reset_state()


Runner = Dispatcher | PackageRunner
