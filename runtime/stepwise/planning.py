"""Plans a model: which backend runs which operator, what is constant, and what is compiled together.

A partitioner cuts a subgraph into those groups of operators, in an order that can be run.
"""

from __future__ import annotations

import difflib
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from instrument import UsageError
from runtime.config.keys import TYPE_KEY_PREFIX
from runtime.config.operator_names import ONERT_OPERATIONS, normalised_type, pin_keys
from runtime.config.settings import Config
from runtime.errors import ModelError
from runtime.model.flatbuffer import circle_dialect, tflite_dialect
from runtime.model.graph import ABSENT, Model, Operator, Subgraph, Tensor
from runtime.model.region import Region
from runtime.model.state import RESOURCE_OPERATORS, has_side_effects
from runtime.stepwise.backend import Backend

HOST_OPERATORS = RESOURCE_OPERATORS | {"IF", "WHILE"}
"""The runtime runs these itself, because they reach across kernels."""

OperatorKey = tuple[int, int]
"""The index of a subgraph and of an operator in it."""

Placement = dict[OperatorKey, Backend]
"""Each operator's backend. Control flow and variables have none: the engine or the runtime runs them."""

Candidates = dict[OperatorKey, list[Backend]]
Partitioner = Callable[[Subgraph, Placement], list[list[Operator]]]


def find_candidates(
    model: Model, backends: Sequence[Backend], pinned: Mapping[str, Backend], config: Config, *, all: bool
) -> Candidates:
    """Map each operator to its pinned backend, or else to the first (or `all`) that support it."""
    candidates: Candidates = {}
    unmet: dict[str, None] = {}
    for subgraph, operator in model.operators():
        if operator.type in HOST_OPERATORS:
            continue
        region = Region.around(model, subgraph, [operator])
        pin = config.op_backend_map.get(operator.index) if subgraph.index == 0 else None
        if config.op_backend_types:
            keys = pin_keys(operator.type, is_custom=operator.is_custom)
            pin = pin or next(filter(None, map(config.op_backend_types.get, keys)), None)
        found = [
            pinned[name] for name in (pin, config.op_backend_all) if name and pinned[name].supports(region)
        ]
        if pin and pinned[pin] not in found:
            unmet[f"{pin} cannot run {operator.type}"] = None
        del found[1:]
        for backend in () if found else backends:
            if backend.supports(region):
                found.append(backend)
                if not all:
                    break
        candidates[subgraph.index, operator.index] = found
    for problem in unmet:
        warnings.warn(f"{problem} in {model.name}, so it goes to another backend", stacklevel=2)
    return candidates


def refuse_unsupported(model: Model, candidates: Candidates, backends: Sequence[Backend]) -> None:
    """Raise a ModelError that names the operators without a candidate, if there are any."""
    lacking = [op for s, op in model.operators() if candidates.get((s.index, op.index)) == []]
    missing = dict.fromkeys((operator.type, operator.is_custom) for operator in lacking)
    needs, advice = [], ""
    for is_custom, noun in ((False, "operator"), (True, "custom operator")):
        if types := [type for type, custom in missing if custom == is_custom]:
            needs.append(f"the {noun}{'s' * (len(types) > 1)} {', '.join(types)}")
            advice = "; BackendRegistry.register_kernel takes a kernel of your own" * is_custom
    tried = ", ".join(backend.name for backend in backends)
    if needs:
        lack = f"{' and '.join(needs)}, which no backend has (tried {tried})"
        raise ModelError(f"{model.name} needs {lack}{advice}")


def check_pins(config: Config, model: Model) -> None:
    """Refuse a misspelt operator type, and warn of an index that matches nothing."""
    if unknown := [i for i in config.op_backend_map if i >= len(model.subgraphs[0].operators)]:
        warnings.warn(f"OP_BACKEND_MAP names operator {unknown[0]}, which the model lacks", stacklevel=2)
    if config.op_backend_types:
        types = dict.fromkeys(operator.type for _, operator in model.operators())
        known = set(map(normalised_type, (*types, *ONERT_OPERATIONS)))
        if not config.op_backend_types.keys() <= known:
            for dialect in (tflite_dialect(), circle_dialect()):
                known.update(map(normalised_type, dialect.names("BuiltinOperator").values()))
        for type in config.op_backend_types.keys() - known:
            advice = f"{model.name} has {', '.join(types)}"
            if close := difflib.get_close_matches(type, [*known, "ALLOPS", "MAP"], 1):
                advice = f"did you mean {TYPE_KEY_PREFIX}{close[0]}?"
            raise UsageError(f"{TYPE_KEY_PREFIX}{type} names no operator type; {advice}")


def initializer_subgraphs(model: Model) -> list[int]:
    """Return the subgraphs that CALL_ONCE runs. A plan runs them when it is built."""
    return list({op.called_subgraphs[0]: None for _, op in model.operators() if op.type == "CALL_ONCE"})


def fold_constants(model: Model, placement: Placement) -> Model:
    """Return the model with constant operators replaced by their results. No index changes."""
    subgraphs = tuple(_fold(model, subgraph, placement) for subgraph in model.subgraphs)
    return replace(model, subgraphs=subgraphs)


def _fold(model: Model, subgraph: Subgraph, placement: Placement) -> Subgraph:
    tensors = list(subgraph.tensors)
    kept = []
    for operator in subgraph.operators:
        is_constant = all(tensors[i].is_constant for i in operator.inputs if i != ABSENT)
        is_foldable = is_constant and all(tensors[i].dtype is not None for i in operator.outputs)
        if not is_foldable or has_side_effects(operator):
            kept.append(operator)
            continue
        # A view of the tensors as they stand, without copying the list for each operator.
        so_far = Subgraph(subgraph.index, tensors, (operator,), (), operator.outputs)
        region = Region(model, so_far, (operator,), (), operator.outputs)
        kernel = placement[subgraph.index, operator.index].compile(region)
        kernel.prepare()
        for index, value in zip(operator.outputs, kernel(()), strict=True):
            tensors[index] = Tensor.constant(tensors[index].name, value, tensors[index].quantization)
    if len(kept) == len(subgraph.operators):
        return subgraph
    return replace(subgraph, tensors=tuple(tensors), operators=tuple(kept))


def single_operators(subgraph: Subgraph, placement: Placement) -> list[list[Operator]]:
    return [[operator] for operator in subgraph.operators]


def neighbours(subgraph: Subgraph, placement: Placement) -> list[list[Operator]]:
    """Group operators that are adjacent in the file and share a fusing backend."""
    groups = itertools.groupby(subgraph.operators, lambda op: _fusing_backend(subgraph, op, placement) or op)
    return [list(group) for _, group in groups]


def branches(subgraph: Subgraph, placement: Placement) -> list[list[Operator]]:
    """Group chains on one backend with no fork or join, so that independent ones can run in parallel."""
    chains: list[list[Operator]] = []
    ending_at: dict[Operator, list[Operator]] = {}
    for operator in subgraph.operators:
        producers = {subgraph.producers[i] for i in operator.inputs if i in subgraph.producers}
        before = producers.pop() if len(producers) == 1 else None
        backend = _fusing_backend(subgraph, operator, placement)
        if (
            before in ending_at
            and before is not None
            and backend is not None
            and backend is _fusing_backend(subgraph, before, placement)
            and not (has_side_effects(operator) or has_side_effects(before))
            and all(user is operator for i in before.outputs for user in subgraph.consumers.get(i, ()))
        ):
            chain = ending_at.pop(before)
        else:
            chain = []
            chains.append(chain)
        chain.append(operator)
        ending_at[operator] = chain
    return chains


def _fusing_backend(subgraph: Subgraph, operator: Operator, placement: Placement) -> Backend | None:
    backend = placement.get((subgraph.index, operator.index))
    return backend if backend and backend.fuses else None
