import numpy as np
import pytest

import sinks
from instrument import EventType, NonFiniteWatch
from runtime import Config, Session, quantization
from runtime.calibration import calibrate
from runtime.errors import InferenceError, ModelError
from runtime.model.loading import load_model
from tests.runtime.engines.onnxruntime.common import (
    OPERATORS,
    TENSORS,
    Listener,
    X,
    dense,
    onnx,
    onnxruntime,
    parsed,
)


def assert_same_as_bare(source, *requests):
    """Unobserved, and for each audience. Returns the listener that heard everything."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    bare = onnxruntime.InferenceSession(source, options)
    with Session(source) as session:
        for mask in (EventType.DEFAULT, OPERATORS, TENSORS, OPERATORS | TENSORS):
            listener = Listener(mask)
            with session.attach(listener) as tap:
                for feeds in requests:
                    for ours, theirs in zip(session.run(feeds), bare.run(None, feeds), strict=True):
                        np.testing.assert_array_equal(ours, theirs)
                assert tap.error is None
    assert listener.operators
    assert listener.tensors
    return listener


def test_a_fused_kernel_names_the_nodes_that_it_covers():
    event = assert_same_as_bare(dense().SerializeToString(), {"x": X[:1]}, {"x": X}).operators[-3]
    assert (event.metadata1, event.operator.covers) == (0, ("m", "a", "y"))
    assert (event.operator.backend, event.operator.output_shapes) == ("CPUExecutionProvider", ((3, 16),))
    assert event.operator.input_shapes == ((3, 32), (32, 16), (16,))
    assert event.operator.size_bytes == 4 * (3 * 32 + 32 * 16 + 16 + 3 * 16)


def test_if_reads_the_outer_scope():
    model = parsed("""g (float[N, 32] x, bool c) => (float[N, 32] y) {
        e = Exp(x)
        y = If(c) <then_branch = t () => (float[N, 32] a) { a = Neg(e) },
                   else_branch = f () => (float[N, 32] b) { b = Add(e, x) }> }""").SerializeToString()
    heard = assert_same_as_bare(model, *({"x": X, "c": np.array(c)} for c in (True, False)))
    assert [event.tag for event in heard.operators] == ["Exp", "Neg", "If", "Exp", "Add", "If"]
    assert len(load_model(model).subgraphs) == 3


def test_a_loop_carries_explicit_state():
    model = parsed("""g (float[3, 32] x, float[3, 32] state, int64 n) => (float[3, 32] next) {
        next = Loop(n, , state) <body = b (int64 i, bool go, float[3, 32] s) => (bool on, float[3, 32] t) {
            on = Identity(go) t = Add(s, x) }> }""").SerializeToString()
    assert_same_as_bare(model, *({"x": X, "state": X * n, "n": np.array(n)} for n in (0, 3)))


def test_external_data_is_run_and_hashed(tmp_path):
    paths = [tmp_path / name / "m.onnx" for name in "ab"]
    for seed, path in enumerate(paths):
        path.parent.mkdir()
        onnx.save(dense(seed), path, save_as_external_data=True, location="m.data", size_threshold=0)
    assert_same_as_bare(paths[0], {"x": X})
    assert load_model(paths[0]).hash != load_model(paths[1]).hash
    with pytest.raises(ModelError, match="by its path"):
        load_model(paths[0].read_bytes())
    paths[0].with_suffix(".data").unlink()
    with pytest.raises(ModelError, match="missing"):
        load_model(paths[0])


def test_a_damaged_file_and_an_absent_provider_are_model_errors():
    content = dense().SerializeToString()
    with pytest.raises(ModelError, match="damaged"):
        load_model(content[:200])
    with pytest.raises(ModelError, match="no OtherProvider"):
        Session(content, Config(providers=("OtherProvider",))).prepare()


def test_a_bad_request_fails_quietly_and_the_observer_stays(capfd):
    model = parsed("g (float[N] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }").SerializeToString()
    with Session(model, Config(backends=("onnxruntime",))) as session:
        tap = session.attach(Listener(OPERATORS))
        with pytest.raises(InferenceError):
            session.run(X[0], [99])
        assert session.run(X[0], [2])[0] == X[0, 2]
        assert tap.error is None
    assert not capfd.readouterr().err


def test_the_watch_finds_the_first_nan():
    model = parsed("g (float[N, 32] x) => (float[N, 32] y) { root = Sqrt(x) y = Tanh(root) }")
    watch = NonFiniteWatch()
    with Session(model.SerializeToString()) as session, session.attach(watch):
        session.run(X)
    assert "Sqrt" in str(watch.finding)


def test_recorded_ranges_give_a_close_int8_model(tmp_path):
    model, samples = dense().SerializeToString(), [[X], [X[:2]]]
    with Session(model) as session:
        calibrate(session, samples, tmp_path / "ranges")
    assert (X.min(), X.max()) in sinks.read_ranges(tmp_path / "ranges").ranges("absolute").values()
    out = quantization.quantize(model, tmp_path / "ranges", tmp_path / "q.onnx", rule="absolute")
    assert 15 < quantization.verify(model, out, samples).sqnr_db < 100


def test_the_command_line_profiles_without_inputs(optap, tmp_path):
    onnx.save(dense(), tmp_path / "m.onnx")
    assert "Gemm" in optap("profile", "m.onnx").stdout


@pytest.mark.parametrize("name", ["silero_vad", "magika_v3_3", "ultraface_rfb_320"])
def test_the_corpus_answers_as_bare_onnxruntime_does(corpus, name):
    generator = np.random.default_rng(0)
    feeds = {
        "silero_vad": {
            "input": generator.random((1, 576), np.float32),
            "state": np.zeros((2, 1, 128), np.float32),
            "sr": np.array(16000),
        },
        "magika_v3_3": {"bytes": generator.integers(0, 256, (1, 2048), np.int32)},
        "ultraface_rfb_320": {"input": generator.random((1, 3, 240, 320), np.float32)},
    }[name]
    events = assert_same_as_bare(corpus / "models" / f"{name}.onnx", feeds).operators
    assert len({(event.metadata2, event.metadata1) for event in events}) == len(events)
    assert all(event.metadata1 >= 0 or event.operator.name.startswith("layout change") for event in events)


@pytest.fixture(scope="module")
def minilm():
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:
        pytest.skip(f"MiniLM cannot be downloaded: {error}")


def padded_sentence(length):
    ids = np.random.default_rng(length).integers(1000, 30000, (1, length))
    mask = (np.arange(length) < length - 3).astype(np.int64)[None]
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def test_minilm_answers_as_bare_onnxruntime_does(minilm):
    events = assert_same_as_bare(minilm, padded_sentence(8), padded_sentence(20)).operators
    assert min(event.metadata1 for event in events) >= 0
    sizes = {(event.tag, len(event.operator.covers)) for event in events if event.operator.covers}
    assert sizes == {("LayerNormalization", 9), ("BiasGelu", 6), ("FusedMatMul", 2)}


def test_minilm_is_quantized_from_padded_sentences_of_any_length(minilm, tmp_path):
    samples = [list(padded_sentence(length).values()) for length in (8, 20, 33)]
    with Session(minilm) as session:
        calibrate(session, samples, tmp_path / "ranges")
    out = quantization.quantize(minilm, tmp_path / "ranges", tmp_path / "q.onnx")
    report = quantization.verify(minilm, out, samples)
    assert report.sqnr_db > 3
    assert report.quantized_size_bytes < 0.7 * report.float_size_bytes


@pytest.mark.parametrize("mask", [EventType.DEFAULT, OPERATORS, TENSORS])
def test_sequences_optionals_and_text_pass_through(mask, caplog):
    model = parsed("""
        g (seq(float[2]) s, optional(float[2]) o, float[2] x) => (seq(float[2]) t, bool has, string[2] text) {
            n = Neg(x)
            t = SequenceInsert(s, n)
            has = OptionalHasElement(o)
            text = Cast<to = 8>(n)
        }""")
    x = np.array([1, 2], np.float32)
    with Session(model.SerializeToString()) as session, session.attach(Listener(mask)) as tap:
        grown, has, text = session.run([x], None, x)
        assert (has, text.tolist()) == (False, ["-1", "-2"])
        grown, has, _ = session.run_async(grown, x, x).result()
        assert has and np.array_equal(grown.item(), [x, -x, -x])
        assert tap.error is None
    assert not caplog.records


def test_a_type_that_numpy_lacks_is_served_but_not_stepped():
    model = parsed(
        "g (float[3, 32] x) => (float[32, 3] y) { b = Cast<to = 16>(x) t = Transpose(b) y = Cast<to = 1>(t) }"
    )
    with Session(model.SerializeToString(), Config(timing="stepwise")) as session:
        (answer,) = session.run(X)
        assert "bfloat16" in str(session.attach(Listener(OPERATORS)).error)
        np.testing.assert_array_equal(session.run(X)[0], answer)
