"""The plans that executors run, and the kernels for control flow and variables.

The runtime runs those operators itself, because they reach across kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from instrument import Probe
from runtime.errors import PlanError
from runtime.model.graph import Array, Model, Subgraph
from runtime.model.region import Region
from runtime.model.state import ResourceKey, State
from runtime.plans import Inputs, Plan
from runtime.stepwise.backend import Kernel
from runtime.stepwise.executors import Channel, Executor
from runtime.stepwise.job import Job, Values
from runtime.stepwise.planning import HOST_OPERATORS, Partitioner, Placement, initializer_subgraphs

HOST = "runtime"
COMPOSITE = "STABLEHLO_COMPOSITE"
"""A backend runs it among its neighbours. Alone it is run from here, which shows the operators inside it."""
NewExecutor = Callable[[Subgraph, Sequence[Job], Values, Channel], Executor]


class HostKernel(Kernel):
    def __init__(
        self, region: Region, values: Values, executor: Callable[[int], Executor], resources: State
    ) -> None:
        """`executor` gives the one for a subgraph; `resources` holds the plan's resource variables."""
        (self._operator,) = region.operators
        self._values = values
        self._resources = resources
        self._executors = {index: executor(index) for index in self._operator.called_subgraphs}
        self._run: Callable[..., Sequence[Array]] = getattr(self, f"_{self._operator.type.lower()}")
        self.output_shapes_vary = self._operator.type in ("IF", "WHILE", "READ_VARIABLE", COMPOSITE)

    def run(self) -> Sequence[Array]:
        return self._run(*[self._values[tensor] for tensor in self._operator.inputs])

    def _call(self, role: str, inputs: Sequence[Array]) -> list[Array]:
        """Copies, since the subgraph may run again while these are still read."""
        index = self._operator.calls[f"{role}_subgraph_index"]
        assert isinstance(index, int)
        return [output.copy() for output in self._executors[index].run(inputs)]

    def _if(self, condition: Array, *inputs: Array) -> Sequence[Array]:
        return self._call("then" if condition.item() else "else", inputs)

    def _while(self, *inputs: Array) -> Sequence[Array]:
        carried: Sequence[Array] = inputs
        while self._call("cond", carried)[0].item():
            carried = self._call("body", carried)
        return carried

    def _stablehlo_composite(self, *inputs: Array) -> Sequence[Array]:
        return self._call("decomposition", inputs)

    def _call_once(self) -> Sequence[Array]:
        return ()  # the plan ran the initializer when it was built

    def _var_handle(self) -> Sequence[Array]:
        handle = np.empty((), object)
        handle[()] = ResourceKey.of(self._operator)
        return [handle]

    def _read_variable(self, handle: Array) -> Sequence[Array]:
        if handle.item() not in self._resources:
            raise ValueError("the variable has not been assigned yet")
        return [self._resources[handle.item()]]

    def _assign_variable(self, handle: Array, value: Array) -> Sequence[Array]:
        self._resources[handle.item()] = value.copy()
        return ()


class ExecutorPlan(Plan):
    """An executor for each subgraph, over single operators or partitions."""

    def __init__(
        self, model: Model, placement: Placement, partition: Partitioner, new_executor: NewExecutor
    ) -> None:
        """`model` has its constants folded."""
        self.executors: dict[int, Executor] = {}
        self._model = model
        self._is_mixed = len(set(placement.values())) > 1
        self._placement = placement
        self._channel = Channel()
        self._partition = partition
        self._new_executor = new_executor
        self._resources: State = {}
        for index in model.entry_subgraphs:
            self._executor(index)
        for index in initializer_subgraphs(model):
            self._executor(index).run(())

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
        subgraph, inputs = request
        self._channel.probe, self._channel.wants = probe, probe.wants & self.publishes if probe else 0
        try:
            return [output.copy() for output in self.executors[subgraph].run(inputs)]
        finally:
            self._channel.probe = None

    def read_state(self) -> State:
        state = dict(self._resources)
        for job in self.jobs():
            state.update(job.kernel.read_state())
        return state

    def write_state(self, state: State) -> None:
        self._resources.update({key: value for key, value in state.items() if isinstance(key, ResourceKey)})
        for job in self.jobs():
            job.kernel.write_state(state)

    def jobs(self) -> list[Job]:
        return [job for executor in self.executors.values() for job in executor.jobs]

    def _executor(self, index: int) -> Executor:
        if index not in self.executors:
            subgraph = self._model.subgraphs[index]
            values = {
                i: data for i, tensor in enumerate(subgraph.tensors) if (data := tensor.data) is not None
            }
            groups = self._partition(subgraph, self._placement)
            jobs = [self._job(Region.around(self._model, subgraph, group), values) for group in groups]
            self.executors[index] = self._new_executor(subgraph, jobs, values, self._channel)
        return self.executors[index]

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
        if operator.type == COMPOSITE and len(region.operators) == 1:
            kernel = HostKernel(region, values, self._executor, self._resources)
            whole = self._compile(region)
            whole.prepare()
            kernel.backend = whole.backend  # its events name what runs it when nobody looks inside
            return Job(region, kernel, backend.name, values)
        job = Job(region, self._compile(region), backend.name, values)
        job.metered = backend if self._is_mixed else None
        return job

    def _compile(self, region: Region) -> Kernel:
        return self._placement[region.subgraph.index, region.operators[0].index].compile(region)
