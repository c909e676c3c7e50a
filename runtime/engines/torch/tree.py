"""Names and numbers a model's submodules, says how much work each does, and lays their calls out as steps."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from torch import jit, nn
from torch._C import DisableTorchFunction
from torch.ao.nn import quantized
from torch.nn.parameter import is_lazy

from instrument import EventType, OperatorInfo, Step, Steps, raise_if_interruption
from runtime.engines.torch.clock import names_in
from sinks.layer_names import Layer, layer_of_module

_FUSED = nn.TransformerEncoderLayer, nn.MultiheadAttention
_LINEAR = nn.Linear, quantized.Linear
_CONVOLUTIONS = nn.modules.conv._ConvNd, quantized.modules.conv._ConvNd
_RECURRENT = nn.RNNBase, nn.RNNCellBase

MARK_ITEMS = 4
"""Each start or end of a module's call is a mark: its node, its shapes, the clock's count of readings, and
the time. An end has only the node's index, and None for shapes if the call raised.
"""

Shapes = tuple[tuple[int, ...], ...]
_Formula = Callable[[Shapes, Shapes], int]


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One submodule's place in the model. The root has index 0 and an empty path."""

    index: int
    type: str
    path: str
    layer: Layer
    work: Work


@dataclass(frozen=True, slots=True)
class Member:
    """A module as the last walk found it. It is still there if `parent` has it under `name`."""

    module: Callable[[], Any]
    parent: Callable[[], Any]
    name: str
    node: Node | None
    """None if it gets no events, because it is the root or lies in a module that is observed as a whole."""


class Tree:
    """Holds modules weakly. An index is a position in `named_modules()`; a later addition gets the next."""

    def __init__(self, root: Any, nodes: dict[tuple[str, str], Node]) -> None:
        """`nodes` is filled by path and type. The instances of one model may share it."""
        self.module, self._nodes = weakref.ref(root), nodes
        self.root_id = id(root)
        self.root = self._node("", root)
        self.members: dict[int, Member] = {}
        """By the `id` of their module."""
        self.walk()

    def walk(self) -> None:
        """Find the members afresh. One that has several paths is listed under the first."""
        members: dict[int, Member] = {}
        whole: set[int] = set()
        for path, module, parent, name in _descendants(self.module()):
            node = self._node(path, module)
            is_hidden = parent is None or id(parent) in whole
            if id(parent) in whole or why_whole(module):
                whole.add(id(module))
            holder = weakref.ref(module if parent is None else parent)
            members[id(module)] = Member(weakref.ref(module), holder, name, None if is_hidden else node)
        self.members = members

    def _node(self, path: str, module: Any) -> Node:
        key = path, type_name(module)
        if node := self._nodes.get(key):
            return node
        with DisableTorchFunction():
            work = _work_of(module)
        return self._nodes.setdefault(key, Node(len(self._nodes), key[1], path, layer_of_module(path), work))


def outline_of(root: Any) -> Hashable:
    """Return a value that is equal for models with the same modules and the same sizes of weights."""
    with DisableTorchFunction():
        return type(root).__module__, *(
            (path, type_name(module), *((weight.shape, weight.dtype) for weight in _own_weights(module)))
            for path, module, _, _ in _descendants(root)
        )


def origin_of(module: Any) -> str:
    """Return the folder or the name on a hub that a model of transformers was loaded from, or ""."""
    origin = vars(module).get("name_or_path")
    return origin if type(origin) is str else ""


def path_of(module: Any) -> str:
    """Return the absolute path of a model's origin if that is a folder, or ""."""
    origin = origin_of(module)
    return str(Path(origin).absolute()) if os.path.isdir(origin) else ""  # noqa: PTH112  # it never raises


def why_whole(module: Any) -> str:
    """Say why the modules inside this one get no events, or return "" if they do."""
    if isinstance(module, _FUSED):
        return "PyTorch may run it as one fused kernel"
    if isinstance(module, jit.ScriptModule):
        return "it is TorchScript"
    if isinstance(module, nn.DataParallel):
        return "it runs replicas"
    state = vars(module)
    if state.get("_compiled_call_impl") is not None or "_orig_mod" in module._modules:
        return "it is compiled"
    return ""


def type_name(module: Any) -> str:
    """Name the module's class or, for a scripted or compiled module, that of its original."""
    if isinstance(module, jit.ScriptModule):
        return str(getattr(module, "original_name", type(module).__name__))
    return type(module._modules.get("_orig_mod", module)).__name__


def _descendants(root: Any) -> Iterator[tuple[str, Any, Any, str]]:
    """Yield each module's path, itself, its parent and its name there, in the order of `named_modules()`."""
    waiting: list[tuple[str, Any, Any, str]] = [("", root, None, "")]
    seen = {id(None)}
    while waiting:
        path, module, parent, name = waiting.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module, parent, name
            prefix, children = path + "." if path else "", list(module._modules.items())
            waiting += [(prefix + key, child, module, key) for key, child in reversed(children)]


def _own_weights(module: Any) -> list[Any]:
    """A lazy module's weights have no size until its first call, and are left out."""
    return [weight for weight in module._parameters.values() if weight is not None and not is_lazy(weight)]


class Work(NamedTuple):
    """What one call of a module does by itself, without its submodules. It holds no module or weight."""

    dtype: str = ""
    """That of its weights. To ask each call's tensors for theirs would slow the request."""
    weight_bytes: int = 0
    item_bytes: int = 0
    """The size of one number in its inputs and outputs, or 0 if that is not known."""
    formula: _Formula | None = None

    def multiply_adds(self, inputs: Shapes, outputs: Shapes) -> int:
        """Returns 0 if the shapes do not tell. A jagged tensor has a size of -1."""
        try:
            is_known = outputs and -1 not in inputs[0] + outputs[0]
            return max(0, self.formula(inputs, outputs)) if self.formula and is_known else 0
        except IndexError:
            return 0

    def size_bytes(self, inputs: Shapes, outputs: Shapes) -> int:
        """The total of its inputs, weights and outputs, or 0 if that is not known."""
        if not (self.item_bytes and outputs) or any(-1 in shape for shape in inputs + outputs):
            return 0
        return self.weight_bytes + self.item_bytes * sum(map(prod, inputs + outputs))


def _work_of(module: Any) -> Work:
    """It never raises, since a subclass may lack anything that its base class has."""
    try:
        weights = list(nn.Module.parameters(module, isinstance(module, _FUSED)))
        if any(map(is_lazy, weights)):
            return Work()
        formula = _formula_of(module, sum(weight.numel() for weight in weights if weight.dim() == 2))
        if not weights:
            is_quantized = formula is not None and ".quantized." in type(module).__module__
            return Work(_quantized_type(module) if is_quantized else "", formula=formula)
        dtype = weights[0].dtype
        is_sized = dtype.is_floating_point and not isinstance(module, nn.Embedding | nn.EmbeddingBag)
        weight_bytes = sum(weight.numel() for weight in weights) * dtype.itemsize
        return Work(str(dtype).removeprefix("torch."), weight_bytes, dtype.itemsize * is_sized, formula)
    except Exception as error:
        raise_if_interruption(error)
        return Work()


def _quantized_type(module: Any) -> str:
    packed_type = getattr(module._packed_params, "dtype", None)
    return "float16" if "float16" in str(packed_type) else "int8"


def _formula_of(module: Any, matrix_elements: int) -> _Formula | None:
    # The Conv1D of transformers is a linear layer.
    if isinstance(module, _LINEAR) or (type(module).__name__ == "Conv1D" and hasattr(module, "nf")):
        return lambda inputs, outputs: prod(outputs[0]) * inputs[0][-1]
    if isinstance(module, _CONVOLUTIONS):
        channels = module.out_channels if module.transposed else module.in_channels
        size, is_transposed = channels // module.groups * prod(module.kernel_size), module.transposed
        return lambda inputs, outputs: prod((inputs if is_transposed else outputs)[0]) * size
    if isinstance(module, _RECURRENT):
        return lambda inputs, _: prod(inputs[0][:-1]) * matrix_elements
    if isinstance(module, nn.MultiheadAttention):
        return partial(_attention, module.batch_first)
    if isinstance(module, nn.TransformerEncoderLayer):
        return partial(_encoder_layer, module.self_attn.batch_first, matrix_elements)
    return None


def _attention(is_batch_first: bool, inputs: Shapes, _: Shapes) -> int:
    """Four projections, the scores, and the weighted sum of the values."""
    query, key, value = inputs[0], inputs[1], inputs[2]
    projections = (2 * prod(query) + prod(key) + prod(value)) * query[-1]
    return projections + 2 * prod(query) * key[-2 if is_batch_first else 0]


def _encoder_layer(is_batch_first: bool, matrix_elements: int, inputs: Shapes, _: Shapes) -> int:
    tokens = inputs[0]
    return prod(tokens[:-1]) * matrix_elements + 2 * prod(tokens) * tokens[-2 if is_batch_first else 0]


def read_steps(
    root: Node, device: str, marks: tuple[Any, ...], script: bytes, operator: Callable[..., OperatorInfo]
) -> tuple[Steps, list[int], list[int]]:
    """Return a run's steps, where on its tape each starts and ends, and which of them failed.

    The tape has the time of each mark, then that of the run's end, and then the clock's readings.
    """
    names, run_end = names_in(script), len(marks) // (MARK_ITEMS - 1)
    nest, reading = _Nest(root, device, operator, run_end), 0
    items: Iterator[Any] = iter((*marks, None, None, len(names)))
    for at, (node, shapes, readings) in enumerate(zip(items, items, items, strict=True)):
        for position in range(reading, readings):
            nest.kernel(names[position], run_end + 1 + position)
        reading = readings
        if type(node) is Node:
            nest.begin_module(node, shapes, at)
        elif node is not None:
            nest.end_module(node, shapes, at)
    return Steps(nest.steps), nest.picks, nest.failed


class _Nest:
    """Puts modules and kernels inside each other. A step whose end was missed ends with the one around it."""

    def __init__(self, root: Node, device: str, operator: Callable[..., OperatorInfo], run_end: int) -> None:
        self.steps: list[Step] = []
        self.picks: list[int] = []
        self.failed: list[int] = []
        self._device, self._operator, self._run_end = device, operator, run_end
        self._open = [-1]
        self._open_kernels: list[int] = []
        self._open_modules: list[tuple[Node, int, Shapes]] = [(root, -1, ())]

    def kernel(self, name: str, at: int) -> None:
        """Begin a kernel or, without a name, end one. It has the index and the path of its module."""
        if not name:
            self._end(self._open_kernels.pop(), at)
            return
        node = self._open_modules[-1][0]
        info = self._operator(node, self._device, None, None)
        kind = EventType.DELEGATE_OPERATOR_INVOKE_EVENT
        self._open_kernels.append(self._begin(Step(name, node.index, info, 0, kind, self._open[-1]), at))

    def begin_module(self, node: Node, inputs: Shapes, at: int) -> None:
        info = self._operator(node, self._device, None, None)
        position = self._begin(Step(node.type, node.index, info, parent=self._open[-1]), at)
        self._open_modules.append((node, position, inputs))

    def end_module(self, index: int, outputs: Shapes | None, at: int) -> None:
        if all(node.index != index for node, _, _ in self._open_modules):  # a signal had it end twice
            return
        node, position, inputs = self._open_modules.pop()
        while node.index != index:
            node, position, inputs = self._open_modules.pop()
        info = self._operator(node, self._device, inputs, outputs or ())
        self.steps[position] = self.steps[position]._replace(operator=info)
        self._end(position, at)
        if outputs is None:
            self.failed.append(position)

    def _begin(self, step: Step, at: int) -> int:
        position = len(self.steps)
        self.steps.append(step)
        self.picks += at, self._run_end
        self._open.append(position)
        return position

    def _end(self, position: int, at: int) -> None:
        while position in self._open:
            self.picks[2 * self._open.pop() + 1] = at


def operator_info(
    node: Node, device: str, inputs: Shapes | None, outputs: Shapes | None, phase: str = ""
) -> OperatorInfo:
    """Describe a module's call or, without shapes, only its place."""
    phase = phase or "forward"
    if inputs is None or outputs is None:
        return OperatorInfo(node.path, device, phase=phase, layer=node.layer)
    inputs, outputs, work = plain_shapes(inputs), plain_shapes(outputs), node.work
    return OperatorInfo(
        node.path,
        device,
        phase=phase,
        input_shapes=inputs,
        output_shapes=outputs,
        size_bytes=work.size_bytes(inputs, outputs),
        layer=node.layer,
        dtype=work.dtype,
        multiply_adds=work.multiply_adds(inputs, outputs),
    )


def plain_shapes(shapes: Shapes) -> Shapes:
    """Turn each `torch.Size` into a tuple."""
    return tuple(map(tuple, shapes))
