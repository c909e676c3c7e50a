"""The soak's own checks can fail."""

import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import soak
from benchmarks._soak.ledger import LAST_SECONDS, accounts
from benchmarks._soak.service import KILLED, RECYCLED
from benchmarks._soak.traffic import Answer, Traffic
from benchmarks._soak.troubles import Death
from instrument import Every, TracingObserver
from runtime import Session
from sinks import ArrowSink
from tests import models

RUNS = 10


def misses(results):
    return [result.case for result in results if not result.meets(result.bar)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(500 if self.path == "/2" else 200)
        self.send_header("Worker", "7 1")
        self.end_headers()
        self.wfile.write(b"right" if self.path == "/0" else b"wrong")


@pytest.mark.parametrize(("case", "missed"), [(0, []), (1, ["changed answers"]), (2, ["failed answers"])])
def test_a_changed_or_failed_answer_is_noticed(case, missed):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        serving = threading.Thread(target=server.handle_request)
        serving.start()
        traffic = Traffic(server.server_address, [b"right"] * 3)
        traffic.request(case)
        serving.join()
    bystander = Death(8, KILLED, 0, float("inf"), frozenset())
    assert misses(soak._answers(traffic, [bystander])) == missed


@pytest.mark.parametrize("column", range(3))
def test_a_leak_is_noticed(column):
    flat = [(at_s, np.array([150, 10, 20])) for at_s in range(600)]
    leaking = [(at_s, used + np.eye(3)[column] * (at_s // 30)) for at_s, used in flat]
    cases = [result.case for result in soak._growth(flat, 600)]
    assert misses(soak._growth(flat, 600)) == []
    assert misses(soak._growth(leaking, 600)) == [cases[column]]


def test_only_the_last_calls_of_a_killed_worker_may_be_missing(tmp_path):
    with ArrowSink(log := tmp_path / "log") as sink, Session(models.chain("NEG")) as session:
        session.attach(TracingObserver(sink), sample=Every(2))
        for _ in range(RUNS):
            session.run(models.noise(1, 4))

    def unexplained(served, ending=None, signal_s=0):
        traffic = SimpleNamespace(answers={os.getpid(): [Answer(0, 1)] * served}, failures=[])
        deaths = [Death(os.getpid(), ending, signal_s, signal_s, frozenset())] if ending else []
        return sum(account.unexplained for account in accounts(log, traffic, deaths).values())

    assert [unexplained(RUNS + more) for more in (-1, 0, 2)] == [1, 0, 2]
    assert unexplained(RUNS + 2, KILLED, 1) == 0
    assert unexplained(RUNS + 2, KILLED, LAST_SECONDS + 1) == unexplained(RUNS + 2, RECYCLED, 1) == 2
    shutil.rmtree(log / "calls")
    assert unexplained(RUNS) == RUNS
