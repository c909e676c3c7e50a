"""A model's description names the backends that its events do, and says why XNNPACK leaves an operator."""

import re

import pytest

from instrument import BufferedProfiler
from runtime import Config, Session
from runtime.inputs import random_samples
from runtime.model.builder import SubgraphBuilder
from tests import models
from tests.runtime.engines.litert import observing


def described(session):
    session.prepare()
    return {(row.subgraph, row.index): row for row in session.describe()[0].operators}


@pytest.mark.parametrize("timing", ["auto", "stepwise"])
@pytest.mark.parametrize(
    "model",
    [
        models.accumulator,
        models.branching,
        models.conditional,
        models.half_precision_weights,
        models.loop,
        models.positives,
        models.recurrent,
        observing.composite,
        observing.padded_convolution,
        observing.two_partitions,
    ],
)
def test_the_description_agrees_with_the_events(model, timing):
    session = Session(model(), Config(timing=timing))
    rows = described(session)
    with session.attach(profiler := BufferedProfiler(mask=observing.OPERATOR)) as subscription:
        for inputs in random_samples(session.inputs, 4):
            session.run(*inputs)
    seen = {(e.metadata2, e.metadata1): (e.tag, e.backend) for e in profiler.events}
    assert seen and subscription.error is None
    assert seen == {key: (rows[key].type, rows[key].backend) for key in seen}


def declined():
    graph = SubgraphBuilder()
    x, whole, axes = graph.input((2, 4)), graph.input((4,), "int32"), graph.input((1,), "int32")
    return models.tflite(
        graph.build(
            graph.apply("TANH", [x], (2, 4)),
            graph.apply("SIGN", [x], (2, 4)),
            graph.apply("ADD", [whole, whole], (4,), "AddOptions", element_type="int32"),
            graph.apply("MEAN", [x, axes], (2,), "ReducerOptions"),
        )
    )


def test_it_says_why_an_operator_is_not_delegated():
    assert [(row.backend, row.note) for row in described(Session(declined())).values()] == [
        ("xnnpack", ""),
        ("litert", "XNNPACK has no such kernel"),
        ("litert", "XNNPACK does not compute in int32"),
        ("litert", "its sizes or axes are not constant"),
    ]


def test_an_operator_that_was_put_on_the_builtin_kernels_needs_no_excuse():
    rows = described(Session(declined(), Config(backends=("litert",)))).values()
    assert {(row.backend, row.note) for row in rows} == {("litert", "")}


def test_the_commands_agree(optap, tmp_path):
    (tmp_path / "model.tflite").write_bytes(observing.two_partitions())
    inspected, profiled = optap("inspect", "model.tflite"), optap("profile", "model.tflite", "--runs", 5)
    expected = {
        ("0", "FULLY_CONNECTED", "xnnpack"),
        ("1", "SIGN", "litert"),
        ("2", "FULLY_CONNECTED", "xnnpack"),
    }
    for result in (inspected, profiled):
        assert set(re.findall(r"(\d) +([A-Z_]+) [ \d.,%]*(xnnpack|litert)", result.stdout)) == expected
    assert "XNNPACK has no such kernel" in inspected.stdout
