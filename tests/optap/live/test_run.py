"""`optap run`, on programs that know nothing of optap."""

import os
import re
import signal
import subprocess
import sys
import venv
from collections import Counter
from importlib.util import find_spec

import pytest

from instrument import TracingObserver
from runtime import Session, sample
from sinks import ArrowSink, Selection, read_events, summarize
from tests import models
from tests.conftest import ROOT
from tests.optap.live.conftest import PROGRAMS
from tests.service import serving

RUN = [sys.executable, "-m", "optap", "run"]
RECORD = "--out", "log", "--every", "1"
MODEL = f"""
import os, signal, sys, time
def serve(requests):
    from ai_edge_litert.interpreter import Interpreter
    model = Interpreter({str(sample.MODEL)!r})
    model.allocate_tensors()
    for _ in range(requests):
        model.invoke()
"""
# The program then takes itself for a child process, so no time goes into a summary.
QUIET = "env", "OPTAP_RUN_PID=1"


def needs(*libraries):
    return pytest.mark.skipif(not all(map(find_spec, libraries)), reason=f"needs {libraries}")


@pytest.fixture
def run(tmp_path):
    def start(code, *options, prefix=QUIET, program=("app.py",), path=(), stdin=""):
        (tmp_path / "app.py").write_text(code)
        result = subprocess.run(
            [*RUN, *options, "--", *prefix, sys.executable, *program],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *path]))},
            input=stdin,
            capture_output=True,
            text=True,
            timeout=300,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        result.stderr = re.sub(r"INFO: Created TensorFlow Lite.*\n", "", result.stderr)
        return result

    return start


def sealed_runs(folder):
    assert {file.suffix for file in (folder / "log/events").iterdir()} == {".arrow"}
    return summarize(folder / "log").runs


def test_a_short_program_gets_a_summary_of_its_own_runs_on_stderr(run, tmp_path):
    with ArrowSink(tmp_path / "log") as log, Session(models.chain("NEG")) as earlier:
        earlier.attach(TracingObserver(log))
        earlier.run(models.noise(*earlier.inputs[0].shape))
    result = run(MODEL + "serve(1); print('done')", "--out", "log", prefix=())
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert "CONV_2D" in result.stderr and "NEG" not in result.stderr
    assert "warning" not in result.stderr
    *_, option, since = result.stderr.split()
    assert option == "--since" and summarize(tmp_path / "log", select=Selection(since=since)).runs == 1
    assert sealed_runs(tmp_path) == 2


def test_everything_passes_through_and_nothing_heavy_is_imported(run, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MARK = 'theirs'")
    code = """
import signal, sitecustomize, sys
heavy = {"numpy", "pyarrow", "torch", "onnxruntime", "ai_edge_litert", "runtime", "_optap.runtime"}
heavy |= {"inspect", "dataclasses", "importlib.metadata"}
print(sys.argv[1:], input(), sitecustomize.MARK, heavy & set(sys.modules), repr(signal.getsignal(15)))
sys.exit(7)
"""
    program = "-m", "app", "--out", "--", "a b"
    result = run(code, *RECORD, program=program, path=[tmp_path / "site"], stdin="hi\n")
    assert (result.returncode, result.stderr) == (7, "")
    assert result.stdout == "['--out', '--', 'a b'] hi theirs set() <Handlers.SIG_DFL: 0>\n"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.kill(os.getpid(), 15)", -15),
        ("os.kill(os.getpid(), 2)", -2),
        ("signal.signal(15, lambda *_: os._exit(3)); os.kill(os.getpid(), 15)", 3),
    ],
)
def test_a_stop_leaves_a_sealed_log(run, tmp_path, ending, status):
    assert run(f"{MODEL}serve(5); {ending}; time.sleep(60)", *RECORD).returncode == status
    assert sealed_runs(tmp_path) == 5


def test_child_processes_are_recorded(run, tmp_path):
    code = """
if __name__ == "__main__":
    import multiprocessing, subprocess
    serve(1)
    for method, requests in ("fork", 2), ("spawn", 4):
        child = multiprocessing.get_context(method).Process(target=serve, args=[requests])
        child.start()
        child.join()
    subprocess.run([sys.executable, "-c", "import app; app.serve(8)"])
"""
    assert run(MODEL + code, *RECORD).stderr == ""
    assert sealed_runs(tmp_path) == 15


def test_a_program_keeps_its_own_modules_of_the_same_names(run, tmp_path):
    (tmp_path / "later/runtime").mkdir(parents=True)
    for name in "sinks", "later/instrument", "later/runtime/__init__", "later/runtime/session":
        (tmp_path / f"{name}.py").write_text("MINE = True")
    code = """
import sinks
serve(2)
sys.path.insert(0, "later")
import instrument, runtime.session
serve(3)
print(sinks.MINE, instrument.MINE, runtime.MINE, runtime.session.MINE)
"""
    result = run(MODEL + code, *RECORD)
    assert (result.stdout, result.stderr) == ("True True True True\n", "")
    assert sealed_runs(tmp_path) == 5


@pytest.mark.parametrize("first", ["", "import runtime"])
def test_the_programs_own_sessions_and_taps_are_recorded_once(run, tmp_path, first):
    code = f"""
{first}
serve(1)
import optap
from ai_edge_litert.interpreter import Interpreter
from runtime import sample
with optap.Session(sample.MODEL) as session:
    session.set_workspace(".")
    session.set_available_backends("xnnpack")
    for _ in range(2):
        session.run(sample.digits()[0][:1])
model = Interpreter(str(sample.MODEL))
with optap.tap(model) as tap:
    seen = tap.attach(optap.BufferedProfiler())
    model.allocate_tensors()
    for _ in range(4):
        model.invoke()
print(seen.runs)
"""
    result = run(MODEL + code, *RECORD)
    assert (result.stdout, result.stderr) == ("4\n", "")
    assert sealed_runs(tmp_path) == 7


def test_a_fault_is_one_warning(run):
    code = MODEL + "os.rename('log', 'gone'); open('log', 'w'); serve(1); serve(1); print('done')"
    result = run(code, *RECORD)
    (warning,) = result.stderr.splitlines()
    assert (result.stdout, "cannot record" in warning) == ("done\n", True)


def test_an_interpreter_without_optap_runs_and_says_so(run, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    code = "import sys; print('ran', [entry for entry in sys.path if 'bootstrap' in entry])"
    result = run(
        code, prefix=("sh", "-c", 'shift; PYTHONPATH=${PYTHONPATH%%:*} "$0" "$@"', "bare/bin/python")
    )
    (warning,) = result.stderr.splitlines()
    assert (result.stdout, "runs unobserved" in warning) == ("ran []\n", True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "give the program"),
        (["--every", "2", "--", "true"], "add --out"),
        (["--out", "log", "--budget", "2", "--", "true"], "at most 1"),
        (["--out", os.devnull, "--", "true"], "cannot write a log"),
        (["--", "absent.py"], "try: python absent.py"),
    ],
)
def test_a_users_error_is_one_line(optap, arguments, cause):
    (line,) = optap("run", *arguments, status=2).stderr.splitlines()
    assert cause in line


def test_a_late_agent_taps_the_models_that_exist_but_not_a_sessions():
    code = """
from ai_edge_litert.interpreter import Interpreter
from optap.live.agent import agent
from runtime import Session, Tap, sample
session = Session(sample.MODEL)
session.run(sample.digits()[0][:1])
early = Interpreter(str(sample.MODEL))
bus = agent().bus
late = Interpreter(str(sample.MODEL))
print(Tap.bus_of(early) is Tap.bus_of(late) is bus, len(bus.publishers), session.bus in agent().buses())
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "True 1 True\n"


def test_looking_for_models_and_buses_fails_no_request():
    code = """
import sys, threading
from ai_edge_litert.interpreter import Interpreter
from optap.live.agent import agent
from optap.live.agent import existing_models
from runtime import sample
model = Interpreter(str(sample.MODEL))
model.allocate_tensors()
agent()
sys.setswitchinterval(1e-4)
looker = threading.Thread(target=lambda: [(agent().buses(), existing_models()) for _ in range(2)])
looker.start()
while looker.is_alive():
    model.invoke()
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert "Traceback" not in result.stderr


@needs("torch")
def test_only_the_outermost_torch_module_is_a_model(run, tmp_path):
    code = """
import copy, torch
from torch import nn
model, x = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.ReLU(), nn.Linear(4, 4))), torch.ones(1, 4)
torch.fx.symbolic_trace(model)
for _ in range(3):
    nn.MSELoss()(model(x), x).backward()
assert torch.equal(torch.compile(copy.deepcopy(model), backend="eager", fullgraph=True)(x), model(x))
assert torch.compile(lambda x, new=nn.Linear(4, 2): new(x), backend="eager", fullgraph=True)(x).numel() == 2
"""
    result = run(code, *RECORD)
    assert result.returncode == 0, result.stderr
    assert sealed_runs(tmp_path) == 5
    assert Counter(read_events(tmp_path / "log")["tag"].to_pylist())["Linear"] == 8


@needs("magika")
def test_magika(run, tmp_path):
    code = "import magika; print(magika.Magika().identify_stream(open(magika.__file__, 'rb')).output.label)"
    assert run(code, *RECORD).stdout == "python\n"
    assert sealed_runs(tmp_path) == 1
    assert summarize(tmp_path / "log").operators.num_rows


@needs("fastapi", "gunicorn", "uvicorn")
@pytest.mark.parametrize("options", [[], ["--preload"]])
def test_a_service_under_gunicorn(tmp_path, options):
    with serving([*RUN, *RECORD, "--", *QUIET], sample.MODEL, *options, cwd=tmp_path) as (master, request):
        assert len({request() for _ in range(10)}) == 1
    assert master.returncode == 0
    assert sealed_runs(tmp_path) == 10


@needs("onnxruntime")
def test_a_worker_that_inherits_a_session_with_threads_exits_cleanly(run, tmp_path):
    from runtime.engines.onnxruntime.clock import TEST_MODEL

    code = f"""
import os, signal, sys, time, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 4
session = onnxruntime.InferenceSession({TEST_MODEL!r}, options)
time.sleep(0.5)  # its threads go to sleep
if os.fork():
    print(os.wait()[1])
else:
    signal.alarm(60)
    session.run(None, {{"x": numpy.zeros(2, "float32")}})
"""
    assert run(code, *RECORD).stdout == "0\n"
    assert sealed_runs(tmp_path) == 1


@pytest.mark.parametrize("imports", ["", "import numpy"])
def test_the_engine_of_an_entry_point_is_recorded(run, tmp_path, imports):
    (package := tmp_path / "site/plug_in-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: plug-in\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[optap.engines]\ndoubling.Doubler = plug_in:DoublerEngine\n")
    (tmp_path / "doubling.py").write_text(
        f"{imports}\nclass Doubler:\n    def predict(self, x): return 2 * x"
    )
    code = "import doubling\nmodel = doubling.Doubler()\nprint(*map(model.predict, range(5)))"
    result = run(code, *RECORD, path=[package.parent, PROGRAMS])
    assert (result.returncode, result.stdout, result.stderr) == (0, "0 2 4 6 8\n", "")
    assert sealed_runs(tmp_path) == 5
    assert summarize(tmp_path / "log").sections["name"].to_pylist() == ["doubler"]
