"""What a backend offers: kernels for regions of a model and, optionally, a way to run all of it.

The simplest backend is here too: that of users' Python functions for custom operators.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from instrument.counters import BackendProfilingContext
from runtime.config.settings import Config
from runtime.model.graph import ABSENT, Array, Model
from runtime.model.region import Region
from runtime.model.state import State
from runtime.plans import WholeModel

CustomKernel = Callable[[list[Array], bytes], Array | Sequence[Array]]


class FixedCall(NamedTuple):
    """Once the inputs are copied into `inputs`, `call` refills the arrays that `run` last returned."""

    inputs: Sequence[Array]
    call: Callable[[], object]


class Kernel(ABC):
    """A compiled region. One thread uses it at a time: `resize` if shapes may be new, `load`, then `run`."""

    backend: str = ""
    """Which kernels really do the work, if not those of the backend that compiled it."""

    output_shapes_vary: bool = False
    """The outputs' shapes may depend on the inputs' values, and not only on their shapes."""

    fixed: FixedCall | None = None
    """A shortcut for `load` and `run`, if it has one. It is void after the next `resize`."""

    _inputs: Sequence[Array] = ()

    def prepare(self) -> None:  # noqa: B027
        """Once, before the first run: pack weights and allocate for the declared shapes."""

    def resize(self, inputs: Sequence[Array]) -> None:  # noqa: B027
        """Get ready for inputs of these shapes. It must be quick if they are those of the last run."""

    def load(self, inputs: Sequence[Array]) -> None:
        """Take the region's inputs, and never write to them. Not counted in an operator's time."""
        self._inputs = inputs

    @abstractmethod
    def run(self) -> Sequence[Array]:
        """The region's outputs. The kernel may reuse their memory in its next run."""

    def __call__(self, inputs: Sequence[Array]) -> Sequence[Array]:
        self.resize(inputs)
        self.load(inputs)
        return self.run()

    def read_state(self) -> State:
        """A copy of the variable tensors that it holds."""
        return {}

    def write_state(self, state: State) -> None:  # noqa: B027
        """Take over those entries of `state` that it holds."""


class Meter(Protocol):
    is_on: bool

    def count(self, duration_ns: int) -> None:
        """One call into the backend."""


class Backend(ABC):
    """Each session makes its own instance, with that session's settings."""

    name: str

    fuses: bool = False
    """`compile` takes several operators at once, so neighbours that are placed here become one partition."""
    is_repeatable: bool = False
    """Running a kernel twice on one request has no effect that anyone could see."""
    has_fp16: bool = False
    """It computes in float16 when `config.fp16` is set."""

    meter: Meter | None = None
    """Set by the session."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def supports(self, region: Region) -> bool:
        """Whether it can run the region's one operator."""

    @abstractmethod
    def compile(self, region: Region) -> Kernel:
        """A new kernel for an operator that it supports or, if it `fuses`, for several."""

    def load(self, model: Model) -> WholeModel | None:
        """Load a model that is placed here whole, or return None to have it compiled region by region."""
        return None

    def profiling_context(self) -> BackendProfilingContext | None:
        """Counters of its own, which the session adds to its bus's service at prepare."""
        return None

    def sync(self) -> None:  # noqa: B027
        """Wait until the work that its kernels have started is done."""

    def properties(self) -> Mapping[str, str]:
        """What a log should record about it, such as its library's version."""
        return {}


class CustomBackend(Backend):
    name = "custom"

    def __init__(self, config: Config, kernels: Mapping[str, CustomKernel]) -> None:
        super().__init__(config)
        self._kernels = kernels

    def supports(self, region: Region) -> bool:
        return region.operators[0].is_custom and region.operators[0].type in self._kernels

    def compile(self, region: Region) -> Kernel:
        return _PythonKernel(region, self._kernels[region.operators[0].type])


class _PythonKernel(Kernel):
    output_shapes_vary = True

    def __init__(self, region: Region, function: CustomKernel) -> None:
        self._region = region
        self._function = function

    def run(self) -> Sequence[Array]:
        (operator,), tensors = self._region.operators, self._region.subgraph.tensors
        given = dict(zip(self._region.inputs, self._inputs, strict=True))
        # Copies, because the function may keep them and the kernel before may free its memory.
        given = {index: np.array(array) for index, array in given.items()}
        inputs = [np.asarray(given.get(i, tensors[i].data)).view() for i in operator.inputs if i != ABSENT]
        for array in inputs:
            array.flags.writeable = False
        result = self._function(inputs, operator.custom_options)
        outputs = [np.array(array) for array in (result if isinstance(result, list | tuple) else [result])]
        for array, tensor in zip(outputs, (tensors[i] for i in operator.outputs), strict=False):
            if array.dtype != tensor.dtype:
                raise ValueError(
                    f"its kernel gave {array.dtype} for {tensor.name!r}, a {tensor.element_type}"
                )
        return outputs
