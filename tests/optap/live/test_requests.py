"""HTTP requests, and the functions of `--request`, in untouched programs."""

import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection

import pytest

from optap.live import frameworks, hooks
from tests.optap.live.conftest import PROGRAMS, requests_of, same_output

RECORDING = ["--out", "log"]


@pytest.mark.parametrize("worker", ["sync", "gthread", "gevent"])
def test_gunicorn_without_numpy_records_until_it_is_stopped(start, tmp_path, worker):
    pytest.importorskip("gunicorn")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
    options = "-k", worker, "--no-control-socket", "-b", "{}:{}".format(*address)
    server = start("-m", "gunicorn", *options, "wsgiref.simple_server:demo_app", options=RECORDING)
    while "Listening" not in (line := server.stderr.readline()):
        assert line
    for method in "GET", "PUT":
        connection = HTTPConnection(*address, timeout=60)
        connection.request(method, "/secret")
        assert connection.getresponse().read().startswith(b"Hello")
        connection.close()
    server.send_signal(signal.SIGTERM)
    assert "optap" not in server.communicate(timeout=60)[1]
    assert [row["name"] for row in requests_of(tmp_path / "log")] == ["GET", "PUT"]


def test_the_hooks_await_the_modules_that_have_patches():
    assert sorted(hooks.FRAMEWORKS) == sorted(frameworks.PATCHES)


IN_MAIN = "main handle fails tokens async_tokens Service.answer Service.static Service.of_class in_child"
WANTED = [*(f"__main__:{name}" for name in IN_MAIN.split()), "stored:at_import", "stored:borrowed"]


def test_a_function_is_a_request_wherever_it_is_stored(start, tmp_path):
    options, program = [*RECORDING, *(f"--request={each}" for each in WANTED)], PROGRAMS / "functions.py"
    out, err = same_output([start(program, folder=tmp_path / "alone"), start(program, options=options)])
    assert out.splitlines()[-1].startswith("end 0 None"), err
    rows = requests_of(tmp_path / "log")
    found = [(row["name"], row["calls"], row["status"]) for row in rows if row["name"] != "borrowed"]
    assert found == [
        ("at_import", 0, 0), ("main", 15, 1), ("handle", 2, 0), ("handle", 1, 0), ("fails", 0, 1),
        ("tokens", 3, 0), ("Service.answer", 1, 0), ("Service.answer", 1, 0), ("async_tokens", 2, 0),
        ("Service.static", 1, 0), ("Service.of_class", 1, 0), ("at_import", 0, 0), ("at_import", 0, 0),
        ("in_child", 1, 0),
    ]  # fmt: skip
    assert len(rows) > len(found)


def test_a_function_that_is_never_found_is_named_once(start, tmp_path):
    wanted = "__main__:at_import", "__main__:missing", "textwrap:missing", "absent:handle"
    front = [
        "-m",
        "optap",
        "run",
        *RECORDING,
        *(f"--request={each}" for each in wanted),
        "--",
        sys.executable,
    ]
    lines = start(*front, "-m", "stored", summary=True).communicate(timeout=120)[1].splitlines()
    assert sorted(line.split()[3] for line in lines if "was not found" in line) == sorted(wanted[1:])
    assert [row["name"] for row in requests_of(tmp_path / "log")] == ["at_import"]


@pytest.mark.parametrize("given", ["handle", "app.py:handle", "app:handle()"])
def test_a_malformed_function_is_refused(given):
    command = [sys.executable, "-m", "optap", "run", "--request", given, "--", "true"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "MODULE:FUNCTION" in done.stderr and done.stderr.count("\n") == 1
