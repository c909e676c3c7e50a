"""What quantizing needs to know of a LiteRT model."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from instrument import TensorKey
from runtime.engines.litert.engine import LiteRtEngine
from runtime.model.graph import ABSENT, Model, Operator, Subgraph, Tensor
from runtime.model.loading import ModelSource, load_model
from runtime.model.shipping import write_replacement
from runtime.model.tflite_writer import write_tflite
from runtime.quantization.litert.editing import tidied
from runtime.quantization.litert.float_passes import fused, with_dense_layers, with_shifted_biases
from runtime.quantization.litert.kernels import has_kernel
from runtime.quantization.litert.plan import planned
from runtime.quantization.litert.rewriting import IntegerRewriter, has_weights, with_small_weights
from runtime.quantization.recipe import (
    SCHEMES_WITH_RANGES,
    IntegerShare,
    OperatorId,
    QuantizationError,
    Quantized,
    Recipe,
    listed,
    ranges_by_name,
    uniquely_named,
)
from runtime.session import Session, served_model

_UNCOUNTED = ("QUANTIZE", "DEQUANTIZE", "STABLEHLO_COMPOSITE", "IF", "WHILE", "CALL_ONCE")
"""These only convert, or hand their work to operators that are counted."""

_WIDENED = "Weight scales were widened so that the biases fit, in {}."
_MASKING = "An attention mask does not fit an integer scale, so float was kept for {}."
_UNFIT = "Values too near to zero or to infinity do not fit the integer kernel, so float was kept for {}."
_UNRECORDED = "No ranges were recorded inside {}, so float was kept there."
_BLANK = "An input of {} was zero throughout calibration, so its scale is a guess."


@dataclass
class LiteRTFormat:
    model: Model

    def check(self, scheme: str, float_io: bool) -> None:
        """Raise unless the model can be quantized in this way."""
        for tensor in (tensor for graph in self.model.subgraphs for tensor in graph.tensors):
            if tensor.is_quantized:
                raise QuantizationError(
                    f"{self.model.name} is already quantized ({tensor.name!r} is {tensor.element_type});"
                    " give its float original"
                )

    def quantize(self, recipe: Recipe) -> Quantized:
        model, hosts = fused(with_shifted_biases(self._prepared, recipe.bias_shifts))
        scheme = recipe.scheme
        has_ranges = scheme in SCHEMES_WITH_RANGES
        unrecorded = _unrecorded_bodies(model, recipe.ranges) if has_ranges else {}
        recorded = tuple(graph for graph in self._prepared.subgraphs if graph.index not in unrecorded)
        ranges = ranges_by_name(replace(model, subgraphs=recorded), recipe.ranges) if has_ranges else {}
        kept_ids = {hosts.get(id, id) for id in recipe.keep_float}
        noted: dict[str, list[OperatorId]] = {_WIDENED: [], _MASKING: [], _UNFIT: [], _BLANK: []}
        subgraphs = []
        for graph in model.subgraphs:
            graph = with_small_weights(graph, _with_weights(graph, scheme, kept_ids), scheme)
            if has_ranges and graph.index not in unrecorded:
                # What IF and WHILE hand to a subgraph, and take back, is float.
                float_io = recipe.float_io or graph.index not in model.entry_subgraphs
                kept = {op for op in graph.operators if (graph.index, op.index) in kept_ids}
                plan = planned(graph, ranges, scheme, kept, float_io)
                rewriter = IntegerRewriter(graph, plan, scheme)
                graph = rewriter.rewritten(float_io)
                findings = rewriter.widened, plan.masking, plan.unfit, plan.blank
                for note, operators in zip(noted, findings, strict=True):
                    noted[note] += [(graph.index, operator.index) for operator in operators]
            subgraphs.append(graph)
        noted[_UNRECORDED] = [caller for callers in unrecorded.values() for caller in callers]
        notes = tuple(note.format(listed(ids)) for note, ids in noted.items() if ids)
        return Quantized(write_replacement(tidied(model, subgraphs, self.model), self.model), notes)

    def quantizable_ids(self, scheme: str) -> list[OperatorId]:
        """Return the operators that the scheme changes. Of those fused into one, only one is listed."""
        return list(_changed_by(fused(self._prepared)[0], scheme))

    def quantizable_indexes(self) -> set[int]:
        """Return the indexes with which `keep_float` may change something."""
        model, hosts = fused(self._prepared)
        changed = {*_changed_by(model, "int8"), *_changed_by(model, "weight-only")}
        return {index for (_, index), host in hosts.items() if host in changed}

    def integer_share(self, content: bytes) -> IntegerShare:
        """An operator is integer if it reads a quantized tensor, or touches no float one."""
        model = load_model(content)
        verdicts = []
        for subgraph, operator in model.operators():
            if operator.type not in _UNCOUNTED:
                tensors = [subgraph.tensors[i] for i in operator.inputs + operator.outputs if i != ABSENT]
                verdicts.append(any(t.quantization for t in tensors) or not any(map(_is_float, tensors)))
        weights = {
            id(tensor.buffer): (tensor.buffer.size, not _is_float(tensor))
            for subgraph in model.subgraphs
            for tensor in subgraph.tensors
            if tensor.buffer is not None and (tensor.quantization or _is_float(tensor))
        }.values()
        return IntegerShare(
            operators=len(verdicts),
            integer_operators=sum(verdicts),
            weight_bytes=sum(size for size, _ in weights),
            integer_weight_bytes=sum(size for size, is_integer in weights if is_integer),
        )

    def source(self) -> ModelSource:
        """Return what a Session, or another process, should open to get this model."""
        return tflite_bytes(self.model)

    def size_bytes(self) -> int:
        return len(tflite_bytes(self.model))

    @cached_property
    def _prepared(self) -> Model:
        return with_dense_layers(uniquely_named(with_constants_folded(self.model)))


def tflite_bytes(model: Model) -> bytes:
    return model.content if isinstance(model.content, bytes) else write_tflite(model)


def with_constants_folded(model: Model) -> Model:
    """Return the graph as it is served and recorded, in which float16 weights are float32 constants."""
    with Session(tflite_bytes(model)) as session:
        (engine,) = served_model(session).current().package.engines
        assert isinstance(engine, LiteRtEngine)
        folded = engine.folded
    return replace(model, subgraphs=tuple(map(_without_unread_weights, folded.subgraphs)), content=None)


def _unrecorded_bodies(model: Model, keys: Collection[TensorKey]) -> dict[int, list[OperatorId]]:
    """Return the subgraphs without ranges that no choice of inputs would record, each with its callers."""
    expected = {key.subgraph for key in keys} | {*model.entry_subgraphs}
    callers = [operator for index in expected for operator in model.subgraphs[index].operators]
    expected.update(model.subgraphs_under(callers, through=("IF", "WHILE")))
    bodies: dict[int, list[OperatorId]] = {g.index: [] for g in model.subgraphs if g.index not in expected}
    for graph, operator in model.operators():
        for index in bodies.keys() & operator.called_subgraphs if operator.type != "CALL_ONCE" else ():
            bodies[index].append((graph.index, operator.index))
    return bodies


def _changed_by(model: Model, scheme: str) -> Iterator[OperatorId]:
    for graph in model.subgraphs:
        with_weights = _with_weights(graph, scheme, ())
        for op in graph.operators:
            if op in with_weights or (scheme in SCHEMES_WITH_RANGES and has_kernel(graph, op, scheme)):
                yield graph.index, op.index


def _with_weights(graph: Subgraph, scheme: str, kept: Collection[OperatorId]) -> set[Operator]:
    """Return the operators whose weights shrink while their results stay float."""
    return {
        operator
        for operator in graph.operators
        if scheme not in SCHEMES_WITH_RANGES or operator.type == "EMBEDDING_LOOKUP"
        if (graph.index, operator.index) not in kept and has_weights(graph, operator, scheme)
    }


def _without_unread_weights(subgraph: Subgraph) -> Subgraph:
    used = {*subgraph.consumers, *subgraph.outputs}
    tensors = tuple(
        Tensor(tensor.name, "float32", ()) if tensor.is_constant and index not in used else tensor
        for index, tensor in enumerate(subgraph.tensors)
    )
    return replace(subgraph, tensors=tensors)


def _is_float(tensor: Tensor) -> bool:
    return "float" in tensor.element_type
