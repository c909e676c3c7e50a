"""Control flow and variables, which the runtime runs itself because they reach across kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from runtime.model.graph import Array
from runtime.model.region import Region
from runtime.model.state import RESOURCE_OPERATORS, ResourceKey, State
from runtime.stepwise.backend import Kernel
from runtime.stepwise.executor import Executor
from runtime.stepwise.job import Values

HOST = "runtime"
HOST_OPERATORS = RESOURCE_OPERATORS | {"IF", "WHILE"}
COMPOSITE = "STABLEHLO_COMPOSITE"
"""A backend runs it among its neighbours. Alone it is run from here, which shows the operators inside it."""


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
