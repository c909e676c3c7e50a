"""What an inspected call of a module shows. It runs none of the program's code, and waits for no device."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, _DisableTorchDispatch
from torch.nn import Parameter

from runtime.engines.inspection import Facts, mask_facts, may_be_mask, processor_facts, strided_facts
from runtime.engines.torch.tensors import as_array, named_tensors
from runtime.engines.torch.tree import Tree

_MAX_INPUTS = 16
_MODULES_AT_EACH_END = 24
"""A large model is judged by its first modules and its last, which are those that fine-tuning trains."""


def module_facts(tree: Tree, device: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Facts:
    """Return the settings in effect for this call, and numbers about its inputs."""
    module = tree.module()
    facts = {"engine": "torch", "device": device, "threads": torch.get_num_threads(), **processor_facts()}
    if torch.is_autocast_enabled("cpu"):
        facts["autocast"] = _type_name(torch.get_autocast_dtype("cpu"))
    if type(kwargs.get("use_cache")) is bool:
        facts["use_cache"] = kwargs["use_cache"]
    with DisableTorchFunction(), _DisableTorchDispatch():
        return facts | _compilation_facts(module) | _weight_facts(tree) | _input_facts(module, args, kwargs)


def _compilation_facts(module: Any) -> Facts:
    facts: Facts = {}
    state = vars(module)
    if issubclass(type(module), torch.jit.ScriptModule):
        facts["compiled"] = "script"
    elif state.get("_compiled_call_impl") or type(module).__name__ == "OptimizedModule":
        facts["compiled"] = "compile"
    dynamo = getattr(sys.modules.get("torch._dynamo.utils"), "__dict__", {})
    if graphs := dynamo.get("counters", {}).get("stats", {}).get("unique_graphs"):
        spent_ns = dynamo.get("cumulative_time_spent_ns", {}).get("entire_frame_compile", 0)
        facts |= {"compilations": graphs, "compile_ns": int(spent_ns)}
    return facts


def _weight_facts(tree: Tree) -> Facts:
    members = list(tree.members.values())
    del members[_MODULES_AT_EACH_END:-_MODULES_AT_EACH_END]
    modules = [module for member in members if (module := member.module()) is not None]
    weights = [
        weight
        for module in modules
        for weight in module._parameters.values()
        if type(weight) in (Parameter, Tensor)
    ]
    trainable = [weight for weight in weights if weight.requires_grad and weight.is_leaf]
    facts: Facts = {
        "training": True in [vars(module).get("training") is True for module in modules],
        "grad": torch.is_grad_enabled() and bool(trainable),
        "has_gradients": True in [weight.grad is not None for weight in trainable],
        "weights_version": sum(weight._version for weight in trainable if not weight.is_inference()),
    }
    if weights:
        facts["dtype"] = _type_name(max(weights, key=Tensor.numel).dtype)
    return facts


def _input_facts(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Facts:
    known = _parameter_names(module)
    given = [(known[at] if at < len(known) else f"input{at}", value) for at, value in enumerate(args)]
    found = (pair for name, value in (*given, *kwargs.items()) for pair in named_tensors(value, name))
    tensors = {
        name: tensor
        for name, tensor in list(found)[:_MAX_INPUTS]
        if type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    }
    on_cpu = {name: tensor for name, tensor in tensors.items() if tensor.is_cpu}
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    # A tensor that numpy has seen can never be resized, so it sees a copy.
    masks = {
        name: as_array(tensor.detach().clone())
        for name, tensor in on_cpu.items()
        if may_be_mask(name, shapes)
    }
    facts = mask_facts(shapes, {name: array for name, array in masks.items() if array is not None})
    facts |= strided_facts({name: tensor.nbytes for name, tensor in on_cpu.items() if _is_strided(tensor)})
    if [tensor for tensor in tensors.values() if tensor.requires_grad and tensor.is_leaf]:
        facts["input_needs_grad"] = True
    return facts


def _parameter_names(module: Any) -> tuple[str, ...]:
    """`inspect.signature` would take longer than a small model's call."""
    forward, *_ = [vars(kind)["forward"] for kind in type(module).__mro__ if "forward" in vars(kind)]
    for _ in range(_MAX_INPUTS):
        if type(forward) is not FunctionType:
            break
        if "__wrapped__" not in vars(forward):
            return forward.__code__.co_varnames[1 : forward.__code__.co_argcount]
        forward = vars(forward)["__wrapped__"]
    return ()


def _is_strided(tensor: Tensor) -> bool:
    """Convolutions read channels-last images in place."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim(), torch.contiguous_format)
    return not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=layout))


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
