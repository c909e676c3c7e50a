"""RangeWatch on real float and int8 models, and what reaches the log, the report and Prometheus."""

import numpy as np
import pytest

import optap
from runtime import sample
from runtime.quantization import quantize
from tests import models

IMAGES, TRAINING = sample.digits()[0][:, None], sample.digits(training=True)[0][:, None]


def calibrated(model, samples, folder, suffix):
    with optap.Session(model) as session:
        optap.calibrate(session, samples[:, None], folder / "r.bin")
    return optap.read_ranges(folder / "r.bin"), quantize(model, folder / "r.bin", folder / f"int8{suffix}")


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return calibrated(sample.MODEL, TRAINING[:300], tmp_path_factory.mktemp("digits"), ".tflite")


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    from tests.runtime.engines.onnxruntime import common

    samples = np.random.default_rng(0).normal(size=(400, 3, 32)).astype(np.float32)
    content = common.dense().SerializeToString()
    return *calibrated(content, samples[:200], tmp_path_factory.mktemp("dense"), ".onnx"), samples[200:]


def serve(session, images):
    for image in images:
        session.run(image)


@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize(("factor", "kind"), [(3, "clips"), (1 / 255, "collapsed")])
def test_it_names_the_input_that_left_its_range_and_clears_again(digits, is_int8, factor, kind, caplog):
    recording, int8 = digits
    with optap.Session(int8 if is_int8 else sample.MODEL) as session:
        session.attach(watch := optap.RangeWatch(recording))
        serve(session, IMAGES[:200])
        assert (watch.last_finding, watch.runs) == (None, 200)
        serve(session, IMAGES[:80] * np.float32(factor))
        first = watch.finding.tensors[0]
        assert (first.name, first.kind, first.share_of_runs) == (session.inputs[0].name, kind, 1)
        assert first.amount == pytest.approx(200 if factor > 1 else 1, rel=0.01)
        assert caplog.text.count("traffic has left") == 1
        serve(session, IMAGES[:80])
        assert watch.finding is None and watch.last_finding


def test_rare_outliers_and_few_calibration_samples_are_no_finding(tmp_path):
    recording, int8 = calibrated(sample.MODEL, TRAINING[:5], tmp_path, ".tflite")
    traffic = IMAGES[:300].copy()
    traffic[::20] *= 10
    for model in sample.MODEL, int8:
        with optap.Session(model) as session:
            session.attach(watch := optap.RangeWatch(recording))
            serve(session, traffic)
        assert (watch.last_finding, watch.runs) == (None, 300)


def test_a_stock_int8_model_shows_saturation(corpus, tmp_path):
    images = np.load(corpus / "data" / "cifar10_calibration.npz")["x"][:, None].astype(np.float32)
    with optap.Session(corpus / "models" / "resnet8_float.tflite") as session:
        optap.calibrate(session, images[:300, None], tmp_path / "r.bin")
    with optap.Session(corpus / "models" / "resnet8_int8.tflite") as session:
        session.attach(watch := optap.RangeWatch(optap.read_ranges(tmp_path / "r.bin")))
        serve(session, (images[300:400] - 128).astype(np.int8))
        bright = next(x for x in images[300:] if 0 < np.mean(x == 255) < 0.01)
        serve(session, [(bright - 128).astype(np.int8)] * 64)  # a few white pixels are no clipping
        assert watch.last_finding is None
        serve(session, (images[400:496] * 2 - 128).clip(max=127).astype(np.int8))
    first = watch.finding.tensors[0]
    assert (first.name, first.kind, first.tensor.scale) == ("input_1", "clips", 1)
    assert 30 < first.amount < 60


def test_an_int8_onnx_model_is_watched_through_a_tap(dense):
    import onnxruntime

    recording, int8, samples = dense
    engine = onnxruntime.InferenceSession(int8)
    for factor in 1, 3:
        with optap.tap(engine) as tap:
            tap.attach(watch := optap.RangeWatch(recording))
            for x in samples[:64]:
                with optap.tap(engine):  # closing waits for the twin, so no run is skipped
                    engine.run(None, {"x": x * factor})
        assert watch.runs == 64 and (watch.finding is None) == (factor == 1)


def test_ranges_of_an_unrelated_model_are_an_error(digits):
    with optap.Session(models.chain("NEG", "ABS")) as session:
        subscription = session.attach(watch := optap.RangeWatch(digits[0]))
        assert session.run([[1, 2, 3, 4]])[0].tolist() == [[1, 2, 3, 4]]
    assert "another model" in str(subscription.error)
    with pytest.raises(optap.UsageError, match="another model"):
        assert watch.finding
    with pytest.raises(optap.UsageError, match="read_ranges"):
        optap.RangeWatch("minmax.bin")


def test_a_tracer_that_samples_other_runs_gets_the_finding(digits, tmp_path):
    registry = pytest.importorskip("prometheus_client").CollectorRegistry()

    def gauge(name, units):
        metrics.flush()
        samples = (s for family in registry.collect() for s in family.samples if s.name == "optap_reading")
        return next(s.value for s in samples if (s.labels["name"], s.labels["units"]) == (name, units))

    with (
        optap.ArrowSink(tmp_path / "log") as log,
        optap.PrometheusSink(registry) as metrics,
        optap.Session(digits[1]) as session,
    ):
        name = f"Collapsed: {session.inputs[0].name}"
        session.attach(optap.TracingObserver(log, metrics), sample=optap.Every(1000))
        session.attach(optap.RangeWatch(digits[0]), sample=optap.Every(2))
        serve(session, IMAGES[:64] / 255)
        assert gauge("Tensors that collapsed", "tensors") > 0 and gauge(name, "% of runs") == 100
        serve(session, IMAGES[:160])
        assert gauge("Tensors that collapsed", "tensors") == gauge(name, "% of runs") == 0
    (note,) = [note for note in optap.summarize(tmp_path / "log").notes if "calibrated ranges" in note]
    assert name in note and "1 of 255 steps" in note
    optap.report(tmp_path / "log", tmp_path / "report.html")
    assert "left the calibrated ranges" in (tmp_path / "report.html").read_text()


class Reals(optap.Observer):
    def __init__(self):
        self.floats, self.quantized = {}, {}

    def on_tensor(self, event):
        if event.scale is None:
            self.floats[event.tag] = event.data
        for name in event.tensor.stands_for:
            self.quantized[name] = event.scale, event.scale * (event.data.astype(int) - event.zero_point)


@pytest.mark.parametrize("format", ["digits", "dense"])
def test_tensor_events_carry_scales_and_calibrate_refuses(format, request, tmp_path):
    _, int8, *samples = request.getfixturevalue(format)
    x = samples[0][0].clip(-2, 2) if samples else IMAGES[0]
    with optap.Session(int8) as session:
        session.attach(seen := Reals())
        session.run(x)
        scale, real = seen.quantized[session.inputs[0].name]
        np.testing.assert_allclose(real, x, atol=scale * 0.51)
        with pytest.raises(optap.UsageError, match="already quantized"):
            optap.calibrate(session, [[x]], tmp_path / "r.bin")
    assert not list(tmp_path.iterdir())
