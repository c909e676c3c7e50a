"""A .tflite input whose file does not say how many axes it has."""

import numpy as np
import pytest

from instrument import EventType
from runtime import Config, InputError, Session
from runtime.model.builder import SubgraphBuilder
from runtime.model.loading import load_model
from runtime.model.tflite_writer import write_tflite
from tests import models
from tests.recorder import Recorder


def negated_magnitude(has_rank):
    graph = SubgraphBuilder()
    x = graph.input((), has_rank=has_rank)
    middle, y = (graph.tensor((), has_rank=has_rank) for _ in range(2))
    graph.operator("ABS", [x], [middle])
    graph.operator("NEG", [middle], [y])
    return models.tflite(graph.build(y))


@pytest.mark.parametrize("mask", [EventType.OPERATOR_INVOKE_EVENT, EventType.TENSOR_EVENT])
@pytest.mark.parametrize(
    "config", [Config(), Config(backends=["numpy"]), Config(disable_compile=True, executor="dataflow")]
)
def test_it_takes_any_shape_while_observed(config, mask):
    with Session(write_tflite(load_model(negated_magnitude(False))), config) as session:
        assert str(session.inputs[0]) == "float32 [...]"
        subscription = session.attach(Recorder(mask))
        for shape in ((2, 3), (), (5,), (1, 2, 2), ()):
            x = np.asarray(models.noise(*shape))
            models.assert_identical(session.run(x), [-np.abs(x)])
        assert (subscription.runs, subscription.error) == (5, None)


def test_a_declared_scalar_stays_one():
    with Session(negated_magnitude(True)) as session, pytest.raises(InputError, match=r"float32 \[\]"):
        session.run(models.noise(2))
