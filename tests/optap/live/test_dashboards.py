"""`optap run --prometheus` and `--otel`, on programs that know nothing of optap."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from runtime import sample
from tests.conftest import ROOT
from tests.dashboards import eventually, free_port, get, needs_prometheus, otlp_receiver, prometheus, total
from tests.service import serving

for library in "prometheus_client", "opentelemetry.exporter.otlp.proto.http", "gunicorn":
    pytest.importorskip(library)

RUN = [sys.executable, "-m", "optap", "run"]
MODEL = f"""
import os, sys
from ai_edge_litert.interpreter import Interpreter
model = Interpreter({str(sample.MODEL)!r})
model.allocate_tensors()
"""


def otel_environment(endpoint):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    return {**inherited, "OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_SERVICE_NAME": "from-variable"}


def run_with_otel(code, endpoint, **variables):
    command = [*RUN, "--otel", "--every", "1", "--", sys.executable, "-c", MODEL + code]
    env = otel_environment(endpoint) | variables
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)
    return result.returncode, [line for line in result.stderr.splitlines() if not line.startswith("INFO")]


def runs_by_service(received):
    return [resource["service.name"] for span, resource in received if span.name.startswith("invoke")]


def is_closed(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


@pytest.mark.parametrize("preload", [[], ["--preload"]])
def test_recycled_workers_add_up_and_the_endpoint_ends_with_the_program(tmp_path, preload):
    port, options = free_port(), ["--workers", "2", *preload]
    prefix = [*RUN, "--prometheus", port, "--every", "1000", "--"]
    with serving(prefix, sample.MODEL, *options, env={"TMPDIR": str(tmp_path)}) as (master, request):
        for _ in range(7):
            request()
        workers = psutil.Process(master.pid).children()
        assert 1 <= len(workers) <= 2  # the endpoint is none of the program's children
        for worker in workers:
            worker.terminate()
        psutil.wait_procs(workers, 3)  # one that is still starting may miss the signal
        for _ in range(5):
            eventually(request)  # the first attempts find the old connection closed
        eventually(lambda: total(get(port)) == 12)
    eventually(lambda: is_closed(port))
    assert not list(tmp_path.glob("optap-metrics-*"))


@needs_prometheus
def test_the_example_dashboards_queries_have_answers_on_a_real_server(tmp_path):
    dashboard = json.loads((ROOT / "examples/grafana-dashboard.json").read_text())
    expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    code = f"""{MODEL}
import optap, time
while True:
    with optap.request("generate") as request:
        model.invoke(), time.sleep(0.005)
        request.model_name, request.first_token_ns, request.decode_ns = "small", 10**6, 10**6
        request.prompt_tokens = request.output_tokens = 4
"""
    port = free_port()
    command = [*RUN, "--prometheus", f"127.0.0.1:{port}", "--every", "5", "--", sys.executable, "-c", code]
    with subprocess.Popen(command, cwd=ROOT) as program, prometheus(tmp_path, port) as query:
        try:
            for expression in expressions:
                asked = expression.replace("$model", ".*").replace("$__rate_interval", "1m")
                is_zero = any(word in asked for word in ("errors", "dropped", "lost"))
                assert eventually(lambda: query(f"({asked}) {'==' if is_zero else '>'} 0"))  # noqa: B023
            metric, label = dashboard["templating"]["list"][1]["query"][len("label_values(") : -1].split(", ")
            assert sample.MODEL.stem in query(metric)[0]["metric"][label]
            assert (
                subprocess.run(["promtool", "check", "metrics"], input=get(port), text=True).returncode == 0
            )
        finally:
            program.terminate()


def test_the_programs_own_metrics_are_left_alone(tmp_path):
    code = f"""{MODEL}
model.invoke()
assert "prometheus_client" not in sys.modules and "PROMETHEUS_MULTIPROC_DIR" not in os.environ
import prometheus_client
assert b"optap" not in prometheus_client.generate_latest()
if os.fork():  # as a server that puts itself in the background
    os._exit(0)
sys.stdin.readline(), model.invoke(), sys.stdin.readline()
"""
    port = free_port()
    command = [*RUN, "--prometheus", str(port), "--", sys.executable, "-c", code]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, text=True) as program:
        assert program.wait(120) == 0
        print(file=program.stdin, flush=True)
        eventually(lambda: total(get(port)) == 2)
    eventually(lambda: is_closed(port))


@pytest.mark.parametrize("address", ["busy", "0", "70000", "localhost", "http://localhost:9464", ""])
def test_a_busy_or_wrong_address_is_one_line(optap, address):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        given = listener.getsockname()[1] if address == "busy" else address
        (line,) = optap("run", "--prometheus", given, "--", "true", status=2).stderr.splitlines()
    assert ("already in use" if address == "busy" else "give a port") in line


@pytest.mark.parametrize(
    ("library", "options"), [("prometheus_client", ["--prometheus", "9464"]), ("opentelemetry", ["--otel"])]
)
def test_a_missing_extra_is_one_line(optap, tmp_path, library, options):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules[{library!r}] = None")
    env = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    (line,) = optap("run", *options, "--", "true", status=2, env=env).stderr.splitlines()
    assert f"pip install {library.replace('_', '-')}" in line


def test_spans_of_a_forking_program_are_exported_by_the_standard_variables():
    code = """
model.invoke()
if child := os.fork():
    os.waitpid(child, 0)
model.invoke()
os.kill(os.getpid(), 15)
"""
    with otlp_receiver() as (endpoint, received):
        assert run_with_otel(code, endpoint) == (-15, [])
    assert runs_by_service(received) == ["from-variable"] * 3


def test_a_provider_that_the_program_sets_gets_the_spans():
    code = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider, export
provider = TracerProvider(resource=Resource({"service.name": "own"}))
provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
with trace.get_tracer("app").start_as_current_span("request"):
    model.invoke()
"""
    with otlp_receiver() as (endpoint, received):
        assert run_with_otel(code, endpoint) == (0, [])
    assert runs_by_service(received) == ["own"]
    assert len({span.trace_id for span, _ in received}) == 1


@pytest.mark.parametrize("is_listening", [False, True])
def test_a_dead_collector_costs_one_warning_and_the_program_ends(is_listening):
    with socket.socket() as collector:  # it refuses connections, or takes them and never answers
        collector.bind(("127.0.0.1", 0))
        if is_listening:
            collector.listen()
        endpoint = f"http://127.0.0.1:{collector.getsockname()[1]}"
        status, lines = run_with_otel(
            "model.invoke(); sys.exit(7)", endpoint, OTEL_EXPORTER_OTLP_TIMEOUT="999"
        )
    assert status == 7
    assert len(lines) == 1 and "collector" in lines[0]


@pytest.mark.parametrize(
    ("variables", "sent", "printed", "warning"),
    [
        ({"OTEL_TRACES_EXPORTER": "Console, nowhere,otlp"}, 1, 1, "'nowhere'"),
        ({"OTEL_TRACES_EXPORTER": "console,otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "smoke"}, 0, 1, "'smoke'"),
        ({"OTEL_TRACES_EXPORTER": "none"}, 0, 0, None),
        ({"OTEL_SDK_DISABLED": "true"}, 0, 0, None),
    ],
)
def test_the_exporters_are_those_that_the_variables_name(variables, sent, printed, warning):
    with otlp_receiver() as (endpoint, received):
        code = "sys.stdout.flush(); os.dup2(2, 1); model.invoke()"
        status, lines = run_with_otel(code, endpoint, **variables)
    assert (status, len(runs_by_service(received))) == (0, sent)
    assert sum('"name": "invoke' in line for line in lines) == printed
    assert [warning in line for line in lines if line.startswith("optap:")] == [True] * bool(warning)
