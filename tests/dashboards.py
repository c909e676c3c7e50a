"""Servers on loopback for the dashboards' tests, and a model whose times are known."""

import json
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import pytest

import optap

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="needs prometheus and promtool"
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(port, path="/metrics"):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", path)
        return connection.getresponse().read().decode()
    finally:
        connection.close()


def eventually(condition):
    """Return the first true result. A server that is not up yet counts as false."""
    deadline_s = time.monotonic() + 90
    while time.monotonic() < deadline_s:
        with suppress(ConnectionError, json.JSONDecodeError):
            if result := condition():
                return result
        time.sleep(0.05)
    raise AssertionError("it never came true")


def samples(text, name):
    from prometheus_client.parser import text_string_to_metric_families

    return [s for family in text_string_to_metric_families(text) for s in family.samples if s.name == name]


def total(text, name="optap_run_duration_seconds_count"):
    return sum(sample.value for sample in samples(text, name))


@contextmanager
def prometheus(folder, target_port):
    """Start a server that scrapes the port. Yield a function that gives a query's result."""
    job = {"job_name": "optap", "static_configs": [{"targets": [f"127.0.0.1:{target_port}"]}]}
    config = folder / "prometheus.yml"
    config.write_text(json.dumps({"global": {"scrape_interval": "500ms"}, "scrape_configs": [job]}))
    port = free_port()
    flags = f"--config.file={config}", f"--storage.tsdb.path={folder / 'data'}"
    command = ["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"]

    def query(expression):
        return json.loads(get(port, "/api/v1/query?" + urlencode({"query": expression})))["data"]["result"]

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            yield query
        finally:
            server.kill()


@contextmanager
def otlp_receiver():
    """Yield the endpoint, and a list that gets each span with its resource's attributes."""
    from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

    received = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            for group in request.resource_spans:
                resource = {each.key: each.value.string_value for each in group.resource.attributes}
                received.extend((span, resource) for scope in group.scope_spans for span in scope.spans)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", received
        finally:
            server.shutdown()


class Scripted:
    """An engine whose operators take 1, 2, 3, ... microseconds. Each is a type, then its layers."""

    def __init__(self, *operators, name="scripted", bus=None):
        self.bus = bus or optap.Bus()
        self.publisher = optap.Publisher(self.bus, self.bus.describe_model(name))
        self.steps = optap.Steps(
            optap.Step(type, index, optap.OperatorInfo(f"op{index}", layer=tuple(layer)))
            for index, (type, *layer) in enumerate(operators)
        )

    def run(self, times=1, failed=False):
        for _ in range(times):
            if (probe := self.publisher.admit()) is None:
                self.publisher.unobserved(2_500_000, failed=failed)
                continue
            times_ns = [time.perf_counter_ns()]
            for step in self.steps:
                times_ns += [times_ns[-1] + 1000 * (step.index + 1)] * 2
            while time.perf_counter_ns() < times_ns[-1]:
                pass
            probe.spans(self.steps, times_ns[:-1])
            probe.finish(failed=failed)
