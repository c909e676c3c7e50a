"""What the other plans need of the file, and when they may answer."""

import gc
import tracemalloc

import numpy as np
import pytest

from runtime import BackendRegistry, Config, ModelFile, PlanError, Session, Setup
from runtime.engines.onnxruntime.engine import OnnxEngine
from tests.runtime.engines.onnxruntime.common import OPERATORS, TENSORS, Listener, X, dense, onnx, parsed


def test_an_idle_session_does_not_hold_the_file(tmp_path):
    weights = np.ones((32, 2**15), np.float32)
    onnx.save(parsed("g (float[3, 32] x) => (float[3, M] y) { y = MatMul(x, w) }", w=weights), tmp_path / "m")
    Session(dense().SerializeToString()).run(X)  # so that imports do not count
    tracemalloc.start()
    try:
        with Session(tmp_path / "m") as session:
            session.run(X)
            gc.collect()
            assert tracemalloc.get_traced_memory()[0] < weights.nbytes / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("disturb", [lambda path: path.unlink(), lambda path: onnx.save(dense(2), path)])
def test_a_file_that_changes_disturbs_neither_serving_nor_timing(tmp_path, disturb, threads):
    onnx.save(dense(), path := tmp_path / "m.onnx")
    with Session(path, Config(threads=threads)) as session, Session(path.read_bytes()) as reference:
        session.prepare()
        disturb(path)
        session.attach(listener := Listener(OPERATORS))
        error = session.attach(Listener(TENSORS)).error
        np.testing.assert_array_equal(session.run(X)[0], reference.run(X)[0])
    assert len(listener.operators) == 3
    if threads == 1:
        assert isinstance(error, PlanError) and "has changed or gone" in str(error)
    else:
        assert error is None


def test_a_file_may_vanish_before_the_first_run(tmp_path):
    onnx.save(dense(), path := tmp_path / "m.onnx")
    with Session(path) as session:
        path.unlink()
        assert session.run(X)[0].shape == (3, 16)


@pytest.mark.parametrize(
    ("nodes", "gives_answer"),
    [
        ("m = MatMul(x, w) y = Softmax(m)", True),
        ("m = MatMul(x, w) y = Add(m, b)", False),  # tapping m undoes the fusion into Gemm
        ("m = MatMul(x, w) y = RandomUniformLike(m)", False),
    ],
)
def test_the_tapped_plan_answers_only_with_the_same_kernels(nodes, gives_answer):
    model = parsed(f"g (float[3, 32] x) => (float[3, 32] y) {{ {nodes} }}", w=X.T @ X, b=X[0])
    engine = OnnxEngine.open(ModelFile("m", model.SerializeToString()))
    engine.prepare(Setup(Config(), BackendRegistry()))
    assert engine.build("tapped").gives_answer == gives_answer
