"""The fused LSTM in its plain form: four gates, with no peepholes, projection or layer normalisation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from runtime.stepwise.numpy.node import Implementation, Inputs, Node
from runtime.stepwise.numpy.operators.activations import logistic

# Positions among the inputs. Gates come in the order input, forget, cell, output.
_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES = range(1, 5), range(5, 9), range(12, 16)
_HIDDEN, _CELL = 18, 19
_EXTENSIONS = (9, 10, 11, 16, 17, 20, 21, 22, 23)


def _lstm(node: Node) -> None:
    x, units = node[0], len(node[1])
    out = node.output((*x.shape[:2], units))
    driven = node.scratch((4, *out.shape))
    for gate, weights, bias in zip(driven, _INPUT_WEIGHTS, _BIASES, strict=True):
        node.emit(np.matmul, x, node.packed(weights, node[weights].T), gate)
        node.emit(np.add, gate, node[bias], gate)
    if not node.options["time_major"]:
        driven, out = driven.swapaxes(1, 2), out.swapaxes(0, 1)
    hidden, cell = (node[position].reshape(out.shape[1:]) for position in (_HIDDEN, _CELL))
    recurrent = [node.packed(position, node[position].T) for position in _RECURRENT_WEIGHTS]
    gates, opened = node.scratch((4, *cell.shape)), node.scratch((4, *cell.shape))
    input_gate, forget_gate, _, output_gate = opened
    candidate, limit = gates[2], node.options["cell_clip"]

    def run() -> None:
        for time in range(len(out)):
            for matrix, gate in zip(recurrent, gates, strict=True):
                np.matmul(hidden, matrix, gate)
            np.add(gates, driven[:, time], gates)
            logistic(gates, opened)
            np.multiply(np.tanh(candidate, candidate), input_gate, candidate)
            np.add(np.multiply(cell, forget_gate, cell), candidate, cell)
            if limit > 0:
                np.clip(cell, -limit, limit, cell)
            np.multiply(np.tanh(cell, hidden), output_gate, hidden)
            out[time] = hidden

    node.emit(run)


def _is_plain(options: Mapping[str, Any], inputs: Inputs) -> bool:
    return all(tensor is None for position, tensor in enumerate(inputs) if position in _EXTENSIONS)


IMPLEMENTATIONS = {
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Implementation(
        _lstm,
        (20, 24),
        {
            "fused_activation_function": "NONE",
            "cell_clip": 0.0,
            "proj_clip": 0.0,
            "time_major": False,
            "asymmetric_quantize_inputs": False,
        },
        optional_inputs=_EXTENSIONS,
        state_inputs=(_HIDDEN, _CELL),
        accepts=_is_plain,
        activations=("TANH",),
    )
}
