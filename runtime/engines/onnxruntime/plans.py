"""The plans that are one call into onnxruntime, and the optimised graph from which twins are built."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from instrument import EventType, Probe, TensorGroup
from runtime.config.settings import Config
from runtime.engines.answers import is_random
from runtime.engines.onnxruntime.dataflow import names_read, with_quantization
from runtime.engines.onnxruntime.opener import WEIGHTS_FILE, Opener
from runtime.engines.onnxruntime.recorder import KernelTimer, Overriding
from runtime.engines.onnxruntime.steps import TapeReader
from runtime.model.describing import taps_of
from runtime.model.graph import Array, OnnxFile, OnnxModel, Operator, Subgraph, boxed
from runtime.model.onnx_reader import densify, stored_tensors
from runtime.plans import Inputs, WholeModel, WholeModelPlan

_OPERATOR = int(EventType.OPERATOR_INVOKE_EVENT)
_SHAPE = attrgetter("shape")
_FLOAT_TYPES = {"tensor(float)": "float32", "tensor(float16)": "float16", "tensor(double)": "float64"}


def feeds_of(subgraph: Subgraph, inputs: Sequence[Array]) -> dict[str, Any]:
    """The inputs by name, as onnxruntime takes them."""
    feeds: dict[str, Any] = dict(inputs.weights) if isinstance(inputs, Overriding) else {}
    for index, array in zip(subgraph.inputs, inputs, strict=True):
        tensor = subgraph.tensors[index]
        if tensor.element_type == "unknown":  # a sequence, a map or an optional
            feeds[tensor.name] = array.item()
        else:  # it misreads text that comes as bytes
            feeds[tensor.name] = np.char.decode(array) if array.dtype.kind == "S" else array
    return feeds


def as_array(value: Any) -> Array:
    return value if isinstance(value, np.ndarray) else boxed(value)


class SessionModel(WholeModel):
    """It serves any number of threads at once."""

    def __init__(self, session: Any, subgraph: Subgraph) -> None:
        self.output_names = [output.name for output in session.get_outputs()]
        self._session = session
        self._subgraph = subgraph

    def run(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]:
        feeds = feeds_of(self._subgraph, inputs)
        return list(map(as_array, self._session.run(self.output_names, feeds)))


class ServingPlan(WholeModelPlan):
    """One call into one InferenceSession, whose kernels are clocked if the probe wants operators."""

    is_thread_safe = True

    def __init__(self, session: Any, subgraph: Subgraph, reader: TapeReader) -> None:
        super().__init__(SessionModel(session, subgraph))
        self._session, self._reader = session, reader
        self._has_opaque_inputs = any(subgraph.tensors[i].element_type == "unknown" for i in subgraph.inputs)
        self._timer: KernelTimer | None = None

    def start_timing(self) -> KernelTimer:
        """Return its timer. The first call puts the clock into onnxruntime, or raises PlanError."""
        self._timer = self._timer or KernelTimer(self._session, self._reader)
        return self._timer

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
        """The engine names this plan for operators only if there is a clock."""
        if probe is None or not probe.wants & _OPERATOR:
            return super().run(request, probe)
        timer = self._timer or self.start_timing()
        if timer.plan_suffix:
            probe.set_plan(probe.plan + timer.plan_suffix, cold=probe.cold)
        shapes = None if self._has_opaque_inputs else tuple(map(_SHAPE, request[1]))
        outputs: list[Array] = probe.record(timer, shapes, super().run, request, None)
        return outputs

    def providers_in(self, request: Inputs) -> dict[tuple[int, int], str]:
        """Run the request unobserved, and return the provider of each operator that it reaches."""
        steps = self.start_timing().steps_of(lambda: self.whole.run(*request))
        return {(step.subgraph, step.index): step.operator.backend for step in steps if step.operator}


def weighted_operators(source: Subgraph) -> list[Operator]:
    """The products of an activation and stored weights, which are what int8 is for."""

    def is_stored(tensor: int) -> bool:
        producer = source.producers.get(tensor)
        if producer and producer.type in ("Identity", "Transpose"):  # as PyTorch exports shared weights
            return is_stored(producer.inputs[0])
        return producer.type == "Constant" if producer else tensor not in source.inputs

    return [
        operator
        for operator in source.operators
        if operator.type in ("MatMul", "Conv", "Gemm")
        and not is_stored(operator.inputs[0])
        and all(map(is_stored, operator.inputs[1:]))
    ]


class TappedPlan(WholeModelPlan):
    """Taps what survives onnxruntime's fusions, and what int8 needs: more would change the rounding.

    If even that changes the kernels, the plan cannot give the answer, and so it taps every float tensor.
    """

    is_thread_safe = True

    def __init__(self, opener: Opener, model: OnnxModel) -> None:
        source = with_quantization(model)
        session, has_same_kernels = _open_tapped(opener, model.file, source)
        self.gives_answer = has_same_kernels and not any(_may_be_random(op) for _, op in model.operators())
        whole = SessionModel(session, source)
        super().__init__(whole)
        self._answers = len(source.outputs)

        floats = {o.name: _FLOAT_TYPES[o.type] for o in session.get_outputs() if o.type in _FLOAT_TYPES}
        tensors = [replace(t, element_type=floats.get(t.name, t.element_type)) for t in source.tensors]
        infos = taps_of(
            replace(source, tensors=tensors), _with_outer_reads(model), with_inputs=True
        ).group.tensors
        names = [*(tensors[i].name for i in source.inputs), *whole.output_names]
        places = {name: place for place, name in enumerate(names)}
        tapped = [info for info in infos if info.name in places]
        ids = {info.id for info in tapped}
        sources: dict[object, tuple[object, ...]] = {}
        for info in infos:  # so that a NaN can be followed through the tensors that a fusion hides
            through = ((read,) if read in ids else sources.get(read, ()) for read in info.reads)
            sources[info.id] = tuple(dict.fromkeys(read for reads in through for read in reads))
        self._group = TensorGroup([replace(info, reads=sources[info.id]) for info in tapped])
        self._places = [places[info.name] for info in tapped]

    def run(self, request: Inputs, probe: Probe | None) -> list[Array]:
        outputs = super().run(request, probe)
        if probe and probe.wants & EventType.TENSOR_EVENT:
            self._publish(probe, [*request[1], *outputs])
        return outputs[: self._answers]

    def run_if_accepted(self, request: Inputs, probe: Probe, accepts: Callable[[list[Array]], bool]) -> None:
        if accepts((outputs := super().run(request, None))[: self._answers]):
            self._publish(probe, [*request[1], *outputs])

    def _publish(self, probe: Probe, arrays: Sequence[Array]) -> None:
        probe.tensors(self._group, [arrays[place] for place in self._places])


def float_tensors(
    config: Config, model: OnnxModel, inputs: Sequence[Array], *, is_fused: bool
) -> dict[str, Array]:
    """Return every float tensor and weight of a run, which undoes fusions, or those that survive them."""
    source, opener = model.subgraphs[0], Opener(config)
    wanted = [i for i in range(len(source.tensors)) if i not in source.inputs]
    if is_fused:
        with optimised_model(opener, model.file) as plain:
            surviving = {name for node in plain.proto.graph.node for name in node.output}
        wanted = [i for i in wanted if source.tensors[i].name in surviving]
    whole = SessionModel(opener.open(model.file, addition=_as_outputs(source, wanted)), source)
    return feeds_of(source, inputs) | dict(zip(whole.output_names, whole.run(0, inputs), strict=True))


def _with_outer_reads(model: OnnxModel) -> list[Operator]:
    """Return the main graph's nodes. Their inputs include what their branches read from outside."""
    source = model.subgraphs[0]
    places = {tensor.name: index for index, tensor in enumerate(source.tensors)}
    return [
        replace(op, inputs=tuple(places[name] for name in names_read(model, source, op) if name in places))
        for op in source.operators
    ]


def _open_tapped(opener: Opener, file: OnnxFile, source: Subgraph) -> tuple[Any, bool]:
    """Return the session, and whether its optimised graph is the same as the serving session's."""
    computed = [i for operator in source.operators if operator.type != "Constant" for i in operator.outputs]
    if not opener.is_on_cpu:  # other providers do not tell what they fuse
        return opener.open(file, addition=_as_outputs(source, computed)), False
    with optimised_model(opener, file) as plain:
        surviving = {name for node in plain.proto.graph.node for name in node.output}
        fingerprint = plain.fingerprint()
    del plain  # its session holds a copy of the weights
    needed = {i for op in weighted_operators(source) for i in (op.inputs[0], *op.outputs)}
    quantized = {i for i in computed if source.tensors[i].quantization}
    # The CPU computes float16 in float32 under other names, which hides tensors that no fusion removed.
    needed |= quantized | {i for i in computed if source.tensors[i].element_type == "float16"}
    wanted = [i for i in computed if i in needed or source.tensors[i].name in surviving]
    with optimised_model(opener, file, _as_outputs(source, wanted)) as tapped:
        has_same_kernels = tapped.fingerprint() == fingerprint
        # Tapping the floats between integer operators would turn those into float ones.
        if has_same_kernels or quantized or wanted == computed:
            return tapped.session, has_same_kernels
    del tapped
    return opener.open(file, addition=_as_outputs(source, computed)), False  # it cannot answer anyway


def _as_outputs(source: Subgraph, tensors: list[int]) -> bytes:
    """Return a ModelProto that makes outputs of those of these tensors that are quantized or may be float."""
    import onnx

    types = *_FLOAT_TYPES.values(), "unknown"
    reals = [i for i in tensors if source.tensors[i].element_type in types or source.tensors[i].quantization]
    extra = [onnx.ValueInfoProto(name=source.tensors[i].name) for i in reals if i not in source.outputs]
    return bytes(onnx.ModelProto(graph=onnx.GraphProto(output=extra)).SerializeToString())


def _may_be_random(operator: Operator) -> bool:
    """Each session has its own generators. A node of a type outside the standard may hide one."""
    from onnx import defs

    return is_random(operator) or not defs.has(operator.type)


class Optimised(NamedTuple):
    """A session, with the graph that it runs."""

    session: Any
    proto: Any
    folder: Path
    """The temporary folder that holds the graph's weights."""

    def fingerprint(self) -> list[bytes]:
        """Return what is equal for two sessions only if they run the same kernels on the same weights."""
        graph = type(self.proto.graph)()
        graph.CopyFrom(self.proto.graph)
        for tensor in stored_tensors(graph):
            place = {entry.key: entry.value for entry in tensor.external_data}
            # onnxruntime may leave the weights of the user's own data files where they are.
            if place.get("location") == WEIGHTS_FILE:
                with (self.folder / WEIGHTS_FILE).open("rb") as file:
                    file.seek(int(place.get("offset", 0)))
                    tensor.raw_data = hashlib.sha256(file.read(int(place.get("length", -1)))).digest()
                tensor.ClearField("external_data")
        for node in graph.node:
            node.ClearField("name")
            node.attribute.sort(key=lambda attribute: attribute.name)
        return sorted(part.SerializeToString() for part in (*graph.node, *graph.initializer))


@contextmanager
def optimised_model(opener: Opener, file: OnnxFile, addition: bytes = b"") -> Iterator[Optimised]:
    """Open a session that saves its graph. The session may be kept after the `with` block."""
    import onnx

    with tempfile.TemporaryDirectory(prefix="optap-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "optimised.onnx")
        session = opener.open(file, addition=addition, save_optimised_as=path)
        proto = onnx.load(path, load_external_data=False)
        densify(proto.graph, path.parent)
        yield Optimised(session, proto, path.parent)
