"""Long recordings are read in flat memory, and exported ranges load in onnxruntime."""

import pickle
import tracemalloc

import numpy as np
import pytest

from instrument import TensorKey
from runtime import Session, calibrate
from sinks import read_ranges
from sinks.minmax import reader


def test_a_long_recording_is_read_whole_in_little_memory(tmp_path):
    runs, tensors = 10_000, 100
    records = np.zeros((runs, tensors), reader.RECORD)
    records["index"], records["max"] = np.arange(tensors), np.random.default_rng(0).random((runs, tensors))
    body = b"".join(reader.RUN_HEADER.pack(tensors, 0) + run.tobytes() for run in records)
    (tmp_path / "r.bin").write_bytes(reader.header(runs) + body)
    np.percentile([0.0], 1)  # its first call imports modules
    tracemalloc.start()
    try:
        recording = read_ranges(tmp_path / "r.bin")
        ranges = recording.ranges("absolute")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < runs * tensors * 8 / 2
    assert [high for _, high in ranges.values()] == records["max"].max(axis=0).tolist()
    copy = pickle.loads(pickle.dumps(recording))
    assert copy.extremes[TensorKey(0, 0, 7, 0)][:, 1].tolist() == records["max"][:, 7].tolist()


def test_onnxruntime_loads_our_json(tmp_path):
    from tests.runtime.engines.onnxruntime.common import X, dense

    load = pytest.importorskip("onnxruntime.quantization.calibrate").load_tensors_data
    with Session(dense().SerializeToString()) as session:
        calibrate(session, [[X]], tmp_path / "r.bin")
    read_ranges(tmp_path / "r.bin").export_json(tmp_path / "r.json")
    loaded = load(tmp_path / "r.json")
    assert loaded["x"].range_value == (X.min(), X.max()) and "y" in loaded
