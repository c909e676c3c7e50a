import importlib
import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from instrument import OptapError
from runtime import Session, calibrate, sample
from runtime.model.graph import Model, Operator, Subgraph, Tensor
from runtime.model.loading import load_model
from runtime.model.tflite_writer import write_tflite
from runtime.quantization import QuantizationError, Sandbox, quantize, quantize_with_outcome, verify
from runtime.quantization.recipe import CrashError

HERE = Path(__file__).parent


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


ROWS = [[noise(4, 8, seed=seed)] for seed in range(30)]


@pytest.fixture(scope="module")
def planted():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(HERE)
        yield importlib.import_module("planted_faults")


@pytest.fixture(scope="module")
def shared_sandbox(planted):
    with planted.FaultySandbox() as sandbox:
        yield sandbox


@pytest.fixture
def sandbox(shared_sandbox):
    shared_sandbox.fault = None
    return shared_sandbox


def onnx_model(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    return model.SerializeToString()


def onnx_chain():
    text = "g (float[N,8] x) => (float[N,8] y) {a = Gemm(x, u, c) b = Gemm(a, v, c) y = Gemm(b, w, c)}"
    return onnx_model(text, c=noise(8), **{name: noise(8, 8, seed=i) / 3 for i, name in enumerate("uvw")})


def tflite_chain(*, has_mask=False):
    """Three dense layers; with a mask, a second input is added to them before a softmax."""
    tensors = [Tensor(f"t{i}", "float32", (4, 8)) for i in range(4 + 3 * has_mask)]
    operators = []
    for i in range(3):
        tensors += [Tensor.constant(f"w{i}", noise(8, 8, seed=i) / 3), Tensor.constant(f"b{i}", noise(8))]
        reads = i, len(tensors) - 2, len(tensors) - 1
        operators.append(Operator(i, "FULLY_CONNECTED", reads, (i + 1,), {}, "FullyConnectedOptions"))
    if has_mask:
        operators.append(Operator(3, "ADD", (3, 4), (5,), {}, "AddOptions"))
        operators.append(Operator(4, "SOFTMAX", (5,), (6,), {"beta": 1.0}, "SoftmaxOptions"))
    inputs = (0, 4) if has_mask else (0,)
    return write_tflite(
        Model((Subgraph(0, tuple(tensors), tuple(operators), inputs, operators[-1].outputs),))
    )


def outcome_of(model, calibration, folder, sandbox, **options):
    with Session(model) as session:
        calibrate(session, calibration, folder / "ranges")
    return quantize_with_outcome(model, folder / "ranges", folder / "out", sandbox=sandbox, **options)


@pytest.mark.parametrize(
    ("make", "fault", "said"),
    [
        (onnx_chain, "abort", "signal"),
        (onnx_chain, "truncation", "failed"),
        (onnx_chain, "garbage", "quantized alone"),
        (tflite_chain, "exception", "lost"),
        (tflite_chain, "garbage", "quantized alone"),
        (tflite_chain, "integer_ends", "came out as int8, not float32"),
    ],
)
def test_a_broken_operator_alone_stays_in_float(planted, sandbox, tmp_path, make, fault, said):
    sandbox.fault, sandbox.place = getattr(planted, fault), (0, 1)
    outcome = outcome_of(make(), ROWS, tmp_path, sandbox)
    assert outcome.recipe.keep_float == {(0, 1)}
    (repair,) = outcome.repairs
    assert "operator 1 (" in repair and said in repair
    assert outcome.integer_share.integer_operators == 2
    assert verify(make(), outcome.path, ROWS).sqnr_db > 25


def test_nothing_is_written_if_no_repair_helps(planted, sandbox, tmp_path):
    sandbox.fault, sandbox.place = planted.truncation, None
    with pytest.raises(QuantizationError, match="whichever operators stay in float"):
        outcome_of(tflite_chain(), ROWS, tmp_path, sandbox)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("make", [onnx_chain, tflite_chain])
def test_drawn_inputs_that_clip_make_no_island(sandbox, tmp_path, make):
    """The real inputs lie along the one direction that the first layer all but ignores."""
    weights = noise(8, 8) if make is tflite_chain else noise(8, 8).T
    faint = np.linalg.svd(weights)[2][-1] * 100
    rows = [[noise(4, 1, seed=seed) * faint] for seed in range(30)]
    outcome = outcome_of(make(), rows, tmp_path, sandbox)
    assert outcome.repairs == ()
    assert verify(make(), outcome.path, [[noise(4, 8) * 50]]).sqnr_db < 10


@pytest.mark.parametrize("value", [-np.inf, -3e38, -1e9, -1e4])
def test_a_mask_keeps_its_effect(sandbox, tmp_path, value):
    model = tflite_chain(has_mask=True)
    rows = [[x, np.triu(np.full((4, 8), value, np.float32), 3)] for (x,) in ROWS]
    outcome = outcome_of(model, rows, tmp_path, sandbox)
    assert verify(model, outcome.path, [[x, np.maximum(mask, -3e38)] for x, mask in rows]).sqnr_db > 20
    assert outcome.integer_share.integer_operators >= 3


def test_a_model_that_takes_no_drawn_input_is_said_to_be_untried(sandbox, tmp_path):
    text = "g (float[N] x) => (float[3,8] y) <int64[2] s = {3, 7}> {a = Reshape(x, s) y = MatMul(a, w)}"
    model, options = onnx_model(text, w=noise(7, 8)), {"scheme": "weight-only", "sandbox": sandbox}
    assert "not run" in quantize_with_outcome(model, None, tmp_path / "a", **options).repairs[0]
    samples = [[noise(21, seed=seed)] for seed in range(8)]
    assert quantize_with_outcome(model, None, tmp_path / "b", samples=samples, **options).repairs == ()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"min_sqnr_db": 20}, "needs samples"),
        ({"min_same_answers": 90, "samples": ROWS}, "from 0 to 1"),
        ({"samples": []}, "no samples"),
        ({"samples": [*ROWS, [noise(3)]]}, "^input .* must be float32"),
        ({"samples": ROWS, "signature": "other"}, "no signature"),
    ],
)
def test_bad_requests_are_refused(sandbox, tmp_path, options, cause):
    with pytest.raises(OptapError, match=cause):
        outcome_of(tflite_chain(), ROWS, tmp_path, sandbox, **options)
    assert not (tmp_path / "out").exists()


def test_a_loaded_model_and_endless_samples_are_quantized_in_silence(tmp_path, capfd):
    quantize(
        load_model(tflite_chain()), None, tmp_path / "q", scheme="float16", samples=itertools.cycle(ROWS)
    )
    assert capfd.readouterr() == ("", "")
    assert verify(tflite_chain(), tmp_path / "q", ROWS).sqnr_db > 40


def test_an_endless_loop_is_a_crash(planted):
    with Sandbox() as sandbox:
        with pytest.raises(CrashError, match="never finished"):
            sandbox.call(planted.spin)
        assert sandbox.call(bool)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_sandbox_dies_with_its_parent():
    program = "import planted_faults as p; p.Sandbox().call(p.wait, progress=print)"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(HERE), str(HERE.parents[2])])}
    with subprocess.Popen([sys.executable, "-uc", program], stdout=subprocess.PIPE, env=env) as parent:
        status = Path(f"/proc/{int(parent.stdout.readline().split()[0])}/status")
        assert "zombie" not in status.read_text()
        parent.kill()
    for _ in range(600):
        try:
            if "zombie" in status.read_text():
                return
        except OSError:
            return
        time.sleep(0.05)
    pytest.fail("the sandbox outlived its parent")


def test_the_command_meets_a_target_or_says_that_it_cannot(optap, tmp_path):
    images = sample.digits()[0][:60]
    np.save(tmp_path / "x.npy", images)
    with Session(sample.MODEL) as session:
        calibrate(session, images[:, None, None], tmp_path / "r")
    command = "quantize", sample.MODEL, "--ranges", "r", "--inputs", "x.npy", "--out", "q", "--force"
    said = optap(*command, "--min-same-answers", 0.9).stdout
    assert "The target is reached" in said and "compute in integers" in said
    assert "out of reach" in optap(*command, "--min-sqnr-db", 201, status=1).stdout


@pytest.mark.parametrize("value", [-np.inf, -1e9])
def test_a_mask_between_onnx_convolutions_keeps_its_effect(sandbox, tmp_path, value):
    text = """g (float[1,4,8,8] x, float[1,4,8,8] m) => (float[1,4,8,8] y) {
        a = Conv(x, v) b = Add(a, m) c = Sigmoid(b) d = Softmax(b) e = Add(c, d) y = Conv(e, w) }"""
    model = onnx_model(text, v=noise(4, 4, 1, 1), w=noise(4, 4, 1, 1, seed=1))
    mask = np.triu(np.full((1, 4, 8, 8), value, np.float32), 1)
    rows = [[noise(1, 4, 8, 8, seed=seed), mask] for seed in range(20)]
    outcome = outcome_of(model, rows, tmp_path, sandbox)
    assert verify(model, outcome.path, [[x, np.maximum(m, -3e38)] for x, m in rows]).sqnr_db > 20
