from pathlib import Path

import numpy as np
import pytest

from instrument import UsageError
from runtime import Config, ModelError, PlanError, Session, calibrate
from runtime.quantization import quantize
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

DENSE = dense().SerializeToString()
UNFUSED = ["MatMul", "Add", "Relu"]


def bare(model):
    return onnxruntime.InferenceSession(model).run(None, {"x": X})[0]


def observed(model, config=None, mask=OPERATORS, x=X):
    listener = Listener(mask)
    with Session(model, config) as session, session.attach(listener) as subscription:
        (listener.answer,) = session.run(x)
        assert subscription.error is None
    listener.tags = [event.tag for event in listener.operators]
    return listener


def unoptimised():
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def save_in_cache(folder):
    """Save the dense model as Hugging Face's cache would, and return its path."""
    blobs, snapshot = folder / "blobs", folder / "snapshots/abc"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    onnx.save(dense(), blobs / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for name, blob in (("model.onnx", "111"), ("model.onnx_data", "222")):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    return snapshot / "model.onnx"


def save_sparse(folder):
    model, helper = dense(), onnx.numpy_helper
    del model.graph.initializer[0]
    places = np.array([[row, row // 2] for row in range(32)])
    values = helper.from_array(np.linspace(-1, 1, 32, dtype=np.float32), "w")
    model.graph.sparse_initializer.append(
        onnx.helper.make_sparse_tensor(values, helper.from_array(places), [32, 16])
    )
    onnx.save(model, folder / "sparse.onnx")
    return folder / "sparse.onnx"


@pytest.mark.parametrize("timing", ["auto", "stepwise"])
@pytest.mark.parametrize(
    "options",
    [unoptimised(), {"graph_optimization_level": "none"}, "graph_optimization_level=ORT_DISABLE_ALL"],
)
def test_options_reach_the_serving_session_and_its_twins(options, timing):
    listener = observed(DENSE, Config(onnx_options=options, timing=timing), OPERATORS | TENSORS)
    assert listener.tags == UNFUSED
    assert {"m", "a"} <= listener.tensors.keys()


def test_a_config_entry_takes_effect():
    options = {"optimization.disable_specified_optimizers": "MatMulAddFusion"}
    assert observed(DENSE, Config(onnx_options=options)).tags == UNFUSED


@pytest.mark.parametrize("threads", [{}, {"threads": 2}])
def test_the_users_options_stay_unchanged_and_only_the_serving_session_writes(tmp_path, threads):
    options, saved = unoptimised(), tmp_path / "optimised.onnx"
    options.optimized_model_filepath = str(saved)
    listener = observed(save_in_cache(tmp_path), Config(onnx_options=options, **threads), TENSORS)
    np.testing.assert_allclose(listener.answer, bare(DENSE), atol=1e-5)
    assert (options.optimized_model_filepath, options.intra_op_num_threads) == (str(saved), 0)
    with pytest.raises(RuntimeError):
        options.get_session_config_entry("session.model_external_initializers_file_folder_path")
    assert [output.name for output in onnx.load(saved, load_external_data=False).graph.output] == ["y"]


def test_the_users_own_profiling_goes_on_while_operators_are_timed(tmp_path, caplog):
    options = {"enable_profiling": True, "profile_file_prefix": tmp_path / "own"}
    assert observed(DENSE, Config(onnx_options=options)).tags == ["FusedGemm", "Add", "Relu"]
    assert not caplog.records
    assert len(list(tmp_path.glob("own*"))) == 1


def test_threads_and_provider_options_are_on_record():
    providers = [("CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]
    with Session(DENSE, Config(threads="auto", providers=providers, timing="stepwise")) as session:
        session.prepare()
        assert session.attach(Listener(OPERATORS)).error is None
        np.testing.assert_array_equal(session.run(X)[0], bare(DENSE))
        properties = session.describe()[0].backends[0].properties
    assert properties["threads"] == "auto"
    assert Config(providers=properties["providers"]).providers == tuple(providers)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("enable_mem_patern=0", "did you mean enable_mem_pattern"),
        ("graph_optimization_level=most", "choose from none"),
        ("inter_op_num_threads=many", "cannot be 'many'"),
        ("logid", "key=value"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(UsageError, match=words):
        Session(DENSE, Config(onnx_options=options)).prepare()


def test_custom_operators_run_in_every_plan_and_no_twin_answers(compiled):
    library, x = compiled(Path(__file__).with_name("counting.c")), np.zeros(4, np.float32)
    model = parsed("g (float[4] x) => (float[4] y) { n = Neg(x) y = test.Abs(n) }")
    model.opset_import.add(domain="test", version=1)
    content, options = model.SerializeToString(), onnxruntime.SessionOptions()
    with pytest.raises(ModelError, match="custom_op_libraries"):
        Session(content).prepare()
    with pytest.raises(ModelError, match="cannot load the custom-operator library absent"):
        Session(content, Config(custom_op_libraries="absent.so")).prepare()
    with Session(content, Config(custom_op_libraries=[library])) as session:
        assert session.run(x)[0][0] == 1
        with session.attach(listener := Listener(TENSORS)):
            assert session.run(x)[0][0] == 2
        assert "n" in listener.tensors
    config = Config(custom_op_libraries=library, onnx_options=options, timing="stepwise")
    assert observed(content, config, x=x).tags == ["Neg", "Abs"]
    options.register_custom_ops_library(str(library))
    assert observed(content, Config(onnx_options=options), x=x).tags == ["Neg", "Abs"]
    assert observed(content, config, x=x).tags == ["Neg", "Abs"]


@pytest.mark.parametrize("save", [save_in_cache, save_sparse])
def test_such_weights_are_served_stepped_and_quantized(save, tmp_path):
    path = save(tmp_path)
    listener = observed(path, Config(timing="stepwise"), OPERATORS | TENSORS)
    np.testing.assert_array_equal(listener.answer, bare(path))
    assert listener.operators[0].operator.input_shapes[:2] == ((3, 32), (32, 16))
    with Session(path) as session:
        calibrate(session, [[X]], tmp_path / "ranges")
    quantize(path, tmp_path / "ranges", tmp_path / "int8.onnx")
    assert "QuantizeLinear" in [node.op_type for node in onnx.load(tmp_path / "int8.onnx").graph.node]
    np.testing.assert_allclose(bare(tmp_path / "int8.onnx"), listener.answer, atol=0.5)


def test_a_link_to_elsewhere_is_refused(tmp_path):
    path = save_in_cache(tmp_path)
    (tmp_path / "blobs/222").rename(tmp_path / "private")
    (data := path.with_suffix(".onnx_data")).unlink()
    data.symlink_to(tmp_path / "private")
    with pytest.raises(ModelError, match="leads outside"):
        Session(path)


def saved_as_ort(content, path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(content, options)
    return path


def test_an_ort_file_is_served_and_timed(tmp_path):
    path = saved_as_ort(DENSE, tmp_path / "dense.ort")
    for source in (path, path.read_bytes()):
        listener = observed(source)
        np.testing.assert_array_equal(listener.answer, bare(path))
        assert [(e.tag, e.metadata1, e.operator.name) for e in listener.operators] == [("FusedGemm", 0, "y")]
    with Session(path) as session:
        assert [(spec.name, spec.shape_signature) for spec in session.inputs] == [("x", (-1, 32))]
        session.prepare()
        error = session.attach(Listener(TENSORS)).error
    assert isinstance(error, PlanError)
    assert ".onnx file" in str(error)


def test_the_branches_of_an_ort_file_are_mapped(tmp_path):
    model = parsed("""g (float[N, 32] x) => (float[N, 32] y) {
        top = ReduceMax<keepdims = 0>(x) c = Cast<to = 9>(top)
        y = If(c) <then_branch = a () => (float[N, 32] p) { p = Neg(x) },
                   else_branch = b () => (float[N, 32] q) { q = Abs(x) }> }""")
    listener = observed(saved_as_ort(model.SerializeToString(), tmp_path / "if.ort"))
    assert {event.operator.name for event in listener.operators} == {"top", "c", "p", "y"}


def test_a_damaged_ort_file_is_a_model_error(tmp_path):
    content = saved_as_ort(DENSE, tmp_path / "dense.ort").read_bytes()
    for size in range(8, len(content), 211):
        with pytest.raises(ModelError):
            Session(content[:size]).prepare()


def test_session_points_a_live_object_to_tap():
    for model in (onnxruntime.InferenceSession(DENSE), 3, None):
        with pytest.raises(UsageError, match=r"\.onnx.*optap\.tap") as caught:
            Session(model)
        assert isinstance(caught.value, TypeError)


def test_the_command_line_takes_options(optap, tmp_path):
    (tmp_path / "m.onnx").write_bytes(DENSE)
    flags = "--onnx-option", "graph_optimization_level=none", "--provider", "CPUExecutionProvider:a=1"
    output = optap("profile", "m.onnx", "--runs", 3, "--threads", "auto", *flags).stdout
    assert "MatMul" in output
    assert "Gemm" not in output
