"""Matrix products."""

from __future__ import annotations

import numpy as np

from runtime.stepwise.numpy.node import Implementation, Node
from runtime.stepwise.numpy.operators.activations import FUSED, activate, add_bias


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


# This option concerns only quantized weights.
_HYBRID = {"asymmetric_quantize_inputs": False}

IMPLEMENTATIONS = {
    "FULLY_CONNECTED": Implementation(
        _fully_connected, (2, 3), {**FUSED, **_HYBRID, "keep_num_dims": False}, optional_inputs=(2,)
    ),
    "BATCH_MATMUL": Implementation(_batch_matmul, (2,), {**_HYBRID, "adj_x": False, "adj_y": False}),
}
