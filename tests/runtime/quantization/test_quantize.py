import logging

import numpy as np
import pytest

import sinks
from instrument import OptapError
from optap.cli.quantize import _warnings
from runtime import Session, calibrate, sample
from runtime.inputs.samples import random_samples
from runtime.model.loading import load_model
from runtime.quantization import Report, verify
from runtime.quantization.recipe import ranges_by_name, ranges_of_model

DIGITS = [[image[None]] for image in sample.digits()[0]]


def record(model, samples, path):
    with Session(model) as session:
        calibrate(session, samples, path)
    return path


@pytest.fixture
def ranges(tmp_path):
    return record(sample.MODEL, DIGITS, tmp_path / "ranges.bin")


@pytest.mark.parametrize("is_spoiled", [False, True])
def test_resnet_keeps_its_accuracy(quantize, corpus, tmp_path, is_spoiled):
    model, test = corpus / "models/resnet8_float.tflite", np.load(corpus / "data/cifar10_test.npz")
    images = np.load(corpus / "data/cifar10_calibration.npz")["x"].astype(np.float32)
    if is_spoiled:
        images[7, 3, 3, 0], images[-1, 5, 5, 1] = np.nan, 1e6
    out = quantize(model, record(model, images[:, None, None], tmp_path / "r"), tmp_path / "int8.tflite")
    answers = []
    for path in (model, out):
        with Session(path) as session:
            answers.append(np.array([session.run(x[None].astype("f"))[0].argmax() for x in test["x"]]))
    assert np.mean(answers[0] == answers[1]) >= 0.97
    assert np.mean(answers[1] == test["y"]) >= np.mean(answers[0] == test["y"]) - 0.015


@pytest.mark.parametrize(
    "options", [{}, {"scheme": "int16"}, {"scheme": "weight-only"}, {"float_io": False}, {"rule": "absolute"}]
)
def test_options(quantize, ranges, tmp_path, options):
    out = quantize(sample.MODEL, ranges, tmp_path / "q.tflite", **options)
    report = verify(sample.MODEL, out, DIGITS)
    assert report.same_answers > 0.97
    assert 15 < report.sqnr_db < 200
    assert len(report.operators) == len(list(load_model(sample.MODEL).operators()))
    with Session(out) as session:
        assert (session.inputs[0].dtype == np.float32) == options.get("float_io", True)


def test_an_operator_can_stay_in_float(quantize, ranges, tmp_path):
    index = next(op.index for _, op in load_model(sample.MODEL).operators() if op.type == "CONV_2D")
    out = quantize(sample.MODEL, ranges, tmp_path / "q.tflite", keep_float=[index])
    types = [
        g.tensors[op.inputs[1]].element_type for g, op in load_model(out).operators() if op.type == "CONV_2D"
    ]
    assert types[0] == "float32"
    assert set(types[1:]) == {"int8"}


@pytest.mark.parametrize(
    "name",
    [
        "conv_pool_from_onnx.circle",
        "face_detection_short_range_fp16.tflite",
        "toy_transformer_two_signatures.tflite",
    ],
)
def test_other_kinds_of_model(quantize, corpus, tmp_path, name):
    model = corpus / "models" / name
    with Session(model) as session:
        for key in session.signatures or [None]:
            calibrate(
                session,
                random_samples(session.signature(key).inputs, 4),
                tmp_path / "r",
                signature=key,
                append=True,
            )
        samples = random_samples(session.inputs, 2)
    report = verify(model, quantize(model, tmp_path / "r", tmp_path / "q.tflite"), samples)
    assert 5 < report.sqnr_db < 200


def test_refusals(quantize, corpus, ranges, tmp_path):
    out = tmp_path / "q.tflite"
    for model, given, options, cause in [
        (corpus / "models/resnet8_float.tflite", ranges, {}, "another model"),
        (corpus / "models/resnet8_int8.tflite", ranges, {}, "already quantized"),
        (sample.MODEL, None, {}, "needs ranges"),
        (sample.MODEL, ranges, {"keep_float": [99]}, "no operator 99"),
        (sample.MODEL, ranges, {"scheme": "int3"}, "no scheme"),
    ]:
        with pytest.raises(OptapError, match=cause):
            quantize(model, given, out, **options)
    assert not out.exists()


def test_unsound_ranges_are_refused(ranges):
    model, sound = load_model(sample.MODEL), sinks.read_ranges(ranges).ranges()
    key = max(sound)
    for bounds in [(np.nan, 1.0), (2.0, 1.0)]:
        with pytest.raises(OptapError, match="unusable range"):
            ranges_by_name(model, {**sound, key: bounds})
    with pytest.raises(OptapError, match="another model"):
        ranges_of_model(model, {**sound, key._replace(index=99): (0.0, 1.0)}, {})
    del sound[key]
    with pytest.raises(OptapError, match="no range for tensor"):
        ranges_by_name(model, sound)


def test_the_command(optap, tmp_path):
    images = sample.digits()[0]
    images[::20, 0, 0] = np.nan
    np.save(tmp_path / "x.npy", images)
    result = optap("quantize", sample.MODEL, "--out", "q.tflite", "--inputs", "x.npy")
    assert all(text in result.stdout for text in ("Calibrated on", "NaNs", "same answers", "--keep-float"))
    assert result.stderr == ""


def test_the_command_replaces_a_model_only_once_it_is_verified_against_it(optap, ranges, tmp_path):
    model, images = tmp_path / "m.tflite", sample.digits()[0]
    model.write_bytes(sample.MODEL.read_bytes())
    np.save(tmp_path / "x.npy", images)
    np.save(tmp_path / "nan.npy", images * np.nan)
    command, files = ("quantize", model, "--ranges", ranges, "--out", model), set(tmp_path.iterdir())
    assert "--force" in optap(*command, "--inputs", "x.npy", status=2).stderr
    assert "NaN" in optap(*command, "--inputs", "nan.npy", "--force", status=2).stderr
    assert model.read_bytes() == sample.MODEL.read_bytes()
    said = optap(*command, "--inputs", "x.npy", "--force").stdout
    sqnr_db = verify(sample.MODEL, model, DIGITS).sqnr_db
    assert sqnr_db < 200
    assert f"SQNR {sqnr_db:.1f} dB" in said
    assert set(tmp_path.iterdir()) == files


def test_calibrate_advises_no_option_that_it_lacks(optap, tmp_path):
    (tmp_path / "r.json").write_text("{}")
    options = "--inputs", "x.npy", "--out", "r", "--export-json", "r.json"
    assert "r.json exists; remove it" in optap("calibrate", sample.MODEL, *options, status=2).stderr


def test_the_quantizer_draws_no_bar_and_leaves_the_root_logger_alone(
    quantize, corpus, tmp_path, capsys, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        out = quantize(
            corpus / "models/deeplabv3_257_float.tflite", None, tmp_path / "q", scheme="weight-only"
        )
        assert logging.root.handlers == []
    printed, warned = capsys.readouterr()
    assert (printed, warned.count("\n")) == ("", 1)
    assert warned.startswith(f"{out}: Its accuracy is not verified")


@pytest.mark.parametrize(("latency_ns", "expected"), [(110, None), (600, "6.0 times")])
def test_a_slow_result_is_warned_of(latency_ns, expected):
    report = Report(10, 0, 1, 30, 4, 1, 100, latency_ns, ())
    assert [expected in text for text in _warnings(report, 4, 1)] == [True] * bool(expected)


def test_a_result_that_nothing_judged_is_warned_of():
    assert ["not verified" in text for text in _warnings(None, 4, 1)] == [True]
