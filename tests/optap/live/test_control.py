"""The control socket and its commands, against real processes that serve a real model."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

import sinks
from instrument import Budget, Every, TracingObserver, request
from optap.cli import top
from optap.cli.tables import terminal
from optap.live import protocol
from optap.live.attachment import Attachment, TotalsObserver
from runtime import Session, sample
from tests.conftest import ROOT
from tests.dashboards import Scripted

# A master with two busy workers and an idle one.
SERVER = """
import os, sys, time, optap
from pathlib import Path
from runtime import sample

optap.listen()
session, images = optap.Session(sample.MODEL), sample.digits()[0]
session.run(images[:1])
for is_busy in True, True, False:
    if not os.fork():
        break
else:
    is_busy = False
os.write(1, b"ready\\n")
while True:
    for image in images:
        if is_busy:
            session.run(image[None] * (3e38 if Path("poison").exists() else 1))
        mark = Path(f"{os.getpid()}.attached")
        mark.touch() if session.bus.subscriptions else mark.unlink(missing_ok=True)
        time.sleep(0.02)
"""
LIGHT = "import os, sys; from optap.live.control import listen; listen(); "


@pytest.fixture(scope="module", autouse=True)
def folder():
    # A socket's path must be short, which pytest's are not.
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setenv(protocol.FOLDER_VARIABLE, name)
        patch.setenv("PYTHONPATH", str(ROOT))
        yield Path(name)


def start(*arguments, cwd):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], cwd=cwd, text=True, process_group=0, **pipes
    )


def kill(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return process.communicate()


def wait_until(condition):
    deadline_s = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.05)


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("server")
    process = start("-c", SERVER, cwd=home)
    try:
        assert [process.stdout.readline() for _ in range(4)] == ["ready\n"] * 4
        process.home = home
        process.attached = lambda: len(list(home.glob("*.attached")))
        yield process
    finally:
        _, errors = kill(process)
    assert "Traceback" not in errors


def observed_runs(log):
    return sinks.read_events(log)["tag"].to_pylist().count("invoke")


def exchange(folder, pid, *lines):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(folder / f"{pid}.sock"))
        channel, replies = protocol.Channel(connection, protocol.MAX_REPLY_BYTES), []
        for line in lines:
            connection.sendall((line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n")
            replies.append(channel.receive())
        return replies


def test_listening_is_light_silent_and_tidy(folder, tmp_path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(folder / "999999999.sock"))
    code = LIGHT + f"listen(); import threading; assert os.path.exists(f'{folder}/{{os.getpid()}}.sock')"
    process = start("-c", code + "; print(threading.active_count(), *sys.modules)", cwd=tmp_path)
    output, errors = process.communicate(timeout=60)
    threads, *modules = output.split()
    assert (process.returncode, errors, threads) == (0, "", "1")
    assert not {"numpy", "instrument", "sinks", "runtime", "psutil"} & set(modules)
    assert not {"999999999.sock", f"{process.pid}.sock"} & {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("is_link", [False, True])
def test_a_folder_that_is_not_private_is_refused(tmp_path, monkeypatch, is_link):
    place = tmp_path / "sockets"
    place.symlink_to(tmp_path) if is_link else (place.mkdir(), place.chmod(0o755))
    monkeypatch.setenv(protocol.FOLDER_VARIABLE, str(place))
    process = start("-c", LIGHT, cwd=tmp_path)
    assert "mode 700" in process.communicate(timeout=60)[1]
    assert process.returncode == 0 and not list(place.glob("*.sock"))


def test_the_peer_must_be_the_same_user(monkeypatch):
    one, other = socket.socketpair()
    with one, other:
        assert protocol.is_same_user(one)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert not protocol.is_same_user(one)


def test_ps_lists_the_master_and_its_workers(server, optap):
    processes = json.loads(optap("ps", "--json").stdout)["processes"]
    assert sum(server.pid in (row["pid"], row["parent_pid"]) for row in processes) == 4
    assert all(len(row["models"]) == 1 and not row["error"] for row in processes), processes
    assert processes[0]["models"][0]["name"] in optap("ps").stdout


def test_record_takes_exactly_the_runs_asked_for(server, optap, tmp_path):
    assert "CONV_2D" in optap("record", server.pid, "--runs", 25, "--out", "log").stdout
    assert observed_runs(tmp_path / "log") == 25
    assert not list(tmp_path.glob("log/events/*.open"))
    wait_until(lambda: not server.attached())
    assert "log exists" in optap("record", server.pid, "--out", "log", status=2).stderr


def test_record_ranges(server, optap, tmp_path):
    said = optap("record", server.pid, "--ranges", "--runs", 9, "--every", 2, "--out", "minmax.bin").stdout
    assert "9 runs" in said
    assert sinks.read_ranges(tmp_path / "minmax.bin").ranges("absolute")


def test_record_the_first_nan(server, optap, tmp_path):
    (server.home / "poison").touch()
    try:
        assert "infinite values in" in optap("record", server.pid, "--nan", "--out", "bad.npz").stdout
    finally:
        (server.home / "poison").unlink()
    assert (tmp_path / "bad.npz").stat().st_size


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_observers_leave_with_their_client(server, tmp_path, number):
    wait_until(lambda: not server.attached())
    client = start("-m", "optap", "record", server.pid, "--runs", 10**6, "--out", "log", cwd=tmp_path)
    try:
        wait_until(lambda: server.attached() == 4 and list(tmp_path.glob("log/events/*.open")))
        client.send_signal(number)
        output, _ = client.communicate(timeout=60)
    finally:
        client.kill()
    assert number == signal.SIGKILL or (client.returncode == 0 and "CONV_2D" in output)
    wait_until(lambda: not server.attached() and not list(tmp_path.glob("log/events/*.open")))
    assert observed_runs(tmp_path / "log")


def test_top_without_a_terminal(server, optap):
    said = optap("top", server.pid, "--count", 2, "--interval", 0.5).stdout
    assert said.count("(4 processes)") == 2 and "CONV_2D" in said and "runs/s" in said and "\x1b" not in said


def test_top_on_a_terminal_for_one_model(server, optap):
    options = "-n", 1, "--every", 1, "--model", "digits"
    said = optap("top", server.pid, *options, env={"FORCE_COLOR": "1", "TERM": "xterm"}).stdout
    assert "\x1b[2J" in said and "CONV_2D" in said
    assert "one of digits" in optap("top", server.pid, "--model", "other", status=2).stderr


@pytest.mark.parametrize("others_every", [1, 2])
def test_top_counts_every_call_beside_another_observer(others_every, tmp_path, monkeypatch, capsys):
    """The board's clock is set by hand, so that 60 calls in its two seconds are exactly 30 a second."""
    with Session(sample.MODEL) as session, sinks.ArrowSink(tmp_path / "log") as log:
        image = sample.digits()[0][:1]
        session.attach(TracingObserver(log), sample=Every(others_every))
        session.run(image)
        attachment = Attachment(protocol.Recipe(protocol.TOP, model="digits", every=7))
        attachment.spread([session.bus])
        for _ in range(60):
            session.run(image)
        attachment.leave()
    monkeypatch.setattr(top, "time", SimpleNamespace(monotonic=iter([0.0, 2.0]).__next__))
    board = top.Board()
    board.add([attachment.progress()["totals"]])
    board.print(terminal(), 5)
    assert re.findall(r"^digits \(\w+\) +([\d.]+) ", capsys.readouterr().out, re.MULTILINE) == ["30.0"]


def test_top_shows_requests_and_failures_and_keeps_a_stall_out_of_the_operators(monkeypatch, capsys):
    model, observer = Scripted(("Add",)), TotalsObserver()
    model.bus.attach(observer, sample=Budget(1))
    for index in range(400):
        with request("search") as current:
            model.run(failed=index >= 390)
            current.status = int(index >= 390)
    while not (probe := model.publisher.admit()):
        model.publisher.unobserved(1000)
    time.sleep(0.05)
    probe.spans(model.steps, [0, 50_000_000])
    probe.finish()
    monkeypatch.setattr(top, "time", SimpleNamespace(monotonic=iter([0.0, 2.0]).__next__))
    board = top.Board()
    board.add([observer.take()])
    board.print(terminal(), 5)
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line}
    assert (rows["search"][0], rows["search"][5], rows["scripted"][5]) == ("200.0", "10", "10")
    assert float(rows["scripted"][4].replace(",", "")) > 49_000 and rows["0"][:2] == ["Add", "1.0"]


def test_top_does_not_count_again_what_a_slow_process_said_last():
    peer = SimpleNamespace(is_open=True, progress={"runs": 1, "totals": {"latencies": [["model", 5, 1]]}})
    family = SimpleNamespace(peers=[peer], refresh=lambda: None, has_failed=False, has_ended=False)
    assert [len(top._gathered(family, 0.001, lambda: False)) for _ in range(2)] == [1, 0]


def test_bad_requests_get_errors_and_harm_nothing(server, folder):
    for line in b"\x80\x04nonsense", b"[1]", b"[" * 10_000, b"x" * protocol.MAX_REQUEST_BYTES:
        assert "message" in exchange(folder, server.pid, line)[0]["error"]
    recipes = [
        None,
        {"kind": "other"},
        {"kind": "top", "every": 1.5},
        {"kind": "top", "extra": 1},
        {"kind": "times", "out": "relative"},
        {"kind": "top", "runs": 1, "tally": "../up.tally"},
        {"kind": "top", "runs": 1, "tally": "absent.tally"},
    ]
    asks = [{"ask": "attach", "recipe": recipe} for recipe in recipes]
    asks += [{"ask": "progress"}, {"ask": []}, {"ask": "describe", "version": 0}, {"ask": "describe"}]
    *refused, last = exchange(folder, server.pid, *({"version": 1, **ask} for ask in asks))
    assert all(reply.keys() == {"error"} for reply in refused) and last["pid"] == server.pid


def test_a_child_forked_during_a_recording_is_not_observed_and_an_exit_seals_the_log(optap, tmp_path):
    code = f"""{LIGHT}import time, optap
from runtime import sample
session, image = optap.Session({str(sample.MODEL)!r}), sample.digits()[0][:1]
print(flush=True)
while not session.bus.subscriptions:
    time.sleep(0.02)
session.run(image)
if not os.fork():
    session.run(image)
    os._exit(len(session.bus.subscriptions))
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    process = start("-c", code, cwd=tmp_path)
    try:
        process.stdout.readline()
        assert "has ended" in optap("record", process.pid, "--out", "log").stderr
        assert process.wait(60) == 0
    finally:
        kill(process)
    assert observed_runs(tmp_path / "log") == 1 and not list(tmp_path.glob("log/events/*.open"))


def test_a_program_with_a_namesake_module_says_so(optap, tmp_path):
    (home := tmp_path / "program").mkdir()
    (home / "sinks.py").write_text("raise SystemExit('imported')")
    process = start("-c", LIGHT + "print(flush=True); input()", cwd=home)
    try:
        process.stdout.readline()
        assert "own module 'sinks'" in optap("record", process.pid, "--out", "log", status=2).stderr
        assert process.communicate("\n", timeout=60) == ("", "") and process.returncode == 0
    finally:
        process.kill()


def test_a_process_out_of_reach_gets_one_line(optap, tmp_path):
    idle = start("-c", "input()", cwd=tmp_path)
    try:
        (line,) = optap("record", idle.pid, "--out", "log", status=2).stderr.splitlines()
    finally:
        kill(idle)
    assert "optap run" in line and not (tmp_path / "log").exists()
    (line,) = optap("top", idle.pid, status=2).stderr.splitlines()
    assert "no process" in line and "optap ps" in line


def test_a_command_outlives_the_two_sigterms_that_timeout_sends():
    code = """
from signal import SIGTERM, raise_signal
from optap.live.client import stop_requests
with stop_requests() as is_asked_to_stop:
    raise_signal(SIGTERM), raise_signal(SIGTERM)
    print(is_asked_to_stop())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"
