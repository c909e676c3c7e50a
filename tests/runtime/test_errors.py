"""An engine's error is one sentence about this failure alone."""

import numpy as np
import pytest

from runtime import Config, InferenceError, Session
from runtime.model.builder import SubgraphBuilder
from tests import models


def failure_of(session, *inputs):
    with pytest.raises(InferenceError) as raised:
        session.run(*inputs)
    return str(raised.value)


@pytest.mark.parametrize("disable_compile", [False, True])
def test_litert_tells_neither_of_earlier_failures_nor_twice(disable_compile):
    graph = SubgraphBuilder()
    rows = graph.apply("RESHAPE", [graph.input((-1,)), models.ints(1)], (1,))
    picked = graph.apply("GATHER", [rows, graph.input((1,), "int32")], (1,), "GatherOptions")
    config = Config(backends=["litert"], disable_compile=disable_compile)
    with Session(models.tflite(graph.build(picked)), config) as session:
        for size in (5, 7, 5):
            text = failure_of(session, models.noise(size), models.ints(0))
            assert (text.count("!= 1)"), f"({size} != 1); Node number 0 (RESHAPE)" in text) == (1, True)
        (text,) = {failure_of(session, models.noise(1), models.ints(9)) for _ in range(20)}
        assert (text.count("out of bounds"), "RESHAPE" in text) == (1, False)


def test_onnxruntime_names_the_node_and_the_cause_without_its_source_code():
    parser = pytest.importorskip("onnx.parser")
    model = parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[N] a, float[M] b) => (float[K] y) { y = Add(a, b) }'
    )
    model.graph.node[0].name = "sum"
    with Session(model.SerializeToString()) as session:
        text = failure_of(session, np.ones(2, np.float32), np.ones(3, np.float32))
    assert text.startswith("the run failed: Add node 'sum': Attempting to broadcast")
    assert text.endswith("2 by 3")
