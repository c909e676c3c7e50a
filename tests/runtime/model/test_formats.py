"""Circle files and nnpackages."""

import shutil

import h5py
import numpy as np
import pytest

from instrument import BufferedProfiler, OptapError
from runtime import BackendRegistry, Config, Session
from runtime.model.builder import SubgraphBuilder
from tests import models
from tests.recorder import OPERATOR

X = models.noise(1, 4)


def stored(path):
    with h5py.File(path) as file:
        return file["value/0"][()].astype(np.float32)


@pytest.mark.parametrize("executor", ["linear", "dataflow", "parallel"])
@pytest.mark.parametrize("name", ["if_dynamic", "while_dynamic", "two_tflites"])
def test_the_corpus_packages_match_their_test_cases(corpus, name, executor):
    folder = corpus / "models/nnpackage" / name
    x, expected = (stored(folder / f"metadata/tc/{file}.h5") for file in ("input", "expected"))
    session = Session(folder, Config(executor=executor))
    plain = session.run(x)
    np.testing.assert_allclose(plain[0], expected, atol=1e-4)
    with session.attach(BufferedProfiler()) as tap:
        models.assert_identical(session.run(x), plain)
    assert tap.error is None


@pytest.mark.parametrize("name", ["conv_pool_from_onnx", "fc_dynamic_batch"])
def test_circle_files_run_alike_on_litert_and_numpy(corpus, name):
    first, second = (
        Session(corpus / f"models/{name}.circle", Config(backends=[b])) for b in ("xnnpack", "numpy")
    )
    x = models.noise(*first.inputs[0].shape)
    np.testing.assert_allclose(first.run(x)[0], second.run(x)[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("backend", ["xnnpack", "litert", "numpy"])
@pytest.mark.parametrize("option", ["adj_x", "adj_y"])
def test_a_circle_matrix_product_keeps_its_transposes(option, backend):
    graph = SubgraphBuilder()
    x, y = (models.noise(1, 3, 3, seed=seed) for seed in (1, 2))
    inputs = [graph.input(x.shape), graph.input(y.shape)]
    product = graph.apply("BATCH_MATMUL", inputs, x.shape, "BatchMatMulOptions", **{option: True})
    circle = models.tflite(graph.build(product)).replace(b"TFL3", b"CIR0")  # only the fields' names differ
    expected = x[0].T @ y if option == "adj_x" else x @ y[0].T
    np.testing.assert_allclose(Session(circle, Config(backends=[backend])).run(x, y)[0], expected, atol=1e-5)


def test_a_circle_file_names_its_missing_custom_operator(corpus):
    with pytest.raises(OptapError, match="BatchMatMulV2"):
        Session(corpus / "models/while_000.circle").prepare()


def test_a_zip_is_read_as_its_folder_is_and_events_carry_the_model(tmp_path):
    folder = models.package(tmp_path / "net", models.chain("ABS"), models.chain("NEG"))
    archive = shutil.make_archive(tmp_path / "net", "zip", tmp_path, "net")
    for source in (folder, archive, (tmp_path / "net.zip").read_bytes()):
        session = Session(source)
        heard = session.attach(BufferedProfiler(mask=OPERATOR)).observer
        models.assert_identical(session.run(X), [-np.abs(X)])
        assert [(event.model.index, event.tag) for event in heard.events] == [(0, "ABS"), (1, "NEG")]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"models": ["../secret.tflite"]}, "outside the package"),
        ({"models": ["link.tflite"]}, "outside the package"),
        ({"configs": ["../../secret.tflite"]}, "outside the package"),
        ({"config": "TRACE_FILEPATH=/elsewhere/trace.json"}, "outside the package"),
        ({"models": ["absent.tflite"]}, "no absent.tflite"),
        ({"model-connect": []}, "1:0:0 must have one source"),
        ({"pkg-outputs": ["1:0:5"]}, "1:0:5"),
        ({"model-connect": [{"from": "1:0:0", "to": ["0:0:0"]}]}, "later model"),
    ],
)
def test_a_bad_package_is_refused(tmp_path, fields, cause):
    folder = models.package(tmp_path / "net", models.chain("ABS"), models.chain("NEG"), **fields)
    (tmp_path / "secret.tflite").write_bytes(models.chain("ABS"))
    (folder / "link.tflite").symlink_to(tmp_path / "secret.tflite")
    with pytest.raises(OptapError, match=cause):
        Session(folder)


@pytest.mark.parametrize("use_mmap", [False, True])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (models.chain("ABS")[:100], "truncated or damaged; copy or download it again$"),
        (b"", "is empty"),
    ],
    ids=["pointer", "cut", "empty"],
)
def test_a_file_that_did_not_arrive_whole_says_so(tmp_path, content, cause, use_mmap):
    (tmp_path / "net.tflite").write_bytes(content)
    with pytest.raises(OptapError, match=cause):
        Session(tmp_path / "net.tflite", Config(use_mmap=use_mmap))


def test_a_python_kernel_runs_a_custom_operator():
    registry = BackendRegistry()
    registry.register_kernel("Triple", lambda inputs, options: inputs[0] * 3)
    session = Session(models.custom(), registry=registry)
    heard = session.attach(BufferedProfiler(mask=OPERATOR)).observer
    for x in (X, models.noise(5, 4)):
        models.assert_identical(session.run(x), [np.abs(x * 3)])
    assert [event.backend for event in heard.events[:3]] == ["xnnpack", "custom", "xnnpack"]
