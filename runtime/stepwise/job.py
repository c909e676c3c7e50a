"""A job: one kernel, wired to the tensors of its subgraph."""

from __future__ import annotations

from functools import cached_property

from instrument import OperatorInfo
from runtime.engine_messages import engine_message
from runtime.errors import InferenceError
from runtime.model.graph import ABSENT, Array, Operator, Subgraph
from runtime.model.region import Region
from runtime.model.taps import Taps, taps_of
from runtime.model.work import computing_type, litert_multiply_adds
from runtime.stepwise.backend import Backend, Kernel
from runtime.stepwise.function_sequence import DynamicTensorContext, Function, FunctionSequence

Values = dict[int, Array]
"""A subgraph's tensors in the current run, by index."""


def describe_operator(subgraph: Subgraph, operator: Operator, backend: str, values: Values) -> OperatorInfo:
    """With the shapes in `values`, or else the declared ones."""
    tensors = subgraph.tensors
    inputs, outputs = ([i for i in side if i != ABSENT] for side in (operator.inputs, operator.outputs))
    shapes = {i: (values[i] if i in values else tensors[i]).shape for i in (*inputs, *outputs)}
    output_shapes = tuple(shapes[i] for i in outputs)
    operands = [shapes[i] for i in inputs[:1] + [i for i in inputs[1:] if not tensors[i].is_variable]]
    multiply_adds = litert_multiply_adds(operator.type, operands, output_shapes)
    input_types, output_types = ([tensors[i].element_type for i in side[:2]] for side in (inputs, outputs))
    is_hybrid = multiply_adds and input_types == ["float32", "int8"]  # it quantizes its input as it goes
    return OperatorInfo(
        name=subgraph.operator_name(operator),
        backend=backend,
        input_shapes=tuple(shapes[i] for i in inputs),
        output_shapes=output_shapes,
        size_bytes=sum(
            values[i].nbytes if i in values else tensors[i].size_bytes for i in (*inputs, *outputs)
        ),
        is_quantized=bool(inputs) and tensors[inputs[0]].quantization is not None,
        layer=subgraph.layers.get(operator, ()),
        dtype="int8" if is_hybrid else computing_type(input_types, output_types),
        multiply_adds=multiply_adds,
    )


class _KernelCall(Function):
    def __init__(self, kernel: Kernel, region: Region, values: Values) -> None:
        self._kernel = kernel
        self._region = region
        self._values = values

    def prepare(self) -> None:
        self._kernel.prepare()

    def run(self) -> None:
        outputs = self._kernel.run()
        if len(outputs) != len(self._region.outputs):
            raise ValueError(f"its kernel gave {len(outputs)} outputs, not {len(self._region.outputs)}")
        values = self._values
        for position, tensor in enumerate(self._region.outputs):
            values[tensor] = outputs[position]

    def infer_shapes(self, operator: Operator) -> None:
        inputs = [self._values[tensor] for tensor in self._region.inputs]
        self._kernel.resize(inputs)
        self._kernel.load(inputs)


class Job:
    """One operator in a stepwise plan, or a partition of several in a fused one."""

    def __init__(self, region: Region, kernel: Kernel, backend: str, values: Values) -> None:
        self.region = region
        self.kernel = kernel
        self.backend = backend
        self.operator = region.operators[0]
        self.values = values
        call = _KernelCall(kernel, region, values)
        self.sequence = FunctionSequence(call, context=DynamicTensorContext(self.operator, call.infer_shapes))
        self.sequence.prepare()
        self.info = OperatorInfo()
        self.metered: Backend | None = None
        """Its backend, in a model that has several. Otherwise the whole run is counted."""
        self.note_shapes()

    @cached_property
    def taps(self) -> Taps:
        return taps_of(self.region.subgraph, [self.operator])

    @property
    def is_plain(self) -> bool:
        """Whether its sequence is still the kernel's call alone."""
        functions: list[Function] = []
        self.sequence.iterate(functions.append)
        return [type(function) for function in functions] == [_KernelCall]

    def has_new_output_shapes(self) -> bool:
        return [self.values[tensor].shape for tensor in self.region.outputs] != self._output_shapes

    def note_shapes(self) -> None:
        """Remember the shapes of the latest run, and describe the operator with them."""
        tensors, values = self.region.subgraph.tensors, self.values
        info = describe_operator(
            self.region.subgraph, self.operator, self.kernel.backend or self.backend, values
        )
        old = self.info
        if (info.input_shapes, info.output_shapes, info.backend) != (
            old.input_shapes,
            old.output_shapes,
            old.backend,
        ):
            self.info = info
        self._output_shapes = [(values[i] if i in values else tensors[i]).shape for i in self.region.outputs]

    def failure(self, error: Exception) -> InferenceError:
        return InferenceError(f"{self} failed: {engine_message(error)}")

    def __str__(self) -> str:
        first, last = self.region.operators[0], self.region.operators[-1]
        what = (
            f"operator {first.index} ({first.type})"
            if first is last
            else f"operators {first.index}-{last.index}"
        )
        return f"{what} of subgraph {self.region.subgraph.index} on {self.backend}"
