"""A plan is one way to run a model, built and ready. It serves one run at a time."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from instrument import Bus, EventType, Status
from instrument.events import SUBGRAPH_TAG
from runtime.backends.base import Engine
from runtime.errors import InferenceError, PlanError
from runtime.executors.base import Executor, Publisher
from runtime.executors.host_kernels import HOST, HOST_OPERATORS, HostKernel
from runtime.executors.job import Job, Values
from runtime.executors.linear import LinearExecutor
from runtime.graph.model import Array, Model, Operator, Subgraph
from runtime.graph.region import Region
from runtime.graph.state import ResourceKey, State
from runtime.planning.placement import Placement

FUSED = "fused"
STEPWISE = "stepwise"

_DEFAULT = int(EventType.DEFAULT)


class Plan(ABC):
    is_repeatable: bool = False
    """Running a request twice has no effect but on the plan's state: it calls none of the user's code."""

    last_run_ns: float = -math.inf

    @abstractmethod
    def run(self, subgraph: int, inputs: Sequence[Array], mask: int) -> list[Array]:
        """The outputs, which the caller owns. `mask` holds the event types to publish."""

    @abstractmethod
    def read_state(self) -> State: ...

    @abstractmethod
    def write_state(self, state: State) -> None: ...


class EnginePlan(Plan):
    """The fused plan of a model that lies on one backend: one call into its engine."""

    is_repeatable = True

    def __init__(self, engine: Engine, bus: Bus) -> None:
        self._engine = engine
        self._bus = bus

    def run(self, subgraph: int, inputs: Sequence[Array], mask: int) -> list[Array]:
        handle = (
            self._bus.begin_event(SUBGRAPH_TAG, EventType.DEFAULT, 0, subgraph) if mask & _DEFAULT else None
        )
        try:
            outputs = self._engine.run(subgraph, inputs)
        except BaseException as error:
            self._bus.end_event(handle, status=Status.ERROR)
            if isinstance(error, Exception):
                raise InferenceError(f"the run failed: {error}") from error
            raise
        if handle:
            self._bus.end_event(handle)
        return outputs

    def read_state(self) -> State:
        return self._engine.read_state()

    def write_state(self, state: State) -> None:
        self._engine.write_state(state)


class ExecutorPlan(Plan):
    """An executor for each subgraph, over single operators or partitions of neighbours on one backend."""

    def __init__(self, model: Model, placement: Placement, bus: Bus, *, stepwise: bool) -> None:
        """`model` has its constants folded."""
        self._model = model
        self._placement = placement
        self._publisher = Publisher(bus)
        self._stepwise = stepwise
        self._resources: State = {}
        self._executors: dict[int, Executor] = {}
        for index in model.entry_subgraphs:
            self._executor(index)
        for index in {op.called_subgraphs[0]: None for _, op in model.operators() if op.type == "CALL_ONCE"}:
            self._executor(index).run(())

    def run(self, subgraph: int, inputs: Sequence[Array], mask: int) -> list[Array]:
        self._publisher.mask = mask
        return [output.copy() for output in self._executors[subgraph].run(inputs)]

    def read_state(self) -> State:
        state = dict(self._resources)
        for job in self._jobs():
            state.update(job.kernel.read_state())
        return state

    def write_state(self, state: State) -> None:
        self._resources.update({key: value for key, value in state.items() if isinstance(key, ResourceKey)})
        for job in self._jobs():
            job.kernel.write_state(state)

    def _jobs(self) -> list[Job]:
        return [job for executor in self._executors.values() for job in executor.jobs]

    def _executor(self, index: int) -> Executor:
        if index not in self._executors:
            subgraph = self._model.subgraphs[index]
            values = {
                i: data for i, tensor in enumerate(subgraph.tensors) if (data := tensor.data) is not None
            }
            jobs = [
                self._job(Region.around(self._model, subgraph, group), values)
                for group in self._groups(subgraph)
            ]
            self._executors[index] = LinearExecutor(subgraph, jobs, values, self._publisher)
        return self._executors[index]

    def _groups(self, subgraph: Subgraph) -> list[list[Operator]]:
        def partition(operator: Operator) -> object:
            is_alone = self._stepwise or operator.type in HOST_OPERATORS
            return operator if is_alone else self._placement[subgraph.index, operator.index]

        return [list(group) for _, group in itertools.groupby(subgraph.operators, partition)]

    def _job(self, region: Region, values: Values) -> Job:
        operator = region.operators[0]
        if operator.type in HOST_OPERATORS:
            return Job(region, HostKernel(region, values, self._executor, self._resources), HOST, values)
        for tensor in (region.subgraph.tensors[i] for i in (*region.inputs, *region.outputs)):
            if tensor.dtype is None and tensor.element_type != "string":
                raise PlanError(
                    f"the engine does not hand over {tensor.name!r}, a {tensor.element_type} tensor"
                )
        backend = self._placement[region.subgraph.index, operator.index]
        return Job(region, backend.compile(region), backend.name, values)
