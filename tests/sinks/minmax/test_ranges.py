"""Recording ranges, their files, and the watch for NaN."""

import struct
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from instrument import MinMaxRecorder, NonFiniteWatch, OptapError, TensorInfo, TensorKey
from runtime import Config, RunConfig, Session, calibrate, sample
from runtime.inputs.samples import read_samples
from runtime.model.builder import SubgraphBuilder
from runtime.model.loading import load_model
from sinks import MinMaxSink, ReplaySink, read_ranges
from tests import models
from tests.conftest import ROOT

NEGATE = models.chain("NEG")
THE_INPUT, THE_OUTPUT = TensorKey(0, 0, 0, TensorInfo.INPUT), TensorKey(0, 0, 0, 0)


def record(path, model, *samples, **settings):
    with Session(model, Config(**settings)) as session:
        calibrate(session, ([np.array(x, np.float32)] for x in samples), path, append=True)
    return read_ranges(path)


@pytest.mark.parametrize("settings", [{}, {"disable_compile": True}])
@pytest.mark.parametrize("name", ["resnet8_float", "face_detection_short_range_fp16", "basic_pitch_dynamic"])
def test_ranges_equal_those_of_litert_keeping_all_tensors(corpus, tmp_path, name, settings):
    path = corpus / f"models/{name}.tflite"
    stock, graph = models.StockLiteRt(path.read_bytes(), keep_tensors=True), load_model(path).subgraphs[0]
    x = models.noise(*graph.tensors[graph.inputs[0]].shape)
    stock.run(x)
    ranges = record(tmp_path / "r.bin", path, x, **settings).ranges()
    assert len(ranges) > 16
    for key, bounds in ranges.items():
        index = (
            graph.inputs[0]
            if key.position == TensorInfo.INPUT
            else graph.operators[key.index].outputs[key.position]
        )
        tensor = stock.interpreter.get_tensor(index)
        assert bounds == pytest.approx((tensor.min(), tensor.max()), rel=1e-4, abs=1e-5)


def test_we_read_and_match_onerts_file(shared, corpus, tmp_path):
    samples = shared / "reference/onert-samples"
    ours = record(
        tmp_path / "r.bin", corpus / "models/resnet8_float.tflite", *np.load(samples / "inputs.npy")
    )
    theirs = read_ranges(samples / "v0.2.0/minmax.bin")
    assert (tmp_path / "r.bin").stat().st_size == (samples / "v0.2.0/minmax.bin").stat().st_size
    assert ours.extremes.keys() == theirs.extremes.keys()
    for key, extremes in theirs.extremes.items():
        np.testing.assert_allclose(ours.extremes[key], extremes, rtol=1e-4, atol=1e-4)


def test_the_bytes_are_onerts(tmp_path):
    with Session(NEGATE, Config(workspace=tmp_path)) as session:
        session.set_execution_config(RunConfig.DUMP_MINMAX)
        session.run([[1, 2, 3, 4]])
    expected = struct.pack("<III II IIIff IIIff", 0x4F4D4D44, 1, 1, 1, 1, 0, 0, 0, -4, -1, 0, 0, 0, 1, 4)
    assert (tmp_path / "minmax.bin").read_bytes() == expected


def test_nan_infinity_and_masks_are_counted_instead(tmp_path):
    lowest = np.finfo(np.float32).min
    recording = record(
        tmp_path / "r.bin", NEGATE, [[1, 2, 3, 4]], [[np.nan, np.inf, lowest, -5]], [[np.nan] * 4]
    )
    assert recording.ranges("absolute")[THE_INPUT] == (-5, 4)
    assert [e[1:] for e in recording.exclusions if e.key == THE_INPUT] == [(1, 1, 1, 1), (2, 4, 0, 0)]


def test_further_outputs_and_empty_tensors(tmp_path):
    graph = SubgraphBuilder()
    x, halves = graph.input((1, 4)), [graph.tensor((1, 2)) for _ in range(2)]
    graph.operator(
        "SPLIT", [np.array(1, np.int32), x], halves, options_type="SplitOptions", options={"num_splits": 2}
    )
    ranges = record(tmp_path / "split.bin", models.tflite(graph.build(*halves)), [[1, 2, 3, 4]]).ranges()
    assert (ranges[THE_OUTPUT], ranges[THE_OUTPUT._replace(position=1)]) == ((1, 2), (3, 4))
    recording = record(tmp_path / "empty.bin", models.positives(), [-1] * 6, [0, 1, 0, 1, 0, 0])
    assert (recording.runs, recording.extremes[TensorKey(0, 0, 2, 0)].tolist()) == (2, [[1, 3]])


def test_the_rules_and_their_independence_of_order_and_files(tmp_path):
    samples = [[[-run, 0, 0, run]] for run in range(101)]
    whole = record(tmp_path / "whole.bin", NEGATE, *samples)
    record(tmp_path / "a.bin", NEGATE, *samples[:30:-1])
    for part in (samples[:7], samples[7:31]):
        record(tmp_path / "b.bin", NEGATE, *part)
    assert read_ranges([tmp_path / "a.bin", tmp_path / "b.bin"]).ranges() == whole.ranges()
    assert (whole.ranges()[THE_INPUT], whole.ranges("absolute")[THE_INPUT]) == ((-99, 99), (-100, 100))
    averaged = record(tmp_path / "c.bin", NEGATE, *samples[:32]).ranges("moving-average")
    assert averaged[THE_INPUT][1] == pytest.approx(0.9 * 15 + 0.1 * 31)


@pytest.mark.parametrize(("growth", "reason"), [(0, "satisfied"), (1, "closed")])
def test_it_leaves_once_the_ranges_settle(tmp_path, growth, reason):
    with MinMaxSink(tmp_path / "r.bin") as sink, Session(NEGATE) as session:
        tap = session.attach(MinMaxRecorder(sink, settle=0.02))
        for run in range(500):
            session.run([[-1, 0, 0, 1 + run * growth]])
    assert (tap.reason, tap.runs) == (reason, 500 if growth else 300)


@pytest.mark.parametrize("spoil", [lambda good: b"my notes", lambda good: good[:-5]])
def test_a_foreign_or_cut_file_is_refused_and_kept(tmp_path, spoil):
    path = tmp_path / "r.bin"
    record(path, NEGATE, [[1, 2, 3, 4]])
    path.write_bytes(content := spoil(path.read_bytes()))
    for use in (MinMaxSink, read_ranges):
        with pytest.raises(OptapError, match=r"not a minmax|cut short"):
            use(path)
    assert path.read_bytes() == content


def test_a_changed_bit_in_either_file_never_gives_a_wrong_range(tmp_path):
    path, graph = tmp_path / "r.bin", SubgraphBuilder()
    halves = [graph.tensor((1, 2)) for _ in range(2)]
    operands = [np.array(1, np.int32), graph.input((1, 4))]
    graph.operator("SPLIT", operands, halves, options_type="SplitOptions", options={"num_splits": 2})
    for x in [[1, 2, 3, 4]], [[0, 5, 6, 7]]:
        ranges = record(path, models.tflite(graph.build(*halves)), x).ranges()
    for file in path, tmp_path / "r.bin.optap":
        good = file.read_bytes()
        for at in range(len(good)):
            file.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
            with suppress(OptapError):
                assert read_ranges(path).ranges() == ranges
        file.write_bytes(good)


def test_another_models_file_is_refused(tmp_path):
    record(tmp_path / "r.bin", NEGATE, [[1, 2, 3, 4]])
    with pytest.raises(OptapError, match="another model"):
        record(tmp_path / "r.bin", models.chain("ABS"), [[1, 2, 3, 4]])
    assert read_ranges(tmp_path / "r.bin").runs == 1


def test_a_torn_run_is_cut_off_by_the_next_writer(tmp_path):
    path = tmp_path / "r.bin"
    record(path, NEGATE, [[1, 2, 3, 4]])
    path.write_bytes(path.read_bytes() + path.read_bytes()[12:30])
    assert read_ranges(path).runs == 1
    assert record(path, NEGATE, [[0, 0, 0, 9]]).extremes[THE_INPUT].tolist() == [[1, 4], [0, 9]]


def test_processes_append_to_one_file(tmp_path):
    np.save(tmp_path / "x.npy", sample.digits(training=True)[0])
    command = [sys.executable, "-m", "optap", "calibrate", sample.MODEL, "--inputs", tmp_path / "x.npy"]
    writers = [
        subprocess.Popen([*command, "--append", "--out", tmp_path / "r.bin"], cwd=ROOT) for _ in range(3)
    ]
    assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert {len(rows) for rows in read_ranges(tmp_path / "r.bin").extremes.values()} == {3 * 1397}


def test_litert_quantizer_takes_our_json(tmp_path):
    quantizer = pytest.importorskip("litert_quantizer")
    from litert_quantizer import recipe
    from litert_quantizer.utils.calibration_utils import load_calibration_results

    images, labels = sample.digits()
    record(tmp_path / "r.bin", sample.MODEL, *images[:100, None]).export_json(tmp_path / "r.json")
    values, _ = load_calibration_results(str(tmp_path / "r.json"))
    result = quantizer.Quantizer(str(sample.MODEL), recipe.static_wi8_ai8()).quantize(values)
    session = Session(bytes(result.quantized_model))
    (spec,) = session.inputs
    (scores,) = session.run(np.round(images / spec.scale + spec.zero_point).astype(np.int8))
    assert np.mean(scores.argmax(1) == labels) > 0.95


@pytest.mark.parametrize("backend", ["xnnpack", "numpy"])
def test_the_watch_blames_the_first_operator_and_saves_the_inputs(tmp_path, backend):
    session = Session(models.chain("NEG", "SQRT", "ABS"), Config(backends=[backend]))
    watch = NonFiniteWatch(ReplaySink(tmp_path / "replay.npz"))
    tap = session.attach(watch)
    for x in ([[-1, -1, -1, -1]], [[np.nan, -1, -1, -1]], [[-1, 2, 3, -1]], [[4, 4, 4, 4]]):
        session.run(x)
    found = watch.finding
    assert (found.tensor.index, found.tensor.operator_type, found.nans) == (1, "SQRT", 2)
    assert (tmp_path / "replay.npz").stat().st_mode & 0o777 == 0o600
    assert (tap.reason, tap.runs, watch.runs_with_bad_inputs) == ("satisfied", 3, 1)
    assert [x.tolist() for (x,) in read_samples(tmp_path / "replay.npz", session.inputs)] == [
        [[-1, 2, 3, -1]]
    ]
