import numpy as np
import pytest

from instrument import OptapError
from runtime import Session, calibrate, sample
from runtime.quantization import verify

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
    result = optap(*command, "x.npy")
    assert "Ran 1 sample. r now holds 3 runs in all" in result.stdout
    assert result.stderr == ""
