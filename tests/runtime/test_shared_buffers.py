"""Steps read each other's memory, and the answer stays LiteRT's whatever comes between two such runs."""

from contextlib import ExitStack
from unittest import TestCase

import ai_edge_litert
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from instrument import BufferedProfiler, EventType, TracingObserver
from runtime import Config, Session, sample
from runtime.backends.litert.context import Context, why_layout_is_unknown
from runtime.errors import InferenceError
from runtime.graph.builder import SubgraphBuilder
from tests import models
from tests.models import StockLiteRt, assert_identical, noise


class NoSink:
    closed = False

    def write_run(self, record):
        pass

    write_latencies = write_run


AUDIENCES = {
    "nobody": list,
    "recording": lambda: [TracingObserver(NoSink())],
    "events": lambda: [BufferedProfiler()],
    "tensors": lambda: [TracingObserver(NoSink()), BufferedProfiler(mask=EventType.TENSOR_EVENT)],
    "kernels": lambda: [BufferedProfiler(mask=EventType.DELEGATE_OPERATOR_INVOKE_EVENT)],
}


@pytest.mark.parametrize("backend", ["xnnpack", "litert"])
@given(st.lists(st.tuples(st.sampled_from(sorted(AUDIENCES)), st.sampled_from([1, 2, 3000])), min_size=4))
def test_any_order_of_audiences_and_shapes(backend, stretches):
    session = Session(models.branching(), Config(backends=[backend]))
    stock = StockLiteRt(models.branching(), xnnpack=backend == "xnnpack")
    for seed, (audience, rows) in enumerate(stretches):
        if (audience, backend) == ("kernels", "litert"):
            continue
        # A wrong step would be caught and answered by the fused plan, with a warning.
        with TestCase().assertNoLogs("optap"), ExitStack() as stack:
            taps = [stack.enter_context(session.attach(observer)) for observer in AUDIENCES[audience]()]
            for turn in range(3):
                inputs = noise(rows, 8, seed=3 * seed + turn), noise(rows, 4, seed=turn)
                assert_identical(session.run(*inputs), stock.run(*inputs))
        assert not any(tap.error for tap in taps)


@given(st.lists(st.tuples(st.sampled_from([0, 1, 3000]), st.integers(0, 2)), min_size=2))
def test_steps_around_a_size_that_depends_on_the_data(stretches):
    graph = SubgraphBuilder()
    y = graph.input((-1,))
    for type in ("NEG", "NEG"):
        y = graph.apply(type, [y], (-1,))
    is_positive = graph.apply("GREATER", [y, np.zeros(1, np.float32)], (-1,), element_type="bool")
    z = graph.apply("WHERE", [is_positive], (-1, 1), element_type="int64")
    for type in ("CAST", "NEG", "SQUARE"):
        z = graph.apply(type, [z], (-1, 1))
    session = Session(models.tflite(graph.build(z, y)))
    with TestCase().assertNoLogs("optap"), session.attach(BufferedProfiler()):
        for rows, seed in stretches:
            for turn in range(4):
                x = np.roll(noise(rows + 2, seed=seed), turn)  # as many are positive, in other places
                assert_identical(session.run(x), [np.argwhere(x > 0).astype(np.float32) ** 2, x])


def test_a_failed_resize_leaves_no_step_reading_freed_memory(caplog):
    session, stock = Session(models.branching()), StockLiteRt(models.branching())
    tap = session.attach(TracingObserver(NoSink()))
    for seed in range(12):
        inputs = noise(2, 8, seed=seed), noise(2, 4, seed=seed)
        assert_identical(session.run(*inputs), stock.run(*inputs))
        if seed % 4 == 3:
            with pytest.raises(InferenceError):
                session.run(noise(50_000, 8), noise(7, 4))
    assert tap.active and not caplog.records


@pytest.mark.parametrize("is_known", [True, False])
def test_buffers_are_shared_only_on_a_known_litert(is_known, monkeypatch, caplog):
    if not is_known:
        monkeypatch.setattr(ai_edge_litert, "__version__", "9.0.0")
    elif reason := why_layout_is_unknown():
        pytest.skip(reason)
    moves, move = [], Context.move_tensor
    monkeypatch.setattr(Context, "move_tensor", lambda *all: moves.append(move(*all)) or moves[-1])
    session, stock = Session(sample.MODEL), StockLiteRt(sample.MODEL.read_bytes())
    session.attach(TracingObserver(NoSink()))
    for image in sample.digits()[0][:8, None]:
        assert_identical(session.run(image), stock.run(image))
    assert moves == [True] * 5 * is_known
    assert not caplog.records
