"""What a model remembers between runs, and whether that can be moved from one plan to another."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from runtime.model.graph import Array, Model, Operator, Tensor

RESOURCE_OPERATORS = frozenset({"VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE"})

_HIDDEN_STATE = {
    "HASHTABLE": "a hash table",
    "HashTableV2": "a hash table",
    "RANDOM_UNIFORM": "a random generator",
    "RANDOM_STANDARD_NORMAL": "a random generator",
    "MULTINOMIAL": "a random generator",
}
_STATEFUL_OPERATORS = RESOURCE_OPERATORS.union(_HIDDEN_STATE)

State = dict[Hashable, Array]


class VariableKey(NamedTuple):
    """Identifies a variable tensor."""

    subgraph: int
    tensor: int


class ResourceKey(NamedTuple):
    """Identifies a resource variable."""

    container: bytes
    name: bytes

    @classmethod
    def of(cls, handle: Operator) -> ResourceKey:
        return cls(handle.options.get("container") or b"", handle.options.get("shared_name") or b"")


def is_stateful(model: Model) -> bool:
    has_variable = any(tensor.is_variable for subgraph in model.subgraphs for tensor in subgraph.tensors)
    return has_variable or any(operator.type in _STATEFUL_OPERATORS for _, operator in model.operators())


def has_side_effects(operator: Operator) -> bool:
    """Return whether the operator must keep its order among others like it, and never be folded."""
    return operator.type in _STATEFUL_OPERATORS or bool(operator.calls) or operator.is_custom


def resource_variables(model: Model) -> dict[ResourceKey, tuple[Operator, Tensor | None]]:
    """Map each resource variable to a VAR_HANDLE that names it and a tensor of its value, if any."""
    found: dict[ResourceKey, tuple[Operator, Tensor | None]] = {}
    for subgraph, handle in model.operators():
        if handle.type == "VAR_HANDLE":
            key = ResourceKey.of(handle)
            found.setdefault(key, (handle, None))
            for user in subgraph.consumers.get(handle.outputs[0], ()):
                if user.type in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
                    found[key] = handle, subgraph.tensors[(*user.inputs, *user.outputs)[1]]
    return found


def why_state_is_fixed(model: Model) -> str | None:
    """Return why the model's state cannot leave the engine instance that holds it, or None if it can."""
    for _, operator in model.operators():
        if operator.type in _HIDDEN_STATE:
            return f"the engine hides the state of {_HIDDEN_STATE[operator.type]} ({operator.type})"
    for key, (_, value) in resource_variables(model).items():
        if value is None or value.dtype is None:
            return f"the engine hides the variable {key.name.decode(errors='replace')!r}"
    for subgraph in model.subgraphs:
        for index, tensor in enumerate(subgraph.tensors):
            if not tensor.is_variable:
                continue
            if subgraph.index not in model.entry_subgraphs:
                return f"the engine hides the variable {tensor.name!r} inside control flow"
            is_visible = index in subgraph.inputs or index in subgraph.outputs or index in subgraph.producers
            if is_visible or len(subgraph.consumers.get(index, ())) > 1:
                return f"the variable {tensor.name!r} is updated in place and shared"
    return None
