"""Damaged files give a result or a clear error, and untidy ones give the clean result."""

import io
import json
import random
import struct
import warnings
from contextlib import suppress

import flatbuffers
import numpy as np
import pyarrow as pa
import pytest
from ai_edge_litert import schema_py_generated as schema

from instrument import Bus, Every, MinMaxRecorder, OptapError, TracingObserver
from instrument.counters import BuiltinCounter
from runtime import Session
from runtime.errors import InputError, ModelError
from runtime.inputs import read_samples, read_targets
from sinks import ArrowSink, MinMaxSink, read_calls, read_counters, read_events, read_ranges
from sinks.arrow.reader import read_catalog
from sinks.arrow.schema import DESCRIPTIONS
from sinks.exec_time import read_exec_times
from sinks.files import DamagedLogWarning
from tests import models
from tests.recorder import refusing_events, serve

NEGATE = models.chain("NEG")
CONFIG = "NUM_THREADS=2\nBACKENDS=litert;numpy\nEXECUTOR=Dataflow\nOP_BACKEND_Neg=numpy\n"
TIMES = {"cpu": {"Add": {"0": [[16, 3], [64, 9]], "1": [[16, 2]]}}}
X = np.arange(6, dtype=np.float32).reshape(1, 2, 3)


def mutations(content, count=300):
    """Flipped bits, huge 32-bit values, cuts and insertions, the same every time."""
    draw = random.Random(0)
    for turn in range(count):
        changed, at = bytearray(content), draw.randrange(len(content))
        if turn % 4 == 0:
            changed[at] ^= 1 << draw.randrange(8)
        elif turn % 4 == 1:
            at -= at % 4
            changed[at : at + 4] = struct.pack("<I", draw.choice([2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1]))
        elif turn % 4 == 2:
            del changed[at : draw.choice([at + 1, len(content)])]
        else:
            changed[at:at] = draw.randbytes(draw.randint(1, 8))
        yield bytes(changed)


def read_mutations(path, read):
    """Return each mutant that is read, with its result. Some must be read, and some refused."""
    whole, results = path.read_bytes(), {}
    mutants = set(mutations(whole)) - {whole}
    read()
    for content in sorted(mutants):
        path.write_bytes(content)
        with suppress(OptapError), warnings.catch_warnings(action="ignore"):
            results[content] = read()
    assert 0 < len(results) < len(mutants)
    return results


@pytest.mark.parametrize("make", [models.branching, models.conditional, models.two_signatures])
def test_a_mutated_model_answers_as_on_stock_litert_or_is_refused(make):
    specs, answered, refused = Session(make()).inputs, 0, 0
    inputs = [np.ones(spec.shape, spec.dtype) for spec in specs]
    for content in mutations(make(), 400):
        try:
            with Session(content) as session:
                if [spec.shape for spec in session.inputs] != [spec.shape for spec in specs]:
                    continue  # it may ask for gigabytes
                outputs = session.run(*inputs)
        except OptapError:
            refused += 1
            continue
        with suppress(UnicodeDecodeError):  # stock LiteRT cannot list a tensor whose name is not UTF-8
            models.assert_identical(outputs, models.StockLiteRt(content).run(*inputs))
            answered += 1
    assert answered >= 20
    assert refused >= 200


def aliased_model(subgraphs=1, tensors=1, name="x", rank=1):
    """Every subgraph is the same table, and so is every tensor."""
    builder = flatbuffers.Builder()

    def repeated(table, count):
        builder.StartVector(4, count, 4)
        for _ in range(count):
            builder.PrependUOffsetTRelative(table)
        return builder.EndVector()

    tensor = schema.TensorT()
    tensor.name, tensor.shape = name, np.ones(rank, np.int32)
    vector = repeated(tensor.Pack(builder), tensors)
    schema.SubGraphStart(builder)
    schema.SubGraphAddTensors(builder, vector)
    vector = repeated(schema.SubGraphEnd(builder), subgraphs)
    schema.ModelStart(builder)
    schema.ModelAddSubgraphs(builder, vector)
    builder.Finish(schema.ModelEnd(builder), b"TFL3")
    return bytes(builder.Output())


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"subgraphs": 3000, "tensors": 3000}, "more tables"),
        ({"tensors": 1000, "name": "x" * 50_000}, "times its size"),
        ({"tensors": 1000, "rank": 10_000}, "times its size"),
        ({"rank": 65}, "more axes"),
    ],
)
def test_a_model_beyond_a_limit_is_refused(sizes, cause):
    with pytest.raises(ModelError, match=cause):
        Session(aliased_model(**sizes))


def test_a_vector_longer_than_the_file_is_refused():
    content = bytearray(NEGATE)
    root = schema.Model.GetRootAs(content)._tab
    struct.pack_into("<I", content, root.Vector(root.Offset(8)) - 4, 2**31)  # the number of subgraphs
    with pytest.raises(ModelError, match="more tables"):
        Session(content)


@pytest.mark.parametrize("name", ["MANIFEST", "config.cfg"])
def test_a_mutated_package_gives_the_clean_answer_or_is_refused(tmp_path, name):
    def run():
        with Session(tmp_path) as session:
            return session.run(x)

    x = models.noise(1, 4)
    models.package(tmp_path, NEGATE, models.chain("ABS"), config=CONFIG)
    for outputs in read_mutations(tmp_path / "metadata" / name, run).values():
        models.assert_identical(outputs, [np.abs(x)])


@pytest.mark.parametrize(
    "text",
    ["[" * 100_000, "9" * 5000, json.dumps({"models": ["m" * 5000]}), json.dumps({"models": ["\ud800"]})],
    ids=["deep", "long number", "long name", "half a character"],
)
def test_an_outlandish_manifest_is_refused(tmp_path, text):
    (models.package(tmp_path, NEGATE) / "metadata/MANIFEST").write_text(text)
    with pytest.raises(ModelError):
        Session(tmp_path)


@pytest.mark.parametrize("name", ["minmax.bin", "minmax.bin.optap"])
def test_mutated_ranges_are_read_or_refused(tmp_path, name):
    with MinMaxSink(tmp_path / "minmax.bin") as sink, Session(NEGATE) as session:
        session.attach(MinMaxRecorder(sink))
        for last in (4, np.nan, np.inf):
            session.run(np.array([[1, 2, 3, last]], np.float32))
    if name == "minmax.bin":  # with the companion's checksums, every mutant would be refused
        (tmp_path / "minmax.bin.optap").write_bytes(b"")

    def read():
        return read_ranges(tmp_path / "minmax.bin").ranges()

    if name == "minmax.bin":  # as onert writes it; with the companion's checksums no mutant would be read
        (tmp_path / "minmax.bin.optap").unlink()
    clean, results = read(), read_mutations(tmp_path / name, read).values()
    assert clean in results
    assert all(low <= high for ranges in results for low, high in ranges.values())


def test_mutated_times_are_read_or_refused(tmp_path):
    path = tmp_path / "exec_time.json"
    path.write_text(json.dumps(TIMES))
    results = read_mutations(path, lambda: read_exec_times(path).records("cpu", "Add", False))
    for content, records in results.items():
        written = json.loads(content.lower().strip() or "{}").get("cpu", {}).get("add", {}).get("0", [])
        assert records == dict(written)


@pytest.mark.parametrize(
    "table", ["events", "counters", "calls", "sources", "models", "operators", "operator_facts", "drops"]
)
def test_a_mutated_log_gives_no_wrong_row_and_no_silent_loss(tmp_path, table):
    def rows():
        if table in DESCRIPTIONS:
            return list(read_catalog(tmp_path).tables[table].values())
        return {"events": read_events, "counters": read_counters, "calls": read_calls}[table](
            tmp_path
        ).to_pylist()

    with ArrowSink(tmp_path) as log, Session(NEGATE) as session:
        session.attach(TracingObserver(log), sample=Every(2))
        session.bus.counters.select([BuiltinCounter.INFERENCES_RUN], period_us=10**9)
        with refusing_events(log):  # so that there is a table of drops
            session.run(models.noise(1, 4))
        for _ in range(2):
            session.run(models.noise(1, 4))
        session.bus.counters.capture()
    clean, (path,) = rows(), (tmp_path / table).glob("*.arrow")
    assert clean
    read_count = 0
    for content in mutations(path.read_bytes()):
        path.write_bytes(content)
        with suppress(OptapError), warnings.catch_warnings(record=True, action="always") as caught:
            found = rows()
            assert found == clean[: len(found)]
            assert found == clean or any(w.category is DamagedLogWarning for w in caught)
            read_count += 1
    assert read_count >= 250  # damage to one segment costs that segment, not the log


@pytest.fixture
def unsealed(tmp_path):
    """What a kill leaves: a segment of three batches of a run each, and its size after each."""
    bus, sizes = Bus(), []
    with ArrowSink(tmp_path) as log, bus.attach(TracingObserver(log)):
        for _ in range(3):
            serve(bus)
            log.flush()
            (path,) = tmp_path.glob("events/*")
            sizes.append(path.stat().st_size)
        content = path.read_bytes()
    next(tmp_path.glob("events/*")).unlink()
    path.write_bytes(content)
    return path, sizes


def test_a_mutated_unsealed_segment_loses_only_its_end_in_silence(tmp_path, unsealed):
    path, sizes = unsealed
    whole, clean = path.read_bytes(), read_events(tmp_path).to_pylist()
    read_count = 0
    for content in mutations(whole):
        path.write_bytes(content)
        with suppress(OptapError), warnings.catch_warnings(record=True, action="always") as caught:
            found = read_events(tmp_path).to_pylist()
            assert found == clean[: len(found)]
            if whole.startswith(content):
                assert (len(found), caught) == (3 * sum(size <= len(content) for size in sizes), [])
            else:
                assert len(found) >= 6 or any(w.category is DamagedLogWarning for w in caught)
            read_count += 1
    assert read_count >= 250


def test_a_column_marked_as_never_null_is_read(tmp_path, unsealed):
    path, _ = unsealed
    table = read_events(tmp_path)
    schema = table.schema.set(0, table.schema.field(0).with_nullable(False))
    with pa.ipc.new_file(path, schema) as writer:
        writer.write_table(table.cast(schema))
    assert read_events(tmp_path) == table


@pytest.mark.parametrize("read", [read_samples, read_targets])
@pytest.mark.parametrize(
    ("name", "save"), [("x.npy", np.save), ("x.npz", np.savez), ("x.npz", np.savez_compressed)]
)
def test_mutated_samples_are_read_or_refused(tmp_path, name, save, read):
    clean = models.noise(3, 1, 4)
    save(tmp_path / name, clean)
    with Session(NEGATE) as session:
        results = read_mutations(tmp_path / name, lambda: list(read(tmp_path / name, session.inputs)))
    for content, samples in results.items():
        with warnings.catch_warnings(action="ignore"):  # only an .npz has a checksum
            written = clean if name == "x.npz" else np.load(io.BytesIO(content))
        np.testing.assert_array_equal(np.ravel(samples), written.astype(np.float32).ravel())


def test_a_damaged_zip_directory_is_refused_by_name(tmp_path):
    path = tmp_path / "x.npz"
    np.savez(path, models.noise(3, 1, 4))
    path.write_bytes(path.read_bytes()[:-6] + struct.pack("<IH", 2**24, 0))  # the directory's offset
    with Session(NEGATE) as session, pytest.raises(InputError, match=r"x\.npz: not a whole"):
        list(read_samples(path, session.inputs))


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_pickled_samples_are_refused(tmp_path, name, save):
    save(tmp_path / name, np.array([Tripwire()]))
    with Session(NEGATE) as session, pytest.raises(InputError, match="plain numbers"):
        list(read_samples(tmp_path / name, session.inputs))


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        str.upper,
        str.lower,
        lambda text: "\n \n" + text.replace("\n", " \t\n\n  ").replace("=", " = "),
    ],
    ids=["BOM", "CRLF", "upper", "lower", "blanks"],
)
def test_untidy_text_gives_the_clean_result(tmp_path, retype):
    def read():
        with Session(tmp_path) as session:
            return session.config, session.inputs, read_exec_times(times).records("cpu", "Add", False)

    models.package(tmp_path, NEGATE, NEGATE, config=CONFIG)
    times, manifest = tmp_path / "exec_time.json", tmp_path / "metadata/MANIFEST"
    times.write_text(json.dumps(TIMES, indent=1))
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), indent=1))
    clean = read()
    for path in (times, manifest, tmp_path / "metadata/config.cfg"):
        path.write_bytes(retype(path.read_text()).encode())
    assert read() == clean


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (X.astype(np.float64), "is float64"),
        (X.astype(np.uint8), "is uint8"),
        (np.asfortranarray(X), None),
        (X.astype(">f4"), None),
        (X[0], "batch axis"),
    ],
)
def test_other_forms_of_an_input_give_the_clean_result_or_the_cause(tmp_path, array, cause):
    np.save(tmp_path / "x.npy", array)
    with Session(models.chain("NEG", shape=X.shape)) as session:
        (sample,) = read_samples(tmp_path / "x.npy", session.inputs)
        models.assert_identical(session.run(*sample), [-X])
        if cause:
            with pytest.raises(InputError, match=cause):
                session.run(array)
        else:
            models.assert_identical(session.run(array), [-X])


def test_a_time_given_as_text_is_named(tmp_path):
    (tmp_path / "exec_time.json").write_text('{"cpu": {"Add": {"0": [["16", 3]]}}}')
    with pytest.raises(OptapError, match="'16', 3] is not a pair of numbers"):
        read_exec_times(tmp_path / "exec_time.json")
