"""PyTorch's part in tuning: a module's settings, the runner that repeats them, and the changes to try."""

from __future__ import annotations

import copy
import itertools
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from runtime.engines.torch.calls import (
    Form,
    as_array,
    export_onnx,
    mapped,
    output_tensors,
    parameter_names,
    result_source,
    save_module,
    split_call,
)
from runtime.errors import InputError, ModelError, ModelSourceError
from runtime.model.graph import Array
from runtime.tuning.runners import OnnxRunner
from runtime.tuning.subject import Change, Feeds, Runner, Subject

_HALVES = "float16", "bfloat16"
_QUANTIZING = (
    "recipe = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}",
    "torch.ao.quantization.quantize_dynamic(model, recipe, inplace=True)",
)


def call_settings(form: Form) -> dict[str, Any]:
    """Return the runner's settings that depend on the calling thread, as they are now."""
    import torch

    grad = "inference" if torch.is_inference_mode_enabled() else "on" if torch.is_grad_enabled() else "off"
    autocast = str(torch.get_autocast_dtype("cpu")).removeprefix("torch.")
    return {
        "form": tuple(form),
        "threads": torch.get_num_threads(),
        "grad": grad,
        "autocast": autocast if torch.is_autocast_enabled("cpu") else None,
    }


def module_settings(module: Any) -> dict[str, Any]:
    """Return those that depend on the module, or raise ModelError if a child could not repeat its calls."""
    import torch

    from runtime.engines.torch.tree import type_name, why_whole

    parts, weights = list(module.modules()), list(module.parameters())
    if any("compiled" in why_whole(part) for part in parts):
        raise ModelError("it is compiled; tune it without torch.compile")
    if devices := {weight.device.type for weight in weights} - {"cpu"}:
        raise ModelError(f"it runs on {devices.pop()}, and only modules on the CPU are tuned")
    training = [part for part in parts if getattr(part, "training", False)]
    return {
        "is_training": bool(training),
        # Attention and recurrent layers hold their dropout as a number.
        "has_dropout": any(
            getattr(part, "p" if "Dropout" in type_name(part) else "dropout", 0) not in (0, None)
            and not isinstance(getattr(part, "dropout", 0), torch.nn.Module)
            for part in training
        ),
        "has_statistics": any(getattr(part, "running_mean", None) is not None for part in training),
        "is_half": any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights),
        "has_linear": any(type(part) is torch.nn.Linear for part in parts),
        "import_path": [os.path.abspath(folder) for folder in sys.path],  # noqa: PTH100
    }


def subject_of(module: Any, inputs: Any, folder: Path) -> Subject:
    """Describe a module, with the caller's threads and grad mode. The module is copied, and never called.

    A sample is a tensor or an array, a tuple of arguments, or a mapping of keywords.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(module, torch.nn.Module):
        raise ModelSourceError(
            f"tune takes a model's path or a torch.nn.Module, not a {type(module).__name__}"
        )
    from runtime.engines.torch.tree import type_name

    if inputs is None or isinstance(inputs, str | os.PathLike | Mapping):
        raise InputError("give a module a list of samples, each the tensor or the arguments of one call")
    name, file = type_name(module), folder / "module.pt"
    rows = (row[None] for row in inputs) if hasattr(inputs, "shape") else inputs
    calls = (split_call(module, *_arguments_of(module, sample)) for sample in rows)

    def feeds_of(call: tuple[Form, dict[str, Any]]) -> Feeds:
        if call[0] != form:
            raise InputError("the samples must differ only in the values and the sizes of their tensors")
        return {key: as_array(tensor) for key, tensor in call[1].items()}

    try:
        settings = module_settings(module)
        if (first := next(calls, None)) is None:
            raise InputError("there are no samples")
        form, tensors = first
        settings |= {**call_settings(form), "result": _result_of_a_copy(module, form, tensors)}
        with file.open("wb") as output:
            save_module(module, output)
        samples = map(feeds_of, itertools.chain([first], calls))
        return Subject(name, TorchRunner, file, settings).with_first_of(samples)
    except (InputError, ModelError) as error:
        raise type(error)(f"cannot tune {name}: {error}") from error


def _arguments_of(module: Any, sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A mapping that names none of `forward`'s parameters is its first argument, as features are."""
    import torch

    sample = mapped(lambda leaf: torch.tensor(leaf) if isinstance(leaf, np.ndarray) else leaf, sample)
    if not isinstance(sample, dict):
        return tuple(sample) if isinstance(sample, tuple | list) else (sample,), {}
    names = parameter_names(module)
    return ((sample,), {}) if names and sample.keys().isdisjoint(names) else ((), sample)


def _result_of_a_copy(module: Any, form: Form, tensors: Mapping[str, Any]) -> list[str]:
    import torch

    try:
        twin = copy.deepcopy(module)
    except RuntimeError:  # it holds a tensor with a history, as under `weight_norm`
        return ["return outputs[0] if len(outputs) == 1 else tuple(outputs)"]
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    args, kwargs = form.filled(tensors.values())
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            return result_source(twin(*args, **kwargs), form, tensors)
    except Exception as error:
        raise InputError(f"it fails on the first sample ({type(error).__name__}: {error})") from error


class TorchRunner(Runner):
    """Its settings are those of `call_settings` and `module_settings`, "result", "eval" and "float32"."""

    is_slow_to_start = True
    concatenate = "torch.cat"
    place_is = "first called"
    contiguous = "{}.contiguous()"

    def __init__(self, subject: Subject) -> None:
        import torch

        settings, self._torch = subject.settings, torch
        self.module = _loaded(subject)
        if settings.get("eval"):
            self.module.eval()
        self._form, self._threads = Form(*settings["form"]), settings["threads"]
        self._dtypes = {
            name: torch.float32 if settings.get("float32") and dtype in _HALVES else getattr(torch, dtype)
            for name, dtype in self._form.dtypes.items()
        }
        modes = {"on": nullcontext, "off": torch.no_grad, "inference": torch.inference_mode}
        self._grad_mode = modes[settings["grad"]]
        self._autocast: Any = nullcontext
        if settings["autocast"]:
            self._autocast = partial(torch.autocast, "cpu", getattr(torch, settings["autocast"]))
        self._is_random = settings["has_dropout"] and not settings.get("eval")

    def prepare(self, feeds: Feeds) -> list[Any]:
        arrays = {name: np.array(feeds[name], order="K") for name in self._dtypes}
        return [self._torch.from_numpy(arrays[name]).to(dtype) for name, dtype in self._dtypes.items()]

    def run(self, prepared: list[Any]) -> Any:
        torch = self._torch
        if torch.get_num_threads() != self._threads:  # other runners share the process
            torch.set_num_threads(self._threads)
        if self._is_random:  # so that two runners drop the same values, and their answers can be compared
            torch.default_generator.manual_seed(0)
        args, kwargs = self._form.filled(prepared)
        with self._grad_mode(), self._autocast():
            return self.module(*args, **kwargs), prepared

    def outputs(self, result: Any) -> dict[str, Array]:
        return {name: as_array(tensor) for name, tensor in output_tensors(*result).items()}

    @classmethod
    def changes(cls, subject: Subject) -> Iterator[Change]:
        settings = subject.settings
        yield from subject.thread_changes(settings["threads"], "torch.set_num_threads({})")
        if settings["grad"] != "inference":
            lines = ("model.forward = torch.inference_mode()(model.forward)",)
            yield Change("inference mode", "autograd", {"grad": "inference"}, lines)
        is_altered_by_eval = settings["has_dropout"] or settings["has_statistics"]
        if settings["is_training"]:
            effect = "turns dropout off" if settings["has_dropout"] else "uses the stored statistics"
            name = f"eval mode ({effect})" if is_altered_by_eval else "eval mode"
            yield Change(name, "mode", {"eval": True}, ("model.eval()",), is_lossy=is_altered_by_eval)
        if settings["is_half"] or settings["autocast"]:
            yield _to_float32(subject)
        else:
            if settings["has_linear"]:
                name = "PyTorch's dynamic quantization"
                yield Change(name, "quantization", lines=_QUANTIZING, is_lossy=True, make=_quantize)
            if find_spec("onnx") and find_spec("onnxruntime"):
                yield Change(
                    "export to onnxruntime",
                    "engine",
                    {"threads": min(settings["threads"], max(subject.thread_counts()))},
                    _export_lines(subject),
                    is_lossy=is_altered_by_eval,
                    make=partial(_export, _example_of(subject), _free_axes(subject)),
                    suffix=".onnx",
                    runner=OnnxRunner,
                )

    @classmethod
    def notes(cls, subject: Subject) -> list[str]:
        settings = subject.settings
        if not (settings["has_dropout"] or settings["has_statistics"]):
            return []
        effect = (
            "dropout makes its answers random" if settings["has_dropout"] else "each call alters its norms"
        )
        return [
            f"{subject.name} is in training mode, in which {effect}. To serve, it almost surely wants"
            " model.eval(). That alters the answers, so it counts as lossy here: add it, and tune again."
        ]


def _loaded(subject: Subject) -> Any:
    import torch

    sys.path += [folder for folder in subject.settings["import_path"] if folder not in sys.path]
    return torch.load(subject.model, weights_only=False)


def _to_float32(subject: Subject) -> Change:
    dtypes = Form(*subject.settings["form"]).dtypes
    lines = ["# Call the model outside torch.autocast."] if subject.settings["autocast"] else []
    lines += ["model.float()"] if subject.settings["is_half"] else []
    lines += [f"{name} = {name}.float()  # before each call" for name in dtypes if dtypes[name] in _HALVES]
    settings = {"float32": True, "autocast": None}
    return Change("float32", "precision", settings, tuple(lines), rounding_db=30, make=_widen)


def _widen(subject: Subject, path: Path) -> None:
    with path.open("wb") as file:
        save_module(_loaded(subject).float(), file)


def _quantize(subject: Subject, path: Path) -> None:
    import torch

    module = _loaded(subject)
    with warnings.catch_warnings(action="ignore"), path.open("wb") as file:
        exec("\n".join(_QUANTIZING), {"torch": torch, "model": module})  # the very lines that are pasted
        save_module(module, file)


def _free_axes(subject: Subject) -> list[int]:
    """The batch's, a sequence's, and any along which the samples differ. A fixed size runs faster."""
    first, axes = subject.samples[0], {0}
    if any(array.dtype.kind in "ib" or "mask" in name for name, array in first.items()):
        axes.add(1)
    for name, array in first.items():
        sizes = zip(*(sample[name].shape for sample in subject.samples), strict=False)
        axes |= {axis for axis, seen in enumerate(sizes) if len(set(seen)) > 1 and axis < array.ndim}
    return sorted(axes)


def _example_of(subject: Subject) -> list[str]:
    """Return expressions for the tensors of a call that can be traced. They show none of the user's data."""
    first, dtypes = subject.samples[0], Form(*subject.settings["form"]).dtypes
    return [
        f"torch.{'ones' if first[name].any() else 'zeros'}({first[name].shape}, dtype=torch.{dtype})"
        for name, dtype in dtypes.items()
    ]


def _export(example: list[str], free_axes: list[int], subject: Subject, path: Path) -> None:
    import torch

    args, kwargs = Form(*subject.settings["form"]).filled(eval(each, {"torch": torch}) for each in example)
    export_onnx(_loaded(subject), path, args, kwargs, free_axes=free_axes)


class _Source(str):
    """An expression, which shows in a container's `repr` without quotes."""

    __repr__ = str.__str__


def _export_lines(subject: Subject) -> tuple[str, ...]:
    """The module keeps its place in the program, and only its `forward` is replaced."""
    form = Form(*subject.settings["form"])
    args, kwargs = form.filled(map(_Source, _example_of(subject)))
    feeds = {name: _Source(f"{place}.numpy(force=True)") for name, place in form.places().items()}
    return (
        f"example = {args!r}, {kwargs!r}",
        f'optap.export_onnx(model, "{{model}}", *example, free_axes={_free_axes(subject)})  # once',
        f"def forward({', '.join(form.arguments)}, **_):",
        f"    feeds = {feeds!r}",
        "    outputs = [torch.from_numpy(output) for output in session.run(None, feeds)]",
        *(f"    {line}" for line in subject.settings["result"]),
        "model.forward = forward",
    )
