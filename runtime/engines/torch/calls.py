"""How a PyTorch module is called with a sample, how it is saved for another process, and its export to ONNX.

A call is split into its tensors, by name, and a `Form` that holds all the rest. So a sample of a module is
the same as that of a model file. PyTorch is imported only by the functions that need it.
"""

from __future__ import annotations

import inspect
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import IO, Any, NamedTuple

from runtime.errors import InputError, ModelError
from runtime.libraries import require_onnx
from runtime.model.graph import Array
from sinks.files import StrPath

_PLAIN = type(None), bool, int, float, str

Keys = tuple[Any, ...]
"""The way to a value inside nested containers."""


class Form(NamedTuple):
    """A call without its tensors. Its fields are plain data, in which `...` stands for each tensor."""

    arguments: dict[str, Any]
    """By the names of `forward`'s parameters."""
    positional: int
    """How many of them, from the first on, are passed by position."""
    dtypes: dict[str, str]
    """The name and type of each tensor, in order."""

    def filled(self, tensors: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the positional and the named arguments. Containers are new, for a call may alter them."""
        rest = iter(tensors)
        items = list(mapped(lambda leaf: next(rest) if leaf is ... else leaf, self.arguments).items())
        return tuple(value for _, value in items[: self.positional]), dict(items[self.positional :])

    def places(self) -> dict[str, str]:
        """Return the expression that gives each tensor inside `forward`."""
        paths = [keys for keys, leaf in leaves(self.arguments) if leaf is ...]
        sources = [keys[0] + "".join(f"[{key!r}]" for key in keys[1:]) for keys in paths]
        return dict(zip(self.dtypes, sources, strict=True))


def leaves(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield all that nested mappings, tuples and lists hold."""
    if isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, (*keys, key))
    else:
        yield keys, value


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Return plain containers with what the function makes of each leaf."""
    if isinstance(value, Mapping):
        return {key: mapped(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def split_call(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Form, dict[str, Any]]:
    """Return a call's form and its tensors, or raise InputError if it holds what cannot be given again."""
    import torch

    names = parameter_names(module)
    names += [f"input_{position}" for position in range(len(names), len(args))]
    arguments = {**dict(zip(names, args, strict=False)), **kwargs}
    tensors: dict[str, Any] = {}
    for keys, leaf in leaves(arguments):
        if isinstance(leaf, torch.Tensor):
            if leaf.device.type != "cpu":
                raise InputError(f"it runs on {leaf.device.type}, and only modules on the CPU are tuned")
            is_named = isinstance(keys[-1], str) and keys[-1] not in tensors
            tensors[keys[-1] if is_named else "_".join(map(str, keys))] = leaf
        elif type(leaf) not in _PLAIN:
            raise InputError(f"its argument {keys[0]} holds a {type(leaf).__name__}, which is no tensor")
    if not tensors:
        raise InputError("it is called without a tensor")
    plain = mapped(lambda leaf: ... if isinstance(leaf, torch.Tensor) else leaf, arguments)
    dtypes = {name: str(tensor.dtype).removeprefix("torch.") for name, tensor in tensors.items()}
    return Form(plain, len(args), dtypes), tensors


def parameter_names(module: Any) -> list[str]:
    """Return the names of the parameters that a module takes by position."""
    if schema := getattr(module.forward, "schema", None):  # TorchScript
        return [argument.name.replace(".", "_") for argument in schema.arguments[1:]]
    parameters = inspect.signature(module.forward).parameters.values()
    return [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]


def as_array(tensor: Any) -> Array:
    """Return a tensor's values, in place if numpy has their type, and otherwise as float32."""
    is_bfloat16 = str(tensor.dtype) == "torch.bfloat16"
    array: Array = (tensor.float() if is_bfloat16 else tensor).numpy(force=True)
    return array


def output_tensors(result: Any, inputs: Iterable[Any]) -> dict[str, Any]:
    """Name the tensors of a result. Inputs that only pass through, as in a dict of features, are left out."""
    import torch

    given = set(map(id, inputs))
    found = {
        "_".join(key if isinstance(key, str) else f"output_{key}" for key in keys) or "output": leaf
        for keys, leaf in leaves(result)
        if isinstance(leaf, torch.Tensor)
    }
    return {name: tensor for name, tensor in found.items() if id(tensor) not in given} or found


def result_source(result: Any, form: Form, tensors: Mapping[str, Any]) -> list[str]:
    """Return the lines of a function that end by returning such a result, made of the list `outputs`."""
    sources = {id(tensors[name]): place for name, place in form.places().items()}
    outputs = output_tensors(result, tensors.values()).values()
    sources |= {id(tensor): f"outputs[{position}]" for position, tensor in enumerate(outputs)}
    imports: dict[str, None] = {}

    def source(value: Any) -> str:
        kind = type(value)
        is_record = hasattr(kind, "_fields") or hasattr(kind, "__dataclass_fields__")
        if is_record and isinstance(value, Mapping | tuple):  # such as an output of transformers
            if kind.__module__ != "__main__":
                imports[f"from {kind.__module__} import {kind.__name__}"] = None
            fields = value if isinstance(value, Mapping) else value._asdict()  # type: ignore[attr-defined]
            return f"{kind.__name__}({', '.join(f'{key}={source(item)}' for key, item in fields.items())})"
        if isinstance(value, Mapping):
            return "{" + ", ".join(f"{key!r}: {source(item)}" for key, item in value.items()) + "}"
        if isinstance(value, tuple | list):
            items = ", ".join(map(source, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        return sources.get(id(value), repr(value) if kind in _PLAIN else "None")

    expression = source(result)
    return [*imports, f"return {expression}"]


def save_module(module: Any, file: IO[bytes]) -> None:
    """Write a module so that `torch.load(..., weights_only=False)` reads it in any process.

    The classes of the user's own files are written out too, since to import those would run the program.
    """
    import cloudpickle
    import torch

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, torch.jit.ScriptModule):
                return torch.jit.load, (io.BytesIO(value.save_to_buffer()),)
            return super().reducer_override(value)

    pickling = SimpleNamespace(__name__="cloudpickle", Pickler=Pickler)
    homes = {kind.__module__ for part in module.modules() for kind in type(part).__mro__}
    homes -= {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    own = [home for name in homes if (home := sys.modules.get(name)) and _is_users(home)]
    try:
        for home in own:
            cloudpickle.register_pickle_by_value(home)
        torch.save(module, file, pickle_module=pickling, pickle_protocol=4)
    except Exception as error:  # pickling runs the user's code, which may raise anything
        raise ModelError(f"it cannot be copied to another process ({error})") from error
    finally:
        for home in own:
            cloudpickle.unregister_pickle_by_value(home)


def _is_users(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    is_library = module.__name__.partition(".")[0] in ("torch", "transformers", *sys.stdlib_module_names)
    return bool(file) and not is_library and f"-packages{os.sep}" not in str(file)


def export_onnx(
    module: Any,
    path: StrPath,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    free_axes: Sequence[int] = (0,),
) -> None:
    """Write the ONNX model that does what `module(*args, **kwargs)` does in eval mode, by tracing that call.

    The tensors may lie in dicts and lists. Each becomes an input that is named by its key or its parameter,
    and whose `free_axes` take any size. The outputs are the result's tensors, in order.
    """
    import torch

    onnx = require_onnx()
    form, tensors = split_call(module, args, kwargs or {})

    class Flat(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, *inputs: Any) -> tuple[Any, ...]:
            positional, named = form.filled(inputs)
            return tuple(output_tensors(self.model(*positional, **named), inputs).values())

    # A trace cannot enter TorchScript, which the exporter reads as it is.
    flat = module if isinstance(module, torch.jit.ScriptModule) else Flat()
    example = tuple(args) if flat is module else tuple(tensors.values())
    axes = {
        name: {axis: f"axis{axis}_like_{tensor.shape[axis]}" for axis in free_axes if axis < tensor.dim()}
        for name, tensor in tensors.items()
    }
    modes = [(part, part.training) for part in module.modules() if hasattr(part, "training")]
    try:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.no_grad():
            with suppress(AttributeError):  # frozen TorchScript has no mode
                flat.eval()
            # The newer exporter needs onnxscript, and takes several times as long.
            torch.onnx.export(
                flat, example, os.fspath(path), input_names=list(tensors), dynamic_axes=axes, dynamo=False
            )
    finally:
        for part, is_training in modes:
            part.training = is_training
    model = onnx.load(os.fspath(path), load_external_data=False)
    # The exporter drops an input that is not read, and onnxruntime would then refuse to be given it.
    if unread := tensors.keys() - {each.name for each in model.graph.input}:
        for name in sorted(unread):
            kind = onnx.helper.np_dtype_to_tensor_dtype(as_array(tensors[name]).dtype)
            sizes = [axes[name].get(axis, size) for axis, size in enumerate(tensors[name].shape)]
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, sizes))
        onnx.save(model, os.fspath(path))
