"""Old logs, other engines' options and other frameworks' files."""

import io
import zipfile

import numpy as np
import pytest

from instrument import OptapError, TracingObserver, UsageError
from optap.cli.models import config_of_each
from runtime import Config, ModelError, Session, sample
from sinks import ArrowSink, export, summarize
from sinks.arrow.installing import install_log
from sinks.arrow.reader import LogFolder
from tests.runtime.engines.onnxruntime.common import dense
from tests.sinks.arrow.test_log import write_log


def test_profile_writes_a_new_log_and_loses_nothing(optap, tmp_path):
    log = tmp_path / "log"
    write_log(log, 7)
    (log / "models").mkdir(exist_ok=True)
    (log / "models/mine.onnx").write_text("mine")
    command = "profile", sample.MODEL, "--runs", 3, "--out", "log"
    assert "old1" in optap(*command).stdout
    assert (summarize(log).runs, summarize(log / "old1").runs) == (3, 7)
    optap(*command, "--append")
    assert (summarize(log).runs, (log / "models/mine.onnx").read_text()) == (6, "mine")


def test_a_log_stays_as_it_was_if_the_new_one_cannot_take_its_place(tmp_path, monkeypatch):
    write_log(tmp_path / "new", 3)
    write_log(tmp_path / "old", 7, max_total_bytes=10**6)
    before, put = sorted((tmp_path / "old").rglob("*.arrow")), LogFolder.put

    def put_until_full(folder, name, content):
        if name.startswith("events"):
            raise OSError("the disk is full")
        put(folder, name, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(LogFolder, "put", put_until_full)
        install_log(tmp_path / "new", tmp_path / "old", append=False)
    assert sorted((tmp_path / "old").rglob("*.arrow")) == before
    with ArrowSink(tmp_path / "old") as live, Session(sample.MODEL) as session:
        session.attach(TracingObserver(live))
        session.run(sample.digits()[0][:1])
        live.flush()
        with pytest.raises(OptapError, match="another process is writing"):
            install_log(tmp_path / "new", tmp_path / "old", append=False)
    with pytest.raises(OptapError, match=r"ends in \.csv"):
        export(tmp_path / "new", tmp_path / "x.parquet", format="csv")


@pytest.mark.parametrize(
    ("is_onnx", "setting"),
    [
        (False, {"providers": "CPUExecutionProvider"}),
        (False, {"onnx_options": {"enable_mem_pattern": False}}),
        (False, {"custom_op_libraries": ["libops.so"]}),
        (True, {"delegates": ["libdelegate.so"]}),
        (True, {"executor": "parallel"}),
        (True, {"op_backend_types": {"ADD": "numpy"}}),
    ],
)
def test_a_setting_for_another_engine_is_refused(is_onnx, setting):
    model = dense().SerializeToString() if is_onnx else sample.MODEL
    with pytest.raises(UsageError, match=f"{next(iter(setting))}.* is only for"):
        Session(model, Config(**setting))


def test_it_is_refused_later_too_and_the_environment_only_warns(optap):
    with pytest.raises(UsageError, match="only for ONNX"):
        Session(sample.MODEL).set_config("ONNX_OPTIONS", "a=b")
    with pytest.warns(UserWarning, match="the environment sets it"):
        Session(sample.MODEL, Config.from_env({"OPTAP_ONNX_OPTIONS": "a=b"}))
    assert "--provider" in optap("inspect", sample.MODEL, "--provider", "X", status=2).stderr


def test_of_two_models_each_gets_the_options_of_its_engine(tmp_path):
    (tmp_path / "m.onnx").write_bytes(dense().SerializeToString())
    config = Config(providers="CPUExecutionProvider", executor="dataflow", threads=2)
    onnx, tflite = config_of_each([tmp_path / "m.onnx", sample.MODEL], config)
    assert (onnx.origin("providers"), onnx.executor, onnx.threads) == ("argument", "linear", 2)
    assert (tflite.origin("providers"), tflite.executor, tflite.threads) == ("default", "dataflow", 2)


def archive(*names):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as file:
        for name in names:
            file.writestr(name, "")
    return content.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m.bin", archive("m/data.pkl"), "PyTorch checkpoint.*torch.onnx.export"),
        ("m.bin", b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "PyTorch checkpoint"),
        ("m.PTH", b"anything", "PyTorch checkpoint"),
        ("m.pt", archive("m/data.pkl", "m/constants.pkl"), "TorchScript"),
        ("m.pt", archive("m/archive_format", "m/data.pkl"), "torch.export"),
        ("m.onnx", np.uint64(9).tobytes() + b'{"w": {}}', "safetensors"),
        ("m.h5", b"\x89HDF\r\n", "Keras.*TFLiteConverter"),
        ("m.keras", archive("config.json", "model.weights.h5"), "Keras"),
        ("m/saved_model.pb", b"\x08\x01\x12\x00", "SavedModel"),
        ("m/model.safetensors", b"", "safetensors"),
        ("m.pt", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("m.zip", archive("readme"), "no metadata/MANIFEST"),
    ],
    ids=map(str, range(12)),
)
def test_another_frameworks_file_is_named(tmp_path, name, content, words):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ModelError, match=words):
        Session(tmp_path / name.partition("/")[0])
