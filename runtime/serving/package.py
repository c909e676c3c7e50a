"""Runs a package's models one after another, each on the plan that suits the run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from instrument.core.events import ModelInfo
from instrument.core.runs import Frame
from instrument.places import resumed_at
from runtime.graph.model import Array
from runtime.graph.package import Package, Port


class Runner(Protocol):
    """A prepared model or package, as a session sees it. Safe for any number of threads."""

    info: ModelInfo

    def run(self, subgraph: int, inputs: Sequence[Array], frame: Frame | None = None) -> list[Array]: ...

    def ready_for(self, mask: int) -> None:
        """Build what an audience with this mask needs, or raise PlanError."""

    def reset_state(self) -> None: ...


class PackageExecutor:
    def __init__(self, package: Package, runners: Sequence[Runner]) -> None:
        self.info = runners[0].info
        self._package = package
        self.runners = runners

    def run(self, subgraph: int, inputs: Sequence[Array], frame: Frame | None = None) -> list[Array]:
        package = self._package
        given = dict(zip(package.inputs, inputs, strict=True))
        results: list[list[Array]] = []
        for number, (model, runner) in enumerate(zip(package.models, self.runners, strict=True)):
            arrays = []
            for position in range(len(model.subgraphs[0].inputs)):
                source = package.sources.get(Port(number, position))
                arrays.append(
                    results[source.model][source.position] if source else given[Port(number, position)]
                )
            if frame is None or not frame.mask:
                results.append(runner.run(0, arrays))
                continue
            with resumed_at(frame) as inner:
                inner.model = runner.info
                try:
                    results.append(runner.run(0, arrays, inner))
                finally:
                    frame.plan, frame.cold = inner.plan, frame.cold or inner.cold
        return [results[port.model][port.position] for port in package.outputs]

    def ready_for(self, mask: int) -> None:
        for runner in self.runners:
            runner.ready_for(mask)

    def reset_state(self) -> None:
        for runner in self.runners:
            runner.reset_state()
