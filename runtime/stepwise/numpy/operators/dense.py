"""Matrix products, and the fused LSTM that is made of them."""

from __future__ import annotations

import numpy as np

from runtime.stepwise.numpy.node import Implementation, Node
from runtime.stepwise.numpy.operators.elementwise import FUSED, activate, add_bias, logistic

# This option concerns only quantized weights.
_HYBRID = {"asymmetric_quantize_inputs": False}
_LSTM = {**FUSED, **_HYBRID, "cell_clip": 0.0, "proj_clip": 0.0, "time_major": False}

# Positions among the inputs. Gates come in the order input, forget, cell, output.
_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES = range(1, 5), range(5, 9), range(12, 16)
_HIDDEN, _CELL = 18, 19
_EXTENSIONS = (9, 10, 11, 16, 17, 20, 21, 22, 23)


def _fully_connected(node: Node) -> None:
    x, weights = node[0], node[1]
    units, depth = weights.shape
    rows = x.reshape(-1, depth)
    out = node.output((*x.shape[:-1], units) if node.options["keep_num_dims"] else (len(rows), units))
    node.emit(np.matmul, rows, node.packed(1, weights.T), out.reshape(len(rows), units))
    add_bias(node, out)
    activate(node, out)


def _batch_matmul(node: Node) -> None:
    x = node[0].swapaxes(-1, -2) if node.options["adj_x"] else node[0]
    y = node.packed(1, node[1].swapaxes(-1, -2)) if node.options["adj_y"] else node[1]
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    node.emit(np.matmul, x, y, node.output((*batch, x.shape[-2], y.shape[-1])))


def _lstm(node: Node) -> None:
    """Plan its plain form: four gates, with no peepholes, projection or layer normalisation."""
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


IMPLEMENTATIONS = {
    "FULLY_CONNECTED": Implementation(_fully_connected, (2, 3), {**FUSED, **_HYBRID, "keep_num_dims": False}),
    "BATCH_MATMUL": Implementation(_batch_matmul, (2,), {**_HYBRID, "adj_x": False, "adj_y": False}),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Implementation(
        _lstm,
        (20, 24),
        _LSTM,
        absent_inputs=_EXTENSIONS,
        state_inputs=(_HIDDEN, _CELL),
        activations=("TANH",),
    ),
}
