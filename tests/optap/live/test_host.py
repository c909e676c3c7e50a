"""The agent in hosts that fork, close their descriptors, get signals, run out of disk, and are busy."""

import signal

import pytest

from sinks import summarize
from tests.optap.live.conftest import LIBRARIES

RECORD = ["--out", "log", "--every", "1"]
HEAD = "import os, signal, sys, threading, time, engines\n"
LITERT = HEAD + "serve = engines.litert()()\n"


def output_of(process, status=0):
    out, err = process.communicate(timeout=120)
    assert (process.returncode, "optap: warning" in err, "Exception ignored" in err) == (
        status,
        False,
        False,
    ), err
    return out


@pytest.mark.parametrize("options", [[], RECORD])
@pytest.mark.parametrize("engine", ["litert", "onnxruntime"])
def test_the_first_request_imports_nothing_and_starts_no_process(start, tmp_path, engine, options):
    code = f"""{HEAD}load = engines.{engine}()
main, seen = threading.get_ident(), []
def note(event, arguments):
    if event in ("import", "subprocess.Popen") and threading.get_ident() == main:
        seen.append(arguments[0])
sys.addaudithook(note)
load()()
print(seen, "pyarrow" in sys.modules)
"""
    assert output_of(start("-c", code, engine=engine, options=options)) == f"[] {bool(options)}\n"
    assert not options or summarize(tmp_path / "log").operators.num_rows


def test_a_fork_waits_for_optaps_imports(start):
    code = """
import os, signal, sys, threading, time
loader = threading.Thread(target=__import__, args=["numpy"])
loader.start()
while "pyarrow" not in sys.modules:
    time.sleep(0.001)
if not (pid := os.fork()):
    signal.alarm(30)
    import pyarrow, engines
    os._exit(not (pyarrow.__version__ and engines.litert()()()))
print(os.waitpid(pid, 0)[1])
"""
    assert output_of(start("-c", code, options=RECORD)) == "0\n"


def test_a_timeout_in_optaps_imports_reaches_the_program_which_can_try_again(start, tmp_path):
    code = """
import signal, sys
def give_up(number, frame):
    raise TimeoutError
signal.signal(signal.SIGALRM, give_up)
moments = ["_optap.instrument"]
def interrupt(event, arguments):
    if event == "import" and arguments[0] in moments:
        moments.clear()
        signal.raise_signal(signal.SIGALRM)
sys.addaudithook(interrupt)
try:
    import numpy
except TimeoutError:
    print("timeout")
import engines
engines.litert()()()
"""
    assert output_of(start("-c", code, options=RECORD)) == "timeout\n"
    assert summarize(tmp_path / "log").runs == 1


def test_gevent_may_patch_after_the_engine_is_imported(start):
    pytest.importorskip("gevent")
    code = f"{HEAD}load = engines.litert()\nfrom gevent import monkey\nmonkey.patch_all()\nload()()"
    assert "Warning" not in start("-c", code, options=RECORD).communicate(timeout=120)[1]


@pytest.mark.parametrize("engine", ["litert", "onnxruntime"])
def test_an_engine_that_is_imported_after_the_main_thread_has_returned(start, tmp_path, engine):
    code = f"""
import threading
def serve():
    threading.main_thread().join()
    import engines
    engines.{engine}()()()
threading.Thread(target=serve).start()
"""
    output_of(start("-c", code, engine=engine, options=RECORD))
    assert summarize(tmp_path / "log").operators.num_rows


def test_a_daemon_keeps_its_files_and_is_still_recorded_and_reached(start, optap, tmp_path):
    code = f"""{LITERT}import contextlib, glob, select
def socket_made_ns():
    with contextlib.suppress(FileNotFoundError):
        return os.stat(f"{{os.environ['OPTAP_CONTROL_DIR']}}/{{os.getpid()}}.sock").st_ctime_ns
serve()
while not glob.glob("log/events/*"):
    time.sleep(0.01)
numbers = [int(name) for name in os.listdir("/proc/self/fd") if int(name) > 2]
first_ns, end_s = socket_made_ns(), time.monotonic() + 60
os.closerange(3, 4096)
for number in numbers:
    os.dup2(os.open("own", os.O_WRONLY | os.O_CREAT), number)
while socket_made_ns() in (None, first_ns) and time.monotonic() < end_s:
    time.sleep(0.05)
print()
runs = 1
while not select.select([0], [], [], 0.02)[0]:
    runs += bool(serve())
print(runs, {{os.readlink(f"/proc/self/fd/{{number}}")[-3:] for number in numbers}})
signal.raise_signal(signal.SIGTERM)
"""
    daemon = start("-c", code, options=RECORD)
    daemon.stdout.readline()
    assert "CONV_2D" in optap("record", daemon.pid, "--runs", 5, "--out", "other").stdout
    runs, names = output_of(daemon, -signal.SIGTERM).split()
    assert (names, (tmp_path / "own").read_bytes()) == ("{'own'}", b"")
    assert summarize(tmp_path / "log").runs == int(runs)
    assert not list(tmp_path.glob("log/writers/*.died"))


@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "lambda *_: sys.exit()"])
def test_sigterm_waits_for_no_summary(start, tmp_path, handler):
    code = f"{LITERT}serve(); signal.signal(15, {handler}); signal.raise_signal(15)"
    _, err = start("-c", code, options=RECORD, summary=True).communicate(timeout=120)
    assert "to read the log" in err and "CONV_2D" not in err
    assert summarize(tmp_path / "log").runs == 1


def test_record_fails_if_it_cannot_write(start, optap):
    code = f"""{LITERT}import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))
print()
while serve():
    time.sleep(0.01)
"""
    service = start("-B", "-c", code, options=[])
    service.stdout.readline()
    (line,) = optap("record", service.pid, "--seconds", 100, "--out", "log", status=2).stderr.splitlines()
    assert "cannot write" in line and "too large" in line


def test_record_ends_although_a_new_worker_never_answers(start, tmp_path):
    code = f"""{LITERT}print()
while not os.path.exists("log"):
    time.sleep(0.01)
if not (pid := os.fork()):
    signal.raise_signal(signal.SIGSTOP)
    os._exit(0)
threading.Thread(target=lambda: (sys.stdin.read(), os.kill(pid, signal.SIGKILL), os._exit(0))).start()
while serve():
    time.sleep(0.01)
"""
    service = start("-c", code, options=[])
    service.stdout.readline()
    try:
        record = start("-m", "optap", "record", service.pid, "--seconds", 2, "--out", "log")
        assert record.wait(60) == 0  # a process gets two minutes to answer
    finally:
        output_of(service)
    assert summarize(tmp_path / "log").runs


@pytest.mark.parametrize("engine", LIBRARIES)
def test_a_busy_threaded_service_is_recorded_whole_and_answers_the_same(start, optap, tmp_path, engine):
    code = f"""{HEAD}from concurrent.futures import ThreadPoolExecutor
load = engines.{engine}()
shared = load(threads=2) if {engine!r} == "onnxruntime" else None  # an interpreter serves one thread
done = threading.Event()
def work(value):
    serve = shared or load()
    right, runs = serve(value), 1
    while not done.wait(0.005):
        assert serve(value) == right
        runs += 1
    return runs
with ThreadPoolExecutor(4) as pool:
    counts = pool.map(work, [1.0, 2.0, 3.0, 4.0])
    print()
    sys.stdin.read()
    done.set()
    print(sum(counts))
"""
    service = start("-c", code, engine=engine, options=RECORD)
    service.stdout.readline()
    optap("record", service.pid, "--runs", 60, "--out", "recorded")
    runs = int(output_of(service))
    recorded, whole = summarize(tmp_path / "recorded"), summarize(tmp_path / "log")
    assert recorded.runs == 60 and recorded.operators.num_rows and whole.operators.num_rows
    assert (whole.runs, whole.dropped_runs) == (runs, 0)
