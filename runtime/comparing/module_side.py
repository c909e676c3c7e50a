"""A PyTorch module as one of two compared models. This is imported only once a module has been given."""

from __future__ import annotations

import copy
import random
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter_ns
from typing import Any

import numpy as np
import torch
from torch.overrides import BaseTorchFunctionMode, TorchFunctionMode
from torch.utils import _pytree as pytree

from runtime.comparing.readings import MOST_COLOURS
from runtime.comparing.side import Sample, Side, moved_channels
from runtime.comparing.steps import INPUT, OPAQUE, READS_ONLY_SHAPE, WEIGHT, Step, Trace
from runtime.engines.torch.calls import as_array, leaves, output_tensors, parameter_names
from runtime.engines.torch.tensors import as_array as dense_array
from runtime.errors import InferenceError, InputError, ModelError, engine_message
from runtime.inputs.signature import TensorSpec
from runtime.model.graph import Array

_FAST_PATH_NOTE = (
    "The module answered without the fast path of nn.TransformerEncoder, "
    "which leaves zeros at padded positions where an export computes values."
)
_READS_A_VALUE = frozenset(["bool", "int", "float", "index", "item", "tolist", "equal", "allclose"])
_HAS_TRAINING_FLAG = re.compile("dropout|batch_norm|rrelu")
_DRAWS = re.compile("rand.*|bernoulli|uniform|normal|multinomial")


def load_program(path: Path) -> Any:
    """Return the module in a .pt2 file. Loading one can run any code that its author put there."""
    with path.open("rb") as file:
        try:
            return torch.export.load(file).module()
        except Exception as error:  # unpickling may raise anything
            raise ModelError(
                f"{path} is not a program that this PyTorch can load; "
                f"write it with torch.export.save ({engine_message(error)})"
            ) from error


@contextmanager
def left_as_it_was(module: Any) -> Iterator[None]:
    """Let the module run on copies of its buffers, and then put back all that a run may have changed."""
    holders = [vars(part) for part in module.modules()]
    holders += [item for own in holders for item in own.values() if type(item) in (dict, OrderedDict, list)]
    saved = [(holder, copy.copy(holder)) for holder in holders]
    written = [(part._buffers, name, x) for part in module.modules() for name, x in part._buffers.items()]
    # An embedding with `max_norm` rescales the rows that it reads.
    written += [(p._parameters, "weight", p.weight) for p in module.modules() if vars(p).get("max_norm")]
    states = random.getstate(), np.random.get_state()
    devices = sorted({weight.device.index for weight in module.parameters() if weight.is_cuda})
    try:
        with torch.random.fork_rng(devices):
            with torch.inference_mode(False), torch.no_grad():
                copies = {id(tensor): tensor.clone() for _, _, tensor in written if tensor is not None}
            for holder, name, tensor in written:
                holder[name] = copies.get(id(tensor))
            yield
    finally:
        for holder, name, tensor in written:
            holder[name] = tensor
        for own, content in saved:
            if isinstance(own, list):
                own[:] = content
                continue
            own.update(content)
            for key in own.keys() - content.keys():
                del own[key]
        random.setstate(states[0])
        np.random.set_state(states[1])


class ModuleSide(Side):
    """A module declares no inputs, so it takes those of the other model, and any more that a sample has."""

    is_module = True

    def __init__(self, module: Any, name: str, specs: Sequence[TensorSpec], sample: Any) -> None:
        self._module, self.name, self.models = module, name, []
        self._plain = getattr(module, "_orig_mod", module)  # what torch.compile wraps
        weight = next((each for each in module.parameters() if each.is_floating_point()), torch.zeros(()))
        self._device, self._float = weight.device, weight.dtype
        self.has_halves = weight.element_size() == 2
        self.is_training = any(vars(part).get("training") for part in module.modules())
        self.is_training &= not isinstance(module, torch.fx.GraphModule)  # whose mode is fixed in its graph
        self._has_fast_path = any(vars(part).get("use_nested_tensor") for part in module.modules())
        self.notes = [_FAST_PATH_NOTE] * self._has_fast_path
        self._parameters = parameter_names(self._plain)
        self.inputs = tuple(map(self._in_own_layout, self._named(specs, sample)))
        self.outputs, self._input_order, self._output_order = (), list(range(len(self.inputs))), []

    def _named(self, specs: Sequence[TensorSpec], sample: Any) -> list[TensorSpec]:
        """Inputs go by name if `forward` has all the names, and otherwise by position or in one dict."""
        known = {spec.name: spec for spec in specs}
        parameters = self._parameters
        if isinstance(sample, Mapping):
            if sample.keys() <= set(parameters) or known.keys() <= sample.keys():
                known = {name: known.get(name) or _any_like(name, x) for name, x in sample.items()}
        elif isinstance(sample, list | tuple) and len(sample) > len(specs):  # an exporter drops unused inputs
            names = [*parameters, *(f"input_{at}" for at in range(len(parameters), len(sample)))]
            known = {
                name: known.get(name) or _any_like(name, x) for name, x in zip(names, sample, strict=False)
            }
        elif not specs:
            raise InputError("two modules declare no inputs, so give their samples as lists of arrays")
        if known.keys() <= set(parameters):
            return [_real(known[name]) for name in parameters if name in known]
        return list(map(_real, known.values()))

    def _in_own_layout(self, spec: TensorSpec) -> TensorSpec:
        """If the other model takes its images with the channels last, find out whether this one does."""
        if len(spec.shape) == 4 and 0 < spec.shape_signature[-1] <= MOST_COLOURS < spec.shape[1]:
            try:
                with torch.no_grad():
                    self._module(self._tensor(np.zeros(spec.shape, spec.dtype)))
            except TypeError:  # it takes further inputs, so this trial tells nothing
                pass
            except Exception:  # the user's code may raise anything
                return moved_channels(spec, (0, 3, 1, 2))
        return spec

    def time_ns(self, stored: Sample) -> int:
        tensors = list(map(self._tensor, stored))
        start_ns = perf_counter_ns()
        list(map(as_array, self._call(self._module, tensors)))
        return perf_counter_ns() - start_ns

    def _run(self, stored: Sample) -> list[Array]:
        # PyTorch leaves that path under any mode.
        with BaseTorchFunctionMode() if self._has_fast_path else nullcontext():
            outputs = self._call(self._module, list(map(self._tensor, stored)))
        return [as_array(output).copy() for output in outputs]

    def _tensor(self, array: Array) -> Any:
        """Return a copy, for a module may write into its inputs."""
        tensor = torch.from_numpy(np.array(array, order="C"))
        dtype = (
            self._float if tensor.is_floating_point() else torch.int64 if array.dtype == np.int32 else None
        )
        return tensor.to(self._device, dtype)

    def _call(self, function: Callable[..., Any], tensors: list[Any]) -> list[Any]:
        """Return the tensors of the result. The first call tells what the outputs are."""
        named = {spec.name: tensors[self._input_order.index(at)] for at, spec in enumerate(self.inputs)}
        args, kwargs = tensors, {}
        if structure := getattr(self._plain, "_in_spec", None):  # an exported program
            args, kwargs = pytree.tree_unflatten(self._with_constants(tensors), structure)
        elif named.keys() <= set(self._parameters):
            args, kwargs = [], named
        elif len(self._parameters) == 1 < len(tensors):
            args = [named]
        try:
            with torch.no_grad():
                outputs = output_tensors(function(*args, **kwargs), tensors)
        except Exception as error:  # the user's code may raise anything
            advice = "; it is in training mode, so call its eval() first" * self.is_training
            shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in named.items())
            raise InferenceError(f"{self.name} fails on {shapes}: {engine_message(error)}{advice}") from error
        if not outputs:
            raise InputError(f"{self.name} returns no tensor; wrap it in a module that does")
        if not self.outputs:
            self.outputs = tuple(_any_like(name, as_array(tensor)) for name, tensor in outputs.items())
            self._output_order = list(range(len(outputs)))
        return list(outputs.values())

    def _with_constants(self, tensors: list[Any]) -> list[Any]:
        """An exported program must be given again the arguments that were no tensors."""
        examples = [node.meta.get("val") for node in self._plain.graph.find_nodes(op="placeholder")]
        count, rest = len(_tensors_in(examples)), iter(tensors)
        if count != len(tensors):
            raise InputError(
                f"the models need the same inputs, but {self.name} takes {count}, not {len(tensors)}"
            )
        return [next(rest) if isinstance(example, torch.Tensor) else example for example in examples]

    def trace(self, sample: Sample, *, is_fused: bool = False) -> Trace:
        tensors = list(map(self._tensor, self.stored(sample)))
        tracer = _Tracer(self._plain)
        for spec, at in zip(self.inputs, np.argsort(self._input_order), strict=True):
            tracer.note(tensors[at], Step(spec.name, "", INPUT, (), dense_array(tensors[at].clone())))
        outputs = self._call(tracer.run, tensors)
        return Trace(tracer.steps, [tracer.step_of(outputs[at]) for at in self._output_order])


def _real(spec: TensorSpec) -> TensorSpec:
    return replace(spec, dtype=np.dtype(np.float32), scale=None, zero_point=None) if spec.scale else spec


def _any_like(name: str, value: Any) -> TensorSpec:
    array = as_array(value) if isinstance(value, torch.Tensor) else np.asarray(value)
    return TensorSpec(name, array.dtype, array.shape, (-1,) * array.ndim)


def _tensors_in(value: Any) -> list[Any]:
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


class _Tracer(TorchFunctionMode):  # type: ignore[misc]
    """Makes a step of each PyTorch function that a module calls, so that what lies between layers is seen."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._module, self._thread = module, threading.get_ident()
        self._names = {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}
        self._has_script = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
        self._known: dict[int, tuple[Any, Step]] = {}
        """By id. The tensor is kept, so that no other gets its id."""
        self._layers: list[tuple[str, int, Step | None]] = [("", 0, None)]
        """The open modules, each with the number of steps and the decision that came before it."""
        self._decision: Step | None = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module
        if isinstance(module, torch.fx.GraphModule) and getattr(module, "_in_spec", None):
            interpreter = torch.fx.Interpreter(module)
            interpreter.run_node = partial(self._run_node, interpreter.run_node)
            with self:
                return interpreter.run(*pytree.tree_leaves((args, kwargs)), enable_io_processing=False)
        with ExitStack() as hooks:
            for path, part in module.named_modules():
                if not isinstance(part, torch.jit.ScriptModule):
                    hooks.enter_context(part.register_forward_pre_hook(partial(self._enter, path)))
                    hooks.enter_context(part.register_forward_hook(self._leave, always_call=True))
            with self:
                return module(*args, **kwargs)

    def note(self, tensor: Any, step: Step) -> Step:
        self.steps.append(step)
        self._known[id(tensor)] = tensor, step
        return step

    def step_of(self, tensor: Any) -> Step:
        """A tensor that no function was seen to make is a weight, or the work of TorchScript."""
        if id(tensor) in self._known:
            return self._known[id(tensor)][1]
        if self._has_script and id(tensor) not in self._names:
            return self._add(tensor, OPAQUE, [step for step in self.steps if step.varies])
        return self.note(tensor, Step(self._names.get(id(tensor), ""), "", WEIGHT, (), dense_array(tensor)))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "").partition(".")[0].strip("_")
        given = _tensors_in((args, kwargs))
        version = given[0]._version if given and not given[0].is_inference() else None
        result = function(*args, **kwargs)
        made = given[:1] if name == "setitem" else _tensors_in(result)
        if not made and name in _READS_A_VALUE and given and self.step_of(given[0]).varies:
            self._decision = self.step_of(given[0])
        reads = [] if not made or READS_ONLY_SHAPE.fullmatch(name) else list(map(self.step_of, given))
        flag = next(
            (each for each in (kwargs.get("training"), *args, *kwargs.values()) if type(each) is bool), False
        )
        is_training = bool(_DRAWS.fullmatch(name) or (flag and _HAS_TRAINING_FLAG.search(name)))
        is_training |= "attention" in name and kwargs.get("dropout_p", 0) > 0
        for tensor in made:
            is_given = bool(given) and tensor is given[0]
            if not is_given or version != (None if version is None else tensor._version):
                step = self._add(tensor, name, reads, is_training)
                if is_given and tensor._base is not None:  # a write into a view
                    self._add(tensor._base, name, [self.step_of(tensor._base), step])
        return result

    def _add(self, tensor: Any, type: str, reads: Sequence[Step], is_training: bool = False) -> Step:
        layer, values = self._layers[-1][0], dense_array(tensor)
        values = None if values is None else values.copy()  # a later function may work in place
        return self.note(tensor, Step(layer, layer, type, reads, values, is_training, self._decision))

    def _enter(self, path: str, module: Any, args: Any) -> None:
        if threading.get_ident() == self._thread:
            self._layers.append((path, len(self.steps), self._decision))

    def _leave(self, module: Any, args: Any, result: Any) -> None:
        """A layer that did nothing, as dropout in eval mode, gets a step too: the export's may do more."""
        if threading.get_ident() == self._thread and len(self._layers) > 1:
            if len(self.steps) == self._layers[-1][1] and isinstance(result, torch.Tensor):
                with torch._C.DisableTorchFunction():
                    self._add(result, type(module).__name__, [self.step_of(result)])
            self._decision = self._layers.pop()[2]

    def _run_node(self, run_node: Callable[[Any], Any], node: Any) -> Any:
        path, _ = [("", ""), *(node.meta.get("nn_module_stack") or {}).values()][-1]
        self._layers[-1] = path, 0, None
        return run_node(node)
