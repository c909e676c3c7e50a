"""Each key's effect, and the order of the sources."""

import dataclasses
import json

import psutil
import pytest

from instrument import BufferedProfiler, EventType, OptapError
from runtime import BackendRegistry, Config, PrepareConfig, RunConfig, Session, sample
from tests import models
from tests.backends import toy_backend
from tests.recorder import OPERATOR

X = models.noise(1, 4)
MODEL = models.chain("NEG", "ABS", "TANH")


def configured(model=MODEL, **keys):
    return Session(model, Config.from_env({f"OPTAP_{key}": str(value) for key, value in keys.items()}))


def backends_of(session):
    with session.attach(BufferedProfiler(mask=OPERATOR)) as tap:
        session.run(X)
    return [event.backend for event in tap.observer.events]


def traced_runs(path):
    return sum(event["name"] == "invoke" for event in json.loads(path.read_text()))


def test_argument_then_environment_then_package_then_default(tmp_path, monkeypatch):
    text = '\ufeff#\r\n\r\n num_threads = 4\r\nExecutor=Parallel # why\r\nBACKENDS="ruy"\r\nFP16_ENABLE=false'
    folder = models.package(tmp_path, MODEL, config=text)
    monkeypatch.setenv("OPTAP_EXECUTOR", "Dataflow")
    monkeypatch.setenv("OPTAP_NUM_THREADS", "3")
    config = Session(folder, Config.from_env(threads=1)).config
    assert [
        (getattr(config, n), config.origin(n)) for n in ("threads", "executor", "backends", "fp16", "log")
    ] == [
        (1, "argument"),
        ("dataflow", "environment"),
        (("litert",), "package"),
        (False, "package"),
        (False, "default"),
    ]
    config = Session(folder, dataclasses.replace(Config(), threads=2)).config
    assert (config.threads, config.executor) == (2, "parallel")


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"EXECUTER": "Linear"}, "did you mean OPTAP_EXECUTOR"),
        ({"EXECUTOR": "Paralel"}, "did you mean parallel"),
        ({"BACKENDS": "xnpack"}, "did you mean xnnpack"),
        ({"TRACING_MODE": "flase"}, "did you mean false"),
        ({"OP_BACKEND_Conv2": "numpy"}, "did you mean OP_BACKEND_CONV2D"),
        ({"OP_BACKEND_MAP": "numpy"}, "as in 4=numpy"),
        ({"TRACING_MODE": "1"}, "needs a workspace.*OPTAP_WORKSPACE_DIR"),
    ],
)
def test_a_mistake_gets_advice(keys, advice):
    with pytest.raises(OptapError, match=advice):
        configured(**keys).prepare()


@pytest.mark.parametrize("value", [3, [3], {3: 3}])
@pytest.mark.parametrize("name", Config.field_names())
def test_a_value_of_the_wrong_type_names_its_setting(name, value):
    if not (name.endswith("threads") and value == 3):
        with pytest.raises(OptapError, match=f"^{name} "):
            Config(**{name: value})


@pytest.mark.parametrize("keys", [{"ACL_LAYOUT": "NHWC"}, {"BACKENDS": "acl_cl;cpu"}, {"FP16_ENABLE": "on"}])
def test_a_key_with_no_effect_says_so(keys):
    with pytest.warns(UserWarning, match="no effect"):
        configured(**keys).run(X)


def test_index_beats_type_beats_allops():
    session = configured(
        OP_BACKEND_MAP="0=xnnpack", OP_BACKEND_Neg="ruy", OP_BACKEND_Abs="cpu", OP_BACKEND_ALLOPS="numpy"
    )
    assert backends_of(session) == ["xnnpack", "litert", "numpy"]


def test_what_a_backend_lacks_goes_to_the_next_and_a_scoped_backend_leaves():
    registry = BackendRegistry()
    with registry.scoped(toy_backend("toy")):
        session = Session(models.chain("NEG", "SQUARE", "ABS"), registry=registry)
        session.set_available_backends("toy;numpy")
        assert backends_of(session) == ["toy", "numpy", "toy"]
    assert "toy" not in registry.names
    with pytest.raises(OptapError, match="before prepare"):
        session.set_config("EXECUTOR", "Linear")


@pytest.mark.parametrize(("disable", "plan"), [(0, "fused"), (1, "stepwise")])
def test_disable_compile(disable, plan):
    session = configured(DISABLE_COMPILE=disable)
    heard = session.attach(BufferedProfiler(mask=EventType.DEFAULT)).observer
    session.run(X)
    assert [event.plan for event in heard.events] == [plan]


def test_the_memory_planner_sets_the_arena():
    def arena_bytes(planner):
        session = configured(models.chain(*["TANH"] * 9), BACKENDS="numpy", CPU_MEMORY_PLANNER=planner)
        session.run(X)
        return session._served.runner._serving.take().plan.jobs()[0].kernel.arena_bytes

    assert arena_bytes("Bump") > arena_bytes("FirstFit") == arena_bytes("WIC")


@pytest.mark.parametrize("key", ["NUM_THREADS", "XNNPACK_THREADS"])
def test_thread_keys_start_threads(key):
    before = {thread.id for thread in psutil.Process().threads()}
    with configured(**{key: 4}) as session:
        session.run(X)
        assert len({thread.id for thread in psutil.Process().threads()} - before) >= 3


def test_ruy_threads_start_threads():
    before = {thread.id for thread in psutil.Process().threads()}
    with configured(sample.MODEL, BACKENDS="ruy", RUY_THREADS=2) as session:
        session.run(sample.digits()[0])
        assert {thread.id for thread in psutil.Process().threads()} - before


@pytest.mark.parametrize("is_mapped", [False, True])
def test_mmap(tmp_path, is_mapped):
    path = tmp_path / "net.tflite"
    path.write_bytes(models.two_branches(4))
    session = configured(path, USE_MMAPED_DATA=is_mapped)
    assert len(backends_of(session)) == 6
    assert (str(path) in {region.path for region in psutil.Process().memory_maps()}) == is_mapped


def test_the_dot_dump_and_the_log(tmp_path, capsys):
    configured(models.two_branches(4), GRAPH_DOT_DUMP=1, WORKSPACE_DIR=tmp_path, ONERT_LOG_ENABLE=1).prepare()
    assert '"5 ADD\\nxnnpack"' in (tmp_path / "graph.dot").read_text()
    assert "0:5 ADD runs on xnnpack" in capsys.readouterr().err


def test_a_restart_keeps_the_earlier_trace(tmp_path):
    for runs in (1, 2):
        with configured(TRACE_FILEPATH=tmp_path / "t.json") as session:
            for _ in range(runs):
                session.run(X)
    assert (traced_runs(tmp_path / "t.old1.json"), traced_runs(tmp_path / "t.json")) == (1, 2)


def test_tracing_is_switched_between_runs(tmp_path):
    with Session(MODEL) as session:
        session.set_workspace(tmp_path)
        for expected in (1, 2):
            session.set_execution_config(RunConfig.TRACE)
            session.run(X)
            session.reset_execution_config()
            session.run(X)
            assert traced_runs(tmp_path / "trace.chrome.json") == expected
        assert session.bus.idle


def test_profiling_needs_its_prepare_key(tmp_path):
    session = Session(MODEL, Config(workspace=tmp_path))
    session.set_prepare_config(PrepareConfig.PROFILE)
    session.reset_prepare_config()
    with pytest.warns(UserWarning, match="ignored"):
        session.set_execution_config(RunConfig.PROFILE)
    session.run(X)
    assert list(tmp_path.iterdir()) == []


def test_inspect_shows_where_each_value_came_from(optap, tmp_path):
    models.package(tmp_path / "net", MODEL, config="EXECUTOR=Dataflow")
    lines = [
        line.split() for line in optap("inspect", "net", env={"OPTAP_BACKENDS": "numpy"}).stdout.splitlines()
    ]
    assert ["EXECUTOR", "package", "dataflow"] in lines
    assert ["BACKENDS", "environment", "numpy"] in lines
    assert ["1", "ABS", "numpy"] in [line[:3] for line in lines]


def test_the_workspace_may_follow_the_dumps_and_resetting_them_prepares_nothing(tmp_path):
    with Session(models.chain("NEG")) as session:
        session.reset_execution_config()
        session.set_execution_config(RunConfig.TRACE)
        session.set_config("EXECUTOR", "dataflow")  # refused once the session is prepared
        session.set_workspace(tmp_path)
        session.run(models.noise(1, 4))
    assert "NEG" in (tmp_path / "trace.chrome.json").read_text()
