"""A NaN watch on a tap misses no run, and a twin has the application's weights or refuses."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import optap
from instrument import NonFiniteWatch
from runtime import PlanError, tap
from runtime.engines.twins import MAX_WAITING_RUNS, Twin
from runtime.tuning.capture import Capture, read_capture
from tests.instrument.observers.test_nonfinite import CASES, model_of
from tests.runtime.engines.onnxruntime.common import (
    OPERATORS,
    TENSORS,
    Listener,
    X,
    dense,
    onnx,
    onnxruntime,
    opened,
    parsed,
)

HIDDEN = "g (float[N, 32] x) => (int64[N, 1] y) { a = Neg(x) r = Sqrt(a) y = ArgMax<axis = 1>(r) }"
SHOWN = "g (float[N, 32] x) => (float[N, 32] y) { a = Neg(x) r = Sqrt(a) y = Neg(r) }"
GOOD = -np.ones((2, 32), np.float32)
PARALLEL = {"execution_mode": onnxruntime.ExecutionMode.ORT_PARALLEL, "inter_op_num_threads": 2}


@pytest.fixture
def twin_gate(monkeypatch):
    """The twin does nothing until this is set."""
    gate, run = threading.Event(), Twin._run
    monkeypatch.setattr(Twin, "_run", lambda *arguments: gate.wait(30) and run(*arguments))
    return gate


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("body", "x", "culprit"), [*CASES, ("y = Add(x, x)", -0.9, "Add")])
def test_the_scan_tells_accidents_from_masks(body, x, culprit, dtype):
    x = np.array(x, dtype) * {100: 10, -0.9: np.finfo(dtype).max}.get(np.max(x), 1)
    session = opened(model_of(body, dtype).SerializeToString())
    with tap(session) as tapped:
        tapped.attach(watch := NonFiniteWatch())
        for value in (1, 1, x):
            session.run(None, {"x": np.full((2, 2), value, dtype)})
    assert (watch.finding and watch.finding.tensor.operator_type) == culprit
    assert watch.runs_with_bad_inputs == np.isnan(x).any()


@pytest.mark.parametrize("company", [None, OPERATORS, TENSORS])
def test_one_hidden_nan_among_threads_is_found_with_its_inputs(company, twin_gate):
    session, watch = opened(parsed(HIDDEN).SerializeToString()), NonFiniteWatch()

    def serve(thread):
        x = GOOD.copy()
        for turn in range(50):
            x[1, 5] = 7 if (thread, turn) == (2, 40) else -1
            with optap.annotate(turn=turn):
                session.run(None, {"x": x})

    with tap(session) as tapped, ThreadPoolExecutor(4) as pool:
        subscription = tapped.attach(watch)
        if company:
            tapped.attach(Listener(company))
        list(pool.map(serve, range(4)))
        twin_gate.set()
    found = watch.finding
    assert (found.tensor.name, found.tensor.index, found.nans, found.attributes) == ("r", 1, 1, {"turn": 40})
    assert found.inputs["x"][1, 5] == 7 and subscription.error is None
    assert bool(tapped.skipped_runs) == (company == TENSORS)


def test_bound_inputs_are_told_from_an_operators_fault():
    session, watch = opened(parsed(SHOWN).SerializeToString()), NonFiniteWatch()
    with tap(session) as tapped:
        tapped.attach(watch)
        for x in (GOOD, GOOD * np.nan, -GOOD):
            binding = session.io_binding()
            binding.bind_cpu_input("x", x)
            binding.bind_output("y")
            session.run_with_iobinding(binding)
    assert (watch.finding.run, watch.runs_with_bad_inputs, watch.finding.inputs["x"].min()) == (2, 1, 1)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_fused_kernel_is_told_apart_if_a_twin_can_be_had(is_given):
    model, bias, options = dense(), np.full(16, np.inf, np.float32), onnxruntime.SessionOptions()
    if is_given:
        options.add_external_initializers(["b"], [value := onnxruntime.OrtValue.ortvalue_from_numpy(bias)])
        onnx.external_data_helper.set_external_data(model.graph.initializer[1], "absent.bin")
        model.graph.initializer[1].ClearField("raw_data")
    else:
        model.graph.initializer[1].raw_data = bias.tobytes()
    session, watch = onnxruntime.InferenceSession(model.SerializeToString(), options), NonFiniteWatch()
    with tap(session) as tapped:
        subscription = tapped.attach(watch)
        session.run(None, {"x": X})
    assert (watch.finding.infinities, subscription.error) == (48, None)
    assert watch.finding.tensor.operator_type == ("FusedGemm" if is_given and value else "Add")


def test_a_twin_that_is_behind_still_gets_a_run_with_bad_outputs(twin_gate):
    session, watch, x = opened(parsed(SHOWN).SerializeToString(), **PARALLEL), NonFiniteWatch(), GOOD.copy()
    with tap(session) as tapped:
        tapped.attach(watch)
        for turn in range(MAX_WAITING_RUNS + 5):
            x[0, 0] = 3 if turn == MAX_WAITING_RUNS + 2 else -1
            session.run(None, {"x": x})
        twin_gate.set()
    assert (watch.finding.tensor.name, watch.finding.inputs["x"][0, 0], tapped.skipped_runs) == ("r", 3, 4)


def with_other_weights(way, folder):
    """Return a session whose `w` is not its file's, a call of it, and what must stay alive."""
    path, options, run_options = folder / "m.onnx", onnxruntime.SessionOptions(), None
    weights, other = np.eye(32, dtype=np.float32), 100 * np.eye(32, dtype=np.float32)
    text = "g (float[N, 32] x%s) => (float[N, 32] y) { y = MatMul(x, w) }"
    model = parsed(text % (", float[32, 32] w" * (way in ("feed", "adapter"))), w=weights)
    onnx.save(model, path, save_as_external_data=way in ("external", "memory"), location="w.bin")
    kept = [value := onnxruntime.OrtValue.ortvalue_from_numpy(other), other]
    options.log_severity_level = 4
    if way == "initializer":
        options.add_initializer("w", value)
    elif way == "external":
        options.add_external_initializers(["w"], [value])
    elif way == "memory":
        options.add_external_initializers_from_files_in_memory(["w.bin"], [other], [other.nbytes])
    elif way == "adapter":
        (adapter := onnxruntime.AdapterFormat()).set_parameters({"w": value})
        adapter.export_adapter(str(folder / "a.onnx_adapter"))
        kept.append(lora := onnxruntime.LoraAdapter())
        lora.Load(str(folder / "a.onnx_adapter"))
        (run_options := onnxruntime.RunOptions()).add_active_adapter(lora)
    session = onnxruntime.InferenceSession(path, options)
    if way == "replaced":
        onnx.save(parsed(text % "", w=other), path)
    feeds = {"x": X, "w": other} if way == "feed" else {"x": X}
    return session, lambda: session.run(None, feeds, run_options)[0], kept


WAYS = "initializer", "external", "memory", "adapter", "replaced", "feed", "none"


@pytest.mark.parametrize("way", WAYS)
def test_the_twin_has_the_sessions_weights_or_refuses(way, tmp_path):
    (session, call, _kept), listener = with_other_weights(way, tmp_path), Listener(TENSORS)
    with tap(session) as tapped:
        subscription = tapped.attach(listener)
        assert subscription.active == (way not in WAYS[:3])
        y = call()
    assert np.allclose(y, X if way in ("replaced", "none") else 100 * X)
    if way in ("feed", "none"):
        assert np.array_equal(listener.tensors["y"], y) and subscription.error is None
    else:
        assert isinstance(subscription.error, PlanError) and not listener.tensors


@pytest.mark.parametrize("way", WAYS)
def test_tune_leaves_out_a_model_whose_weights_it_lacks(way, tmp_path):
    session, call, _kept = with_other_weights(way, tmp_path)
    for name in "models", "uses", "problems":
        (tmp_path / name).mkdir()
    Capture(tmp_path).take(session)
    call()
    subjects, notes = read_capture(tmp_path)
    assert (len(subjects), "other weights" in "".join(notes)) == (
        (1, False) if way in WAYS[-2:] else (0, True)
    )
