"""Reads the layers of a network out of the names that exporters and converters leave in a model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

__all__ = ["NO_LAYER", "Layer", "layer_of_module", "layer_of_name", "shared_start"]

Layer = tuple[str, ...]
"""The layers that something lies in, from the outermost to the innermost."""

NO_LAYER = "(no layer)"
"""What a tree of layers calls the operators whose names tell no layer."""

_MAX_DEPTH = 32
_WRAPPER = re.compile(
    r"(Stateful)?PartitionedCall(_\d+)?|p?jit\(.*\)|pjit_.*|jax2tf_.*|XlaCallModule|ReadVariableOp"
    r"|.*__Inline_\d+__|"
)
_WEIGHTED_TYPE = re.compile(r"CONV|FULLY_CONNECTED|MATMUL")
_MODULE = re.compile(r"\d+(?![^.])|[^.]+(?:\.\d+(?![^.]))?")
_BIAS = re.compile(r"BiasAdd[_\d]*")
_PRODUCT = re.compile(r"(Conv\dD|conv\dd(_transpose)?|convolution|depthwise|MatMul|Einsum)[_\d]*")
# LiteRT's converter for PyTorch writes a module as its class's full name, "_" and its own name.
_TORCH_CLASS = re.compile(r"(?:\w+\.)+([A-Z][A-Za-z\d]*)(?:_(.+))?")


def layer_of_name(name: str, operator_type: str = "") -> Layer:
    """Return the layer in a name such as `/encoder/layer.0/MatMul`, whose last part is the operator itself.

    A TFLite name may join several with ";". The type then helps to find the one that does the work.
    """
    paths = [path for piece in name.split(";") if len(path := _parts(piece)) > 1]
    if not paths:
        return ()
    chosen = paths[0]
    if _WEIGHTED_TYPE.search(operator_type):
        # The converter shares equal constants, which brings in the products of other layers, but no bias.
        biases = [path for path in paths if _BIAS.fullmatch(path[-1])]
        products = [path for path in reversed(paths) if _PRODUCT.fullmatch(path[-1])]
        first = "/".join(chosen)
        chosen = max(biases or products or [chosen], key=lambda p: len(shared_start([first, "/".join(p)])))
    return tuple(chosen[:-1][:_MAX_DEPTH])


def layer_of_module(path: str) -> Layer:
    """Split a PyTorch module's path at its dots. A number stays with its list, as in `layer.0`."""
    return tuple(_MODULE.findall(path))[:_MAX_DEPTH]


def shared_start(paths: Iterable[Sequence[str]]) -> Layer:
    """Return the parts with which all these paths begin. For layers, that is the one that holds them all."""
    columns = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return tuple(parts[0] for parts in columns)


def _parts(piece: str) -> list[str]:
    *scopes, own = piece.split("/")
    if scopes and _TORCH_CLASS.fullmatch(own):  # these names end with the module, not with the operator
        scopes.append(own)
    named = (found[2] or found[1] if (found := _TORCH_CLASS.fullmatch(s)) else s for s in scopes)
    return [*(scope for scope in named if not _WRAPPER.fullmatch(scope)), own]
