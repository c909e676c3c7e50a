import io
import struct
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from flatbuffers.table import Table

from runtime import Config, Session, sample
from runtime.model.graph import Quantization
from runtime.model.loading import load_model
from runtime.model.operator_versions import oldest_runtime, with_versions
from runtime.model.shipping import write_replacement
from runtime.model.tflite_writer import write_tflite
from runtime.training import Trainer


def with_operators(model, change):
    graphs = (replace(graph, operators=tuple(map(change, graph.operators))) for graph in model.subgraphs)
    return replace(model, subgraphs=tuple(graphs))


def members(content):
    """Read the archive as MediaPipe does, with offsets that count from the start of the file."""
    directory = struct.unpack_from("<I", content, content.rfind(b"PK\5\6") + 16)[0]
    assert content[directory:].startswith(b"PK\1\2")
    assert content[struct.unpack_from("<I", content, directory + 42)[0] :].startswith(b"PK\3\4")
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("use_mmap", [False, True])
def test_training_keeps_the_labels_also_in_a_second_round(tmp_path, use_mmap):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as writer:
        writer.writestr("labels.txt", "0\n1\n")
        writer.writestr("étiquettes.txt", "zéro\n")
    path = tmp_path / "0.tflite"
    path.write_bytes(write_tflite(load_model(sample.MODEL), description="digits") + archive.getvalue())
    for name in "1.tflite", "2.tflite":
        with Session(path, config=Config(use_mmap=use_mmap)) as session:
            Trainer(session, last=2).export(path := tmp_path / name)
        assert members(path.read_bytes()) == members(archive.getvalue())
        assert load_model(path).description == "digits"


def test_only_a_replacement_carries_the_labels(corpus):
    model = load_model(corpus / "models/deeplabv3_257_float.tflite")
    content = write_replacement(model, model)
    assert members(content) == members(model.content)
    assert load_model(content).metadata["TFLITE_METADATA"] == model.metadata["TFLITE_METADATA"]
    Interpreter(model_content=content).allocate_tensors()
    assert not zipfile.is_zipfile(io.BytesIO(write_tflite(model)))


@pytest.mark.parametrize("tail", [b"PK\5\6", b"PK\5\6" + bytes(18), b"PK\5\6" + b"\x7f" * 18])
def test_a_damaged_archive_does_not_stop_a_model_from_opening(tail):
    assert load_model(write_tflite(load_model(sample.MODEL)) + tail).appended_zip == b""


@pytest.mark.parametrize(
    "name",
    [
        "anomaly_hybrid",
        "kws_dscnn_int8",
        "resnet8_int8",
        "mnist_lstm_int8",
        "deeplabv3_257_float",
        "movenet_lightning_int8",
    ],
)
def test_versions_are_those_of_the_stock_converter(corpus, name):
    stock = load_model(corpus / f"models/{name}.tflite")
    ours = with_versions(with_operators(stock, lambda operator: replace(operator, version=1)))

    def highest(model):  # the converter gives all operators of a type one version
        return dict(sorted((operator.type, operator.version) for _, operator in model.operators()))

    assert highest(ours) == highest(stock)


@pytest.mark.parametrize(
    "name",
    [
        "audio_preprocessor_custom_ops",
        "basic_pitch_dynamic",
        "mnist_lstm_float",
        "mnist_lstm_int8",
        "movenet_lightning_int8",
        "toy_transformer_two_signatures",
    ],
)
def test_the_oldest_runtime_is_that_of_the_stock_converter(corpus, name):
    model = load_model(corpus / f"models/{name}.tflite")
    assert b"%d.%d.%d" % oldest_runtime(model) == model.metadata["min_runtime_version"].rstrip(b"\0")


def optimizations(model):
    record = model.metadata["CONVERSION_METADATA"]
    root = Table(record, struct.unpack_from("<I", record)[0])
    options = Table(record, root.Indirect(root.Pos + root.Offset(6)))
    field = options.Offset(4)
    return struct.unpack_from(f"<{options.VectorLen(field)}i", record, options.Vector(field))


def test_metadata_describes_the_quantized_model(corpus):
    original, stock = (load_model(corpus / f"models/mnist_lstm_{kind}.tflite") for kind in ("float", "int8"))
    extra = {"OfflineMemoryAllocation": b"plan", "author": b"me"}
    original = replace(original, metadata={**original.metadata, **extra})
    ours = load_model(write_replacement(stock, original))
    assert optimizations(ours) == optimizations(stock) != optimizations(original)
    assert ours.metadata["min_runtime_version"] == stock.metadata["min_runtime_version"]
    assert ours.metadata.keys() & extra.keys() == {"author"}
    assert load_model(write_replacement(original, original)).metadata == original.metadata


def test_the_stated_bounds_of_an_input_follow_its_type(corpus):
    original = load_model(corpus / "models/deeplabv3_257_float.tflite")
    (graph,), steps = original.subgraphs, Quantization(np.float32([0.01]), np.int64([3]))
    tensors = [
        replace(t, element_type="int8", quantization=steps) if i in graph.inputs else t
        for i, t in enumerate(graph.tensors)
    ]
    changed = replace(original, subgraphs=(replace(graph, tensors=tensors),))
    before, after = (
        np.frombuffer(model.metadata["TFLITE_METADATA"], "<f4")
        for model in (original, load_model(write_replacement(changed, original)))
    )
    differs = before.view("i4") != after.view("i4")
    assert dict(zip(before[differs], after[differs], strict=True)) == {-1: -97, 1: 103}
