"""How onnxruntime and LiteRT run in a trial, what can be changed about each, and the lines that do it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from instrument import OptapError
from runtime.calibration import calibrate
from runtime.engines.inspection import physical_cores
from runtime.inputs.signature import Signature, signatures_of
from runtime.libraries import require_litert, require_onnxruntime
from runtime.model.graph import Array
from runtime.model.loading import load_model
from runtime.model.onnx_reader import all_graphs
from runtime.quantization.formats import format_of
from runtime.quantization.quantizing import quantize
from runtime.quantization.recipe import Recipe
from runtime.session import Session
from runtime.tuning.calling import mask_name
from runtime.tuning.subject import Change, Feeds, Runner, Subject

_SPINNING = "session.intra_op.allow_spinning"
_CPU = "CPUExecutionProvider"
_REMOTE = "AzureExecutionProvider"
_MAIN_OPTIONS = {
    "threads": ("intra_op_num_threads", ""),
    "inter_threads": ("inter_op_num_threads", ""),
    "optimization": ("graph_optimization_level", "GraphOptimizationLevel"),
    "execution_mode": ("execution_mode", "ExecutionMode"),
}
"""For each setting, its attribute of SessionOptions, and the enumeration whose member it names, if any."""
_OTHER_OPTIONS = "enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse", "use_deterministic_compute"
_ENTRIES = """intra_op.allow_spinning inter_op.allow_spinning force_spinning_stop dynamic_block_base
    set_denormal_as_zero disable_prepacking disable_quant_qdq intra_op_thread_affinities x64quantprecision
    model_external_initializers_file_folder_path"""
"""onnxruntime cannot list a session's entries. These bear on its speed, or on whether it loads."""
_WRITING_OPTIONS = ("optimized_model_filepath", "enable_profiling")
_WRITING_ENTRIES = ("ep.context_enable", "session.debug_layout_transformation")
_NO_XNNPACK = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
_CALIBRATION_SAMPLES = 64


class _FileRunner(Runner):
    """What the engines share whose model is a file that optap can read and quantize."""

    @classmethod
    def is_resizable(cls, subject: Subject, axis: int) -> bool:
        specs = _traits(subject).signatures[subject.settings.get("signature")].inputs
        is_free = [not spec.has_rank or spec.shape_signature[axis : axis + 1] == (-1,) for spec in specs]
        return any(is_free) if axis else all(is_free)

    @staticmethod
    def _quantizations(subject: Subject) -> Iterator[Change]:
        if not _traits(subject).is_quantizable:
            return
        made = "# Made by: optap quantize {source} --scheme dynamic --out {model}"
        yield Change("dynamic int8", "quantization", lines=(made,), is_lossy=True, make=_write_dynamic)
        if not mask_name(subject.samples):  # a transformer loses more to fixed ranges, and gains no more
            lines = (
                "# Made by: optap calibrate {source} --inputs SAMPLES --out ranges.bin",
                "#     and: optap quantize {source} --ranges ranges.bin --out {model}",
            )
            yield Change("int8", "quantization", lines=lines, is_lossy=True, make=_write_int8)


class OnnxRunner(_FileRunner):
    """Runs an InferenceSession."""

    SETTINGS = *_MAIN_OPTIONS, "spinning", "entries", "options", "providers", "outputs"

    def __init__(self, subject: Subject) -> None:
        ort = require_onnxruntime()
        settings, options = subject.settings, ort.SessionOptions()
        for name, value in settings.get("options", {}).items():
            if name not in _WRITING_OPTIONS:
                setattr(options, name, value)
        for key, value in _entries(subject).items():
            if key not in _WRITING_ENTRIES:
                options.add_session_config_entry(key, value)
        for key, (attribute, kind) in _MAIN_OPTIONS.items():
            if value := settings.get(key):
                setattr(options, attribute, getattr(getattr(ort, kind), value) if kind else value)
        providers = settings.get("providers") or [_CPU]
        self._session = ort.InferenceSession(subject.model, options, providers=providers, enable_fallback=0)
        self._wanted = settings.get("outputs")
        self._taken = {
            x.name for x in (*self._session.get_inputs(), *self._session.get_overridable_initializers())
        }

    @staticmethod
    def settings_of(session: Any) -> dict[str, Any]:
        """Return the settings with which this runner repeats a program's InferenceSession."""
        options, provider_options = session.get_session_options(), session.get_provider_options()
        settings: dict[str, Any] = {"entries": {}}
        for key, (attribute, kind) in _MAIN_OPTIONS.items():
            settings[key] = getattr(options, attribute).name if kind else getattr(options, attribute)
        for entry in (f"session.{name}" for name in _ENTRIES.split()):
            with suppress(RuntimeError):  # it has no such entry
                settings["entries"][entry] = options.get_session_config_entry(entry)
        given, defaults = {name: getattr(options, name) for name in _OTHER_OPTIONS}, type(options)()
        settings["options"] = {name: x for name, x in given.items() if x != getattr(defaults, name)}
        settings["providers"] = [
            (name, provider_options[name]) if provider_options.get(name) else name
            for name in session.get_providers()
        ]
        return settings

    def prepare(self, feeds: Feeds) -> Any:
        """An export leaves out the inputs that the model never reads."""
        return {name: x for name, x in feeds.items() if name in self._taken}

    def run(self, prepared: Any) -> Any:
        return self._session.run(self._wanted, prepared)

    def outputs(self, result: Any) -> dict[str, Array]:
        names = self._wanted or [output.name for output in self._session.get_outputs()]
        return {name: _as_array(value) for name, value in zip(names, result, strict=True)}

    @classmethod
    def changes(cls, subject: Subject) -> Iterator[Change]:
        ort = require_onnxruntime()
        settings = subject.settings
        threads = settings.get("threads", 0)
        yield from subject.thread_changes(threads or physical_cores())
        if threads != 1:
            spins = _entries(subject).get(_SPINNING) != "0"
            yield Change("no spinning" if spins else "spinning", "spinning", {"spinning": not spins})
        is_full = settings.get("optimization", "ORT_ENABLE_ALL") == "ORT_ENABLE_ALL"
        level = "extended" if is_full else "all"  # the layouts of the highest level slow some models down
        yield Change(
            f"optimization level {level}", "optimization", {"optimization": f"ORT_ENABLE_{level.upper()}"}
        )
        if settings.get("execution_mode") == "ORT_PARALLEL":
            yield Change("sequential execution", "execution", {"execution_mode": "ORT_SEQUENTIAL"})
        first = (settings.get("providers") or [_CPU])[0]
        for name in ort.get_available_providers():
            if name not in (_REMOTE, first if isinstance(first, str) else first[0]):
                yield Change(name, "provider", {"providers": list(dict.fromkeys([name, _CPU]))})
        if _traits(subject).has_half_precision:
            yield Change("float32", "precision", rounding_db=30, make=_write_as_float32)
        yield from cls._quantizations(subject)

    @classmethod
    def lines(cls, subject: Subject, changes: Iterable[Change]) -> list[str]:
        """The options are given whole, so that they can take the place of the program's own."""
        settings, lines = subject.settings, ["options = onnxruntime.SessionOptions()"]
        for key, (attribute, kind) in _MAIN_OPTIONS.items():
            if value := settings.get(key):
                source = f"onnxruntime.{kind}.{value}" if kind else value
                lines.append(f"options.{attribute} = {source}")
        lines += [f"options.{name} = {value!r}" for name, value in settings.get("options", {}).items()]
        lines += [f"options.add_session_config_entry{entry!r}" for entry in _entries(subject).items()]
        providers = f", providers={settings['providers']!r}" if settings.get("providers") else ""
        model = repr(subject.path) if subject.path else "model"
        lines.append(f"session = onnxruntime.InferenceSession({model}, options{providers})")
        return [*super().lines(subject, changes), *lines]


class LiteRTRunner(_FileRunner):
    """Runs an Interpreter: sets the inputs, invokes it, and gets the outputs."""

    SETTINGS = "threads", "resolver", "delegates", "signature"
    before_batch = ("# For each new size of batch, call resize_tensor_input and then allocate_tensors.",)

    def __init__(self, subject: Subject) -> None:
        litert = require_litert("interpreter")
        settings = subject.settings
        self._interpreter = interpreter = litert.Interpreter(
            model_content=subject.model.read_bytes(),
            num_threads=settings.get("threads"),
            experimental_op_resolver_type=litert.OpResolverType[settings.get("resolver", "AUTO")],
            experimental_delegates=[litert.load_delegate(*pair) for pair in settings.get("delegates", ())],
        )
        interpreter.allocate_tensors()
        key = settings.get("signature")
        self._signature = None if key is None else interpreter.get_signature_runner(key)
        if self._signature:
            self._results = self._signature.get_output_details()
        else:
            self._results = {detail["name"]: detail for detail in interpreter.get_output_details()}
        self._inputs = {detail["name"]: detail for detail in interpreter.get_input_details()}
        self._shapes = [tuple(detail["shape"]) for detail in self._inputs.values()]

    def prepare(self, feeds: Feeds) -> Any:
        if self._signature:
            return feeds
        # Quantizing may rename an input, and then its position tells which it is.
        arrays = [feeds[name] for name in (self._inputs if self._inputs.keys() == feeds.keys() else feeds)]
        indexes = [detail["index"] for detail in self._inputs.values()]
        return list(zip(indexes, arrays, strict=True)), [x.shape for x in arrays]

    def run(self, prepared: Any) -> Any:
        if self._signature:
            return self._signature(**prepared)
        interpreter, (inputs, shapes) = self._interpreter, prepared
        if shapes != self._shapes:
            for index, x in inputs:
                interpreter.resize_tensor_input(index, x.shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for index, x in inputs:
            interpreter.set_tensor(index, x)
        interpreter.invoke()
        return {name: interpreter.get_tensor(detail["index"]) for name, detail in self._results.items()}

    def outputs(self, result: Any) -> dict[str, Array]:
        real = {}
        for name, detail in self._results.items():
            scale, zero_point = detail["quantization"]
            real[name] = (result[name].astype(np.float32) - zero_point) * scale if scale else result[name]
        return real

    @classmethod
    def changes(cls, subject: Subject) -> Iterator[Change]:
        settings = subject.settings
        yield from subject.thread_changes(settings.get("threads") or 1)
        if settings.get("resolver", "AUTO") in ("AUTO", "BUILTIN"):
            yield Change("no XNNPACK", "delegate", {"resolver": _NO_XNNPACK})
        else:
            yield Change("XNNPACK", "delegate", {"resolver": "AUTO"})
        if settings.get("delegates"):
            yield Change("XNNPACK alone", "delegate", {"resolver": "AUTO", "delegates": []})
        yield from cls._quantizations(subject)

    @classmethod
    def lines(cls, subject: Subject, changes: Iterable[Change]) -> list[str]:
        settings = subject.settings
        arguments = [f"model_path={subject.path!r}" if subject.path else "model_content=model"]
        if settings.get("threads"):
            arguments.append(f"num_threads={settings['threads']}")
        if settings.get("resolver", "AUTO") != "AUTO":
            arguments.append(f"experimental_op_resolver_type=OpResolverType.{settings['resolver']}")
        if loads := [f"load_delegate{tuple(pair)!r}" for pair in settings.get("delegates", ())]:
            arguments.append(f"experimental_delegates=[{', '.join(loads)}]")
        return [*super().lines(subject, changes), f"interpreter = Interpreter({', '.join(arguments)})"]


def _entries(subject: Subject) -> dict[str, str]:
    settings = subject.settings
    spinning = {_SPINNING: str(int(settings["spinning"]))} if "spinning" in settings else {}
    return {**settings.get("entries", {}), **spinning}


def _as_array(value: Any) -> Array:
    """A classifier of scikit-learn's gives a list of maps from class to score."""
    is_maps = isinstance(value, list) and all(isinstance(row, dict) for row in value)
    return np.asarray([list(row.values()) for row in value] if is_maps else value)


class _Traits(NamedTuple):
    """What a model's file says about the changes that apply."""

    signatures: dict[str | None, Signature]
    has_half_precision: bool
    is_quantizable: bool


def _traits(subject: Subject) -> _Traits:
    return _read_traits(subject.model, subject.model.stat().st_mtime_ns)


@lru_cache(maxsize=32)
def _read_traits(path: Path, modified_ns: int) -> _Traits:
    """The search asks after each of its steps, and a large file takes a second to read."""
    model = load_model(path)
    has_half = any(tensor.element_type == "float16" for graph in model.subgraphs for tensor in graph.tensors)
    try:
        format_of(model).check("int8", True)
    except OptapError:  # it is quantized already, or cannot be
        return _Traits(signatures_of(model), has_half, False)
    return _Traits(signatures_of(model), has_half, True)


def _write_dynamic(subject: Subject, out: Path) -> None:
    """The trial itself shows whether the file is sound, so the quantizer's slower checks are left out."""
    out.write_bytes(format_of(load_model(subject.model)).quantize(Recipe("dynamic", {})).content)


def _write_int8(subject: Subject, out: Path) -> None:
    ranges, key = out.with_suffix(".ranges"), subject.settings.get("signature")
    with Session(subject.model) as session:
        specs = session.signature(key).inputs
        samples = [
            [feeds[spec.name if spec.name in feeds else spec.tensor_name] for spec in specs]
            for feeds in subject.samples[:_CALIBRATION_SAMPLES]
        ]
        calibrate(session, samples, ranges, signature=key)
    quantize(subject.model, ranges, out)


def _write_as_float32(subject: Subject, out: Path) -> None:
    """Widen an ONNX model's half-precision tensors, but for the inputs and outputs that callers rely on."""
    import onnx

    half, single = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    model = onnx.load(subject.model)
    for graph in all_graphs(model.graph):
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
            if tensor.data_type == half:
                values = onnx.numpy_helper.to_array(tensor).astype(np.float32)
                tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        for attribute in attributes:
            if attribute.name in ("to", "dtype") and attribute.i == half:
                attribute.i = single
        del graph.value_info[:]
        for value in () if graph is model.graph else (*graph.input, *graph.output):
            if value.type.tensor_type.elem_type == half:
                value.type.tensor_type.elem_type = single
    inputs, outputs = (
        [value.name for value in values if value.type.tensor_type.elem_type == half]
        for values in (model.graph.input, model.graph.output)
    )
    inner = {name: f"{name}/float32" for name in (*inputs, *outputs)}
    for node in (node for graph in all_graphs(model.graph) for node in graph.node):
        for names in (node.input, node.output):
            names[:] = [inner.get(name, name) for name in names]
    for name in inputs:
        model.graph.node.insert(0, onnx.helper.make_node("Cast", [name], [inner[name]], to=single))
    model.graph.node.extend(onnx.helper.make_node("Cast", [inner[name]], [name], to=half) for name in outputs)
    onnx.save(model, out)
