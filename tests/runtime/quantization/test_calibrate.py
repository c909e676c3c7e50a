import numpy as np
import pytest

from instrument import MinMaxRecorder, OptapError, RangeWatch
from runtime import Session, calibrate, sample
from runtime.quantization import verify
from sinks import MinMaxSink, read_ranges
from tests import models

X = sample.digits()[0][:1]


@pytest.fixture
def session():
    with Session(sample.MODEL) as session:
        yield session


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (X, r"2 is an array of shape \[1, .*one array for each input"),
        ([[X]], "2 is a list of 1 item, the first a list.*one array for each input"),
        ([X, X], "2 is a list of 2 items"),
        ([], "2 is an empty list"),
        ({"x": X}, "2 is of type dict"),
        (np.float32(1), "2 is of type float32"),
        ([X[0]], "2: input .* add a batch axis"),
    ],
)
def test_a_misshapen_sample_is_described(session, tmp_path, wrong, cause):
    with pytest.raises(OptapError, match=f"sample {cause}"):
        calibrate(session, [[X], wrong], tmp_path / "r")


def test_whatever_unpacks_to_the_inputs_is_a_sample(session, tmp_path, caplog):
    samples = [(X,), X[None], iter([X]), [X.tolist()], [{session.inputs[0].name: X}]]
    assert calibrate(session, samples, tmp_path / "r") == len(samples)
    assert not caplog.messages


def test_having_no_samples_is_named(session, tmp_path, caplog):
    assert calibrate(session, [], tmp_path / "r") == 0
    assert "there were no samples" in caplog.text
    with pytest.raises(OptapError, match="no samples"):
        verify(sample.MODEL, sample.MODEL, [])


def test_an_empty_batch_is_named(corpus, tmp_path, caplog):
    with Session(corpus / "models/magika_v3_3.onnx") as session:
        calibrate(session, [[np.zeros((0, 2048), np.int32)]], tmp_path / "a")
    assert "it is empty" in caplog.text
    with Session(corpus / "models/resnet8_float.tflite") as session, pytest.raises(OptapError, match="empty"):
        calibrate(session, [[np.zeros((0, 32, 32, 3), np.float32)]], tmp_path / "b")


def test_the_command_warns_of_samples_without_a_number(optap, tmp_path):
    np.save(tmp_path / "nan.npy", np.concatenate([X, X]) * np.nan)
    np.save(tmp_path / "x.npy", X)
    command = "calibrate", sample.MODEL, "--out", "r", "--inputs"
    assert "warning: 2 of 2 samples gave an input no usable range" in optap(*command, "nan.npy").stderr
    result = optap(*command, "x.npy", "--append")
    assert "Ran 1 sample. r now holds 3 runs in all" in result.stdout
    assert result.stderr == ""


def highest_input(path):
    return next(high for key, (_, high) in read_ranges(path).ranges("absolute").items() if key.position < 0)


def test_calibrating_again_starts_anew_and_loses_nothing(session, tmp_path, caplog):
    out = tmp_path / "r.bin"
    for factor in 255, 3, 1:
        calibrate(session, [[X * factor]], out)
    found = [highest_input(tmp_path / name) for name in ("r.bin.old1", "r.bin.old2", "r.bin")]
    assert found == [X.max() * 255, X.max() * 3, X.max()] and "now in" in caplog.text
    assert read_ranges(tmp_path / "r.bin.old1").hashes == read_ranges(out).hashes != {}
    calibrate(session, [[X * np.nan], [X * 2]], out, append=True)
    both = read_ranges(out)
    assert (both.runs, highest_input(out), {row.run for row in both.exclusions}) == (3, X.max() * 2, {1})


@pytest.mark.parametrize("append", [False, True])
def test_a_calibration_that_does_not_finish_leaves_all_as_it_was(session, tmp_path, append):
    def interrupted():
        yield [X * 9]
        raise KeyboardInterrupt

    def files():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    calibrate(session, [[X]], tmp_path / "r")
    (tmp_path / "notes").write_text("mine")
    before = files()
    with pytest.raises(KeyboardInterrupt):
        calibrate(session, interrupted(), tmp_path / "r", append=append)
    with pytest.raises(OptapError, match="not a minmax"):
        calibrate(session, [[X]], tmp_path / "notes", append=append)
    with Session(models.chain("NEG")) as other, pytest.raises(OptapError, match=r"another model|no samples"):
        calibrate(other, [], tmp_path / "r", append=append)
    assert files() == before


def test_runs_of_an_unknown_model_never_pass_for_a_known_one(session, tmp_path, caplog):
    known, unknown = tmp_path / "a", tmp_path / "b"
    for out in known, unknown:
        calibrate(session, [[X]], out)
    (tmp_path / "b.optap").unlink()
    assert read_ranges(known).hashes and not read_ranges([known, unknown]).hashes
    with pytest.raises(OptapError, match="which model"):
        calibrate(session, [[X]], unknown, append=True)
    with MinMaxSink(unknown) as sink, session.attach(MinMaxRecorder(sink)):
        session.run(X)
    assert (read_ranges(unknown).runs, read_ranges(unknown).hashes) == (2, {})
    with session.attach(RangeWatch(read_ranges(unknown))):
        session.run(X)
    assert "do not say which model" in caplog.text


@pytest.mark.parametrize("runs", [5, 400])
def test_the_exported_json_stands_for_its_recording(session, tmp_path, runs):
    images = (
        sample.digits(training=True)[0][:runs, None]
        * np.linspace(1, 2, runs, dtype="f")[:, None, None, None, None]
    )
    calibrate(session, [[X * np.nan], *([image] for image in images)], tmp_path / "r")
    (original := read_ranges(tmp_path / "r")).export_json(tmp_path / "r.json", "moving-average")
    copy = read_ranges(tmp_path / "r.json")
    for rule in "percentile", "absolute", "moving-average":
        assert copy.ranges(rule) == original.ranges(rule)
    for field in "runs", "hashes", "names", "exclusions":
        assert getattr(copy, field) == getattr(original, field) and getattr(copy, field)
    both = read_ranges([tmp_path / "r.json", tmp_path / "r.json"])
    assert (both.runs, both.ranges("absolute")) == (2 * runs + 2, original.ranges("absolute"))


@pytest.mark.parametrize(
    "text", ['{"model_qsvs": {}, "metadata": {}}', '{"metadata": {"optap": [1]}}', '{"a']
)
def test_json_that_is_not_ours_is_refused(tmp_path, text):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(OptapError, match=r"r\.json"):
        read_ranges(tmp_path / "r.json")
