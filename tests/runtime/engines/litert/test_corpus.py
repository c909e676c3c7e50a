"""Every public .tflite model gives LiteRT's outputs, observed or not."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from instrument import BufferedProfiler, EventType, Every, OptapError
from runtime import Session
from runtime.inputs.samples import random_samples
from runtime.model.loading import load_model
from runtime.model.tflite_writer import write_tflite
from tests.conftest import SHARED
from tests.models import StockLiteRt, assert_identical, noise

MODELS = SHARED / "corpus" / "models"
UNRUNNABLE = "audio_preprocessor_custom_ops.tflite"
NAMES = [str(p.relative_to(MODELS)) for p in sorted(MODELS.rglob("*.tflite")) if p.name != UNRUNNABLE]
MERGED_BY_XNNPACK = ("basic_pitch_dynamic.tflite", "toy_transformer_two_signatures.tflite")


@pytest.mark.parametrize("name", NAMES or ["absent"])
def test_sampled_and_unsampled_runs_interleaved(corpus, name, caplog):
    session, stock = Session(MODELS / name), StockLiteRt((MODELS / name).read_bytes())
    tap = session.attach(
        profiler := BufferedProfiler(mask=EventType.OPERATOR_INVOKE_EVENT), sample=Every(3, burst=2)
    )
    for inputs in random_samples(session.inputs, 6):
        assert_identical(session.run(*inputs), stock.run(*inputs))
    assert (tap.error, len({event.run for event in profiler.events})) == (None, 4)
    assert name in MERGED_BY_XNNPACK or "rounds differently" not in caplog.text


@pytest.mark.parametrize("name", ["resnet8_int8", "mnist_lstm_int8", "ssd_mobilenet_v1_uint8_custom_op"])
def test_a_model_survives_being_read_and_written(corpus, name):
    content = (MODELS / f"{name}.tflite").read_bytes()
    (inputs,) = random_samples(Session(content).inputs, 1)
    assert_identical(
        StockLiteRt(write_tflite(load_model(content))).run(*inputs), StockLiteRt(content).run(*inputs)
    )


def test_both_signatures_of_the_transformer(corpus):
    path = MODELS / "toy_transformer_two_signatures.tflite"
    session, stock = Session(path), Interpreter(model_path=str(path))
    session.attach(BufferedProfiler(), sample=Every(2))
    assert len(session.signatures) == 2
    for key, signature in session.signatures.items():
        for sample in random_samples(signature.inputs, 2):
            inputs = {spec.name: array for spec, array in zip(signature.inputs, sample, strict=True)}
            expected = stock.get_signature_runner(key)(**inputs)
            assert_identical(
                session.run(inputs, signature=key), [expected[s.name] for s in signature.outputs]
            )


def test_shapes_computed_at_run_time(corpus):
    path = MODELS / "basic_pitch_dynamic.tflite"
    session, stock = Session(path), StockLiteRt(path.read_bytes())
    tap = session.attach(BufferedProfiler())
    for batch in (1, 2, 1):
        assert_identical(session.run(audio := noise(batch, 43844, 1) / np.float32(4)), stock.run(audio))
    assert tap.active


def test_missing_custom_operators_are_named(corpus):
    with pytest.raises(OptapError, match="SignalWindow"):
        Session(MODELS / UNRUNNABLE).prepare()
