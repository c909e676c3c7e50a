"""The one place that talks to LiteRT's Interpreter: a loaded file, one subgraph of it, and a whole model.

It calls the compiled wrapper behind the public class. The public methods reach only the first subgraph,
and refuse to run while a view of a tensor is held, which is what saves a copy between two steps.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from runtime.engines.litert.clock import Clock, fit_clock
from runtime.libraries import require_litert
from runtime.model.graph import Array, MappedFile, Model, Operator, Shape, Subgraph, Tensor
from runtime.model.state import ResourceKey, State, VariableKey, resource_variables, why_state_is_fixed
from runtime.model.tflite_writer import write_tflite
from runtime.plans import WholeModel
from runtime.stepwise.planning import OperatorKey, initializer_subgraphs

ENGINE_ERRORS = (RuntimeError, ValueError)

PartitionKey = tuple[int, tuple[int, ...]]
"""The index of a subgraph, and the positions in it of the operators that a delegate runs as one node."""

_SHAPE_TYPES = ("int32", "int64")


class Interpreter:
    """A loaded .tflite file. Not safe for two threads at once."""

    def __init__(
        self, content: bytes | Path, *, threads: int, use_xnnpack: bool, timed: Model | None = None
    ) -> None:
        """It gets a `clock` if the content's model is given as `timed`, and this LiteRT allows it."""
        litert = require_litert("interpreter")
        self.partition_owners: dict[PartitionKey, str] = {}
        """The name of the delegate behind each partition that `apply` has made, if there is a clock."""
        resolver = "AUTO" if use_xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
        self._owner = litert.Interpreter(  # keeps `content` alive
            model_path=str(content) if isinstance(content, Path) else None,
            model_content=None if isinstance(content, Path) else content,
            num_threads=threads,
            experimental_op_resolver_type=litert.OpResolverType[resolver],
        )
        self.wrapper: Any = self._owner._interpreter
        self._reported = ""
        clock = None
        if timed:
            operators = [operator for _, operator in timed.operators()]
            clock = fit_clock(self.wrapper, len(operators), may_loop=any(op.calls for op in operators))
        self.clock = clock if isinstance(clock, Clock) else None

    def apply(self, name: str, delegate: Any) -> None:
        """Offer the graph to a loaded delegate. Call it before tensors are allocated."""
        # A delegate must outlive the compiled interpreter, which a reference to `wrapper` may keep alive.
        weakref.finalize(self.wrapper, _outlive, delegate).atexit = False
        try:
            self.wrapper.ModifyGraphWithDelegate(delegate._get_native_delegate_pointer())
        except ENGINE_ERRORS as error:
            raise RuntimeError(f"the delegate {name} refuses the model. {error}".strip()) from error
        if self.clock:
            nodes = self.clock.nodes()
            for node in nodes.values():
                if node.partition is not None:
                    self.partition_owners.setdefault((node.subgraph, node.operators), name)
            nodes.clear()  # the clock must list them anew after the next delegate

    def forget_earlier_reports(self, error: RuntimeError) -> None:
        """Leave only the new part in an error. LiteRT starts each with all that it has ever reported."""
        text = str(error)
        if text.startswith(self._reported):
            error.args, self._reported = (text.removeprefix(self._reported) or text,), text

    def delegate_boundaries(self) -> list[tuple[set[int], list[int]]]:
        """The input and output tensors of each delegated part of the first subgraph, once it is allocated."""
        wrapper = self.wrapper
        return [
            (set(wrapper.NodeInputs(node).tolist()), wrapper.NodeOutputs(node).tolist())
            for node in range(wrapper.NumNodes())
            if wrapper.NodeName(node) == "DELEGATE"
        ]

    def delegated_parts(self, subgraph: Subgraph) -> list[set[int]]:
        """The indexes of the operators in each of those parts. `subgraph` is the graph of that first one."""
        parts = []
        for inputs, pending in self.delegate_boundaries():
            part: set[int] = set()
            while pending:
                producer = subgraph.producers.get(pending.pop())
                if producer and producer.index not in part:
                    part.add(producer.index)
                    pending += [tensor for tensor in producer.inputs if tensor not in inputs]
            parts.append(part)
        return parts


def _outlive(delegate: Any) -> None:
    """Do nothing. A finaliser holds its arguments until it has run."""


class SubgraphRunner:
    """One subgraph of an interpreter, with the shapes that it is sized for."""

    def __init__(
        self, interpreter: Interpreter, subgraph: Subgraph, variables: Mapping[Hashable, int]
    ) -> None:
        """`variables` gives the index of each variable tensor under its key in the model's state."""
        self.interpreter = interpreter
        self._wrapper = wrapper = interpreter.wrapper
        # Looking a method up on the wrapper costs as much as calling it.
        self._set, self._invoke, self._get = wrapper.SetTensor, wrapper.Invoke, wrapper.GetTensor
        self._index = subgraph.index
        self._inputs = subgraph.inputs
        self._outputs = subgraph.outputs
        self._variables = variables
        self._declared_shapes = [subgraph.tensors[i].shape for i in subgraph.inputs]
        self.shapes: list[Shape] | None = None
        """None until tensors are allocated, and after an allocation fails."""
        self._state_to_restore: State = {}
        self._may_be_static = may_be_static(subgraph)
        self._fixed_outputs: list[Array] | None = None
        self._lone_ends: tuple[int, ...] = ()
        """The input and the output, if there is one of each and tensors are allocated."""

    def allocate(self, shapes: list[Shape] | None = None) -> None:
        """Size the tensors for these input shapes, or the declared ones. Variables keep their values."""
        self._state_to_restore = self.read_state()
        self.shapes, self._fixed_outputs, self._lone_ends = None, None, ()
        try:
            for tensor, shape in zip(self._inputs, shapes or (), strict=False):
                self._wrapper.ResizeInputTensor(tensor, np.array(shape, np.int32), False, self._index)
            self._wrapper.AllocateTensors(self._index)
        except RuntimeError as error:
            self.interpreter.forget_earlier_reports(error)
            raise
        if self.interpreter.clock:
            self.interpreter.clock.wrap_nodes()
        self.shapes = self._declared_shapes if shapes is None else shapes
        self.write_state(self._state_to_restore)
        if len(self._inputs) == len(self._outputs) == 1:
            self._lone_ends = *self._inputs, *self._outputs
        views = self.views() if self._may_be_static else None
        if views and all(isinstance(view, np.ndarray) for view in views[1]):
            self._fixed_outputs = views[1]

    def run(self, inputs: Sequence[Array], borrows: bool = False) -> list[Array]:
        """Copies in, runs, and copies out or, if the caller `borrows`, gives views."""
        index = self._index
        if not borrows and self._lone_ends:  # the usual case, without the loops that show on a small model
            source, result = self._lone_ends
            try:
                self._set(source, inputs[0], index)
            except ValueError:
                pass
            else:
                try:
                    self._invoke(index)
                except RuntimeError as error:
                    self.interpreter.forget_earlier_reports(error)
                    raise
                try:
                    output = self._get(result, index)
                except ValueError:
                    output = None
                return [output if type(output) is ndarray else self._read(result)]
        position = 0
        if self.shapes is None:
            self.allocate([array.shape for array in inputs])
        try:
            for tensor in self._inputs:
                self._set(tensor, inputs[position], index)
                position += 1
        except ValueError:  # LiteRT compares the shapes anyway, so we do only once it objects
            shapes = [array.shape for array in inputs]
            if shapes == self.shapes:
                raise
            self.allocate(shapes)
            return self.run(inputs, borrows)
        try:
            self._invoke(index)
        except RuntimeError as error:
            self.interpreter.forget_earlier_reports(error)
            raise
        if borrows and self._fixed_outputs is not None:
            return self._fixed_outputs
        outputs = []
        for tensor in self._outputs:
            try:
                output = (
                    self._wrapper.tensor(self._wrapper, tensor, index)
                    if borrows
                    else self._get(tensor, index)
                )
            except ValueError:
                output = None
            outputs.append(output if type(output) is ndarray else self._read(tensor))
        return outputs

    def views(self) -> tuple[list[Array], list[Array]] | None:
        """The memory of the inputs and outputs, or None while a tensor has none. Void after `allocate`."""
        wrapper = self._wrapper
        try:
            arrays = [wrapper.tensor(wrapper, i, self._index) for i in (*self._inputs, *self._outputs)]
        except ValueError:
            return None
        return arrays[: len(self._inputs)], arrays[len(self._inputs) :]

    def read_state(self) -> State:
        if self.shapes is None:
            return dict(self._state_to_restore)
        return {key: self._read(i) for key, i in self._variables.items()}

    def write_state(self, state: State) -> None:
        for key in self._variables.keys() & state.keys():
            if self.shapes is None:
                self._state_to_restore[key] = state[key]
            else:
                self._wrapper.SetTensor(self._variables[key], state[key], self._index)

    def _read(self, tensor: int) -> Array:
        wrapper = self._wrapper
        try:
            return np.asarray(wrapper.GetTensor(tensor, self._index))
        except ValueError:  # it refuses a tensor with no elements
            shape = wrapper.TensorSize(tensor, self._index)
            if shape.all():
                raise
            return np.empty(shape, wrapper.TensorType(tensor, self._index))


def may_be_static(subgraph: Subgraph) -> bool:
    """Whether having memory once allocated proves that the tensors keep their place and shape in a run.

    LiteRT moves its arena in mid-run when it meets a size that depends on data, which we cannot see between
    two operators. And some kernels, RESHAPE for one, resize an output unannounced when a shape is an input.
    """
    tensors, outputs = subgraph.tensors, set(subgraph.outputs)
    ends = [tensors[i] for i in (*subgraph.inputs, *subgraph.outputs)]
    read = [tensors[i] for i in subgraph.consumers if i >= 0 and not tensors[i].is_constant]
    return not (
        any(op.calls or op.is_custom or not outputs.issuperset(op.outputs) for op in subgraph.operators)
        or any(tensor.dtype is None for tensor in ends)
        or any(tensor.element_type in _SHAPE_TYPES for tensor in read)
    )


def _with_accessors(model: Model) -> tuple[Model, dict[ResourceKey, tuple[int, int]]]:
    """Give a model a way in to its resource variables, which LiteRT's Python API cannot reach.

    Return it and, for each variable, a subgraph that returns it and one that assigns it. The new model has no
    CALL_ONCE, which would undo a value written before the first run.
    """
    subgraphs = [
        replace(subgraph, operators=tuple(op for op in subgraph.operators if op.type != "CALL_ONCE"))
        for subgraph in model.subgraphs
    ]
    accessors = {}
    for key, (handle, value) in resource_variables(model).items():
        assert value is not None
        tensors = Tensor("handle", "resource", ()), replace(value, buffer=None)
        handle = replace(handle, index=0, outputs=(0,))
        reader, writer = accessors[key] = len(subgraphs), len(subgraphs) + 1
        subgraphs += [
            Subgraph(reader, tensors, (handle, Operator(1, "READ_VARIABLE", (0,), (1,))), (), (1,)),
            Subgraph(writer, tensors, (handle, Operator(1, "ASSIGN_VARIABLE", (0, 1), ())), (1,), ()),
        ]
    return replace(model, subgraphs=tuple(subgraphs), content=None), accessors


class LiteRtModel(WholeModel):
    """A whole model in one interpreter."""

    def __init__(
        self, model: Model, *, threads: int, use_xnnpack: bool, delegates: Sequence[tuple[str, Any]] = ()
    ) -> None:
        """`delegates` are loaded ones, each with its name. They come before XNNPACK."""
        initializers: list[int] = []
        self._accessors: dict[ResourceKey, tuple[int, int]] = {}
        if resource_variables(model) and not why_state_is_fixed(model):
            initializers = initializer_subgraphs(model)
            model, self._accessors = _with_accessors(model)
        self.model = model
        self.content = engine_content(model)
        self.interpreter = interpreter = Interpreter(
            self.content, threads=threads, use_xnnpack=use_xnnpack, timed=model
        )
        for name, delegate in delegates:
            interpreter.apply(name, delegate)
        self.clock = interpreter.clock
        self.runners = [SubgraphRunner(interpreter, s, _variables(s)) for s in model.subgraphs]
        self._entries = [self.runners[index] for index in model.entry_subgraphs]
        for runner in self._entries:
            runner.allocate()
        for index in initializers:
            self.runners[index].run(())

    def run(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]:
        return self.runners[subgraph].run(inputs)

    def run_borrowed(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]:
        return self.runners[subgraph].run(inputs, borrows=True)

    def backend_names(self) -> dict[OperatorKey, str]:
        """Say what runs each operator: a delegate, "xnnpack" or "litert". Only a clock can tell."""
        names: dict[OperatorKey, str] = {}
        for node in self.clock.nodes().values() if self.clock else ():
            engine = "litert" if node.partition is None else "xnnpack"
            name = self.interpreter.partition_owners.get((node.subgraph, node.operators), engine)
            operators = self.model.subgraphs[node.subgraph].operators
            names |= {(node.subgraph, operators[position].index): name for position in node.operators}
        return names

    def read_state(self) -> State:
        state = {key: value for runner in self._entries for key, value in runner.read_state().items()}
        for key, (reader, _) in self._accessors.items():
            with suppress(*ENGINE_ERRORS):  # a variable has no value until the model assigns one
                (state[key],) = self.runners[reader].run(())
        return state

    def write_state(self, state: State) -> None:
        for runner in self._entries:
            runner.write_state(state)
        for key, (_, writer) in self._accessors.items():
            if key in state:
                self.runners[writer].run([state[key]])


def engine_content(model: Model) -> bytes | Path:
    if isinstance(model.content, MappedFile):
        return model.content.path if model.content.is_unchanged() else write_tflite(model)
    return model.content or write_tflite(model)


def _variables(subgraph: Subgraph) -> dict[Hashable, int]:
    """The variable tensors in use; LiteRT may give the others no memory."""
    return {
        VariableKey(subgraph.index, index): index
        for index, tensor in enumerate(subgraph.tensors)
        if tensor.is_variable and index in subgraph.consumers
    }
