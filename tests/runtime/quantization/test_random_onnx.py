"""Holds quantized forms of random ONNX models to the guarantee, on stock onnxruntime."""

import numpy as np
import pytest

from runtime import Session, calibrate
from runtime.model.loading import load_model
from runtime.quantization.formats import format_of
from runtime.quantization.recipe import Recipe, ranges_of_model
from sinks import read_ranges

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from tests.runtime.quantization.random_onnx import RandomModel  # noqa: E402

WITHOUT_RANGES = ("dynamic", "weight-only", "float16")


def recorded(seed, ranges):
    model = RandomModel(seed)
    content, samples = model.content(), model.samples(12)
    with Session(content) as session:
        calibrate(session, samples, ranges)
    return content, samples


def assert_stands_in_for(original, quantized, samples):
    onnx.checker.check_model(quantized)
    sessions = [onnxruntime.InferenceSession(content) for content in (original, quantized)]
    ends = [[(v.name, v.type, v.shape) for v in (*s.get_inputs(), *s.get_outputs())] for s in sessions]
    assert ends[0] == ends[1]
    assert sessions[1].get_modelmeta().custom_metadata_map == {"labels": "cat,dog"}
    answers = [zip(*(session.run(None, {"x": x}) for (x,) in samples), strict=True) for session in sessions]
    for wanted, got in zip(*answers, strict=True):
        noise = np.square(np.subtract(wanted, got)).mean()
        assert noise <= np.square(wanted).mean() / 100 + 1e-10  # 20 dB


@pytest.mark.parametrize(("seed", "scheme"), list(enumerate(("int8", "int8", "int8", *WITHOUT_RANGES), 100)))
def test_quantize_writes_a_file_that_stands_in(quantize, tmp_path, seed, scheme):
    content, samples = recorded(seed, tmp_path / "ranges")
    ranges = tmp_path / "ranges" if scheme == "int8" else None
    out = quantize(content, ranges, tmp_path / "q.onnx", scheme=scheme, rule="absolute")
    assert_stands_in_for(content, out.read_bytes(), samples)


@pytest.mark.parametrize("seed", range(60))
def test_the_first_attempt_needs_no_repair(tmp_path, seed):
    content, samples = recorded(seed, tmp_path / "ranges")
    model, recording = load_model(content), read_ranges(tmp_path / "ranges")
    ranges, file_format = ranges_of_model(model, recording.ranges("absolute"), {}), format_of(model)
    others = frozenset((0, op.index) for op in model.subgraphs[0].operators if op.index % 3 == seed % 3)
    for recipe in (
        Recipe("int8", ranges),
        Recipe("int8", ranges, others),
        Recipe(WITHOUT_RANGES[seed % 3], {}),
    ):
        assert_stands_in_for(content, file_format.quantize(recipe).content, samples)
