import multiprocessing
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import optap
from instrument import Reading
from runtime import sample
from sinks.prometheus import store
from tests.conftest import ROOT
from tests.dashboards import Scripted, eventually, needs_prometheus, samples, total

client = pytest.importorskip("prometheus_client")

NETWORK = ("Conv", "net", "stem"), ("Conv", "net", "head", "a"), ("Relu", "net", "head", "b"), ("Cast",)
AWKWARD = 'a"b\\c\nd{e="f"} 1\udc80é'


@pytest.fixture
def registry():
    return client.CollectorRegistry(auto_describe=True)


def scrape(registry):
    return client.generate_latest(registry).decode()


def by(text, name, label):
    return {sample.labels[label]: sample.value for sample in samples(text, name)}


@pytest.mark.parametrize("has_a_second_sink", [False, True])
def test_every_run_counts_once_and_operator_times_are_weighted(registry, tmp_path, has_a_second_sink):
    model = Scripted(*NETWORK)
    with optap.PrometheusSink(registry) as sink, optap.ArrowSink(tmp_path) as log:
        model.bus.attach(optap.TracingObserver(sink, *[log] * has_a_second_sink), sample=optap.Every(10))
        model.run(100)
        model.run(20, failed=True)
        text = scrape(registry)
    assert total(text) == 100
    assert total(text, "optap_run_errors_total") == 20
    assert total(text, "optap_sampled_runs_total") == 12
    buckets = by(text, "optap_run_duration_seconds_bucket", "le")
    assert buckets["0.003"] - buckets["0.002"] >= 90
    assert total(text, "optap_run_duration_seconds_sum") > 90 * 0.0025 * 0.99
    types, layers = {"Conv": 3e-4, "Relu": 3e-4, "Cast": 4e-4}, {"stem": 1e-4, "head": 5e-4, "(none)": 4e-4}
    assert by(text, "optap_operator_seconds_total", "operator_type") == pytest.approx(types)
    assert by(text, "optap_layer_seconds_total", "layer") == pytest.approx(layers)


@pytest.mark.parametrize("timing", ["auto", "stepwise"])
def test_operator_times_agree_with_the_events_of_a_real_model(registry, timing):
    durations_ns = []

    class Live(optap.Observer):
        def on_end(self, event):
            durations_ns.append(event.duration_ns * bool(event.operator))

    if timing == "stepwise":  # with this hook the events come one at a time
        Live.on_begin = lambda self, event: None
    with (
        optap.Session(sample.MODEL, optap.Config(timing=timing)) as session,
        optap.PrometheusSink(registry) as sink,
    ):
        session.attach(optap.TracingObserver(sink))
        session.attach(Live())
        for _ in range(3):
            session.run(np.zeros(session.inputs[0].shape, np.float32))
    assert total(scrape(registry)) == 3
    assert total(scrape(registry), "optap_operator_seconds_total") == pytest.approx(sum(durations_ns) / 1e9)


def test_an_operator_inside_another_is_not_counted_twice(registry):
    model = Scripted()
    steps = optap.Steps([optap.Step("While", 0), optap.Step("Add", 0, subgraph=1, parent=0)])
    with optap.PrometheusSink(registry) as sink, model.bus.attach(optap.TracingObserver(sink)):
        probe = model.publisher.admit()
        probe.spans(steps, [0, 10**9, 0, 10**8])
        probe.finish()
    seconds = by(scrape(registry), "optap_operator_seconds_total", "operator_type")
    assert seconds == pytest.approx({"While": 0.9, "Add": 0.1})


def test_a_cold_first_run_stands_for_itself_alone(registry):
    model = Scripted(("Add",))
    with optap.PrometheusSink(registry) as sink:
        model.bus.attach(optap.TracingObserver(sink), sample=optap.Every(10))
        for duration_ns in [10**9] + [10**6] * 29:
            if probe := model.publisher.admit():
                probe.cold = duration_ns == 10**9
                probe.spans(model.steps, [0, duration_ns])
                probe.finish()
    assert total(scrape(registry), "optap_operator_seconds_total") == pytest.approx(1.029)


def test_a_forked_worker_that_samples_nothing_is_counted_while_it_idles(registry):
    model, context = Scripted(*NETWORK), multiprocessing.get_context("fork")
    done = context.Event()
    with optap.PrometheusSink(registry) as sink:
        model.bus.attach(optap.TracingObserver(sink), sample=optap.Every(10**9))
        model.run(5)
        idle = context.Process(target=lambda: (model.run(30), done.wait(120)))
        brief = context.Process(target=model.run, args=[200])
        idle.start(), brief.start(), brief.join()
        try:
            eventually(lambda: total(scrape(registry)) == 235)
        finally:
            done.set(), idle.join()
    assert total(scrape(registry)) == 235


def test_sinks_on_one_registry_add_up_beside_the_programs_metrics(registry):
    client.Counter("requests", "Requests.", registry=registry).inc()
    first, second = optap.PrometheusSink(registry), optap.PrometheusSink(registry)
    for open_sink in lambda: first, lambda: second, lambda: optap.PrometheusSink(registry):
        model = Scripted(*NETWORK)
        with open_sink() as sink:
            subscription = model.bus.attach(optap.TracingObserver(sink), sample=optap.Every(2))
            model.run(4)
        model.run(2)
        assert subscription.reason == "closed"
    text = scrape(registry)
    assert (total(text), total(text, "requests_total"), text.count("# TYPE optap_run_errors")) == (12, 1, 1)


def test_series_are_bounded_and_lose_no_time(registry):
    bus, types = optap.Bus(), [(f"type{index}",) for index in range(120)]
    with optap.PrometheusSink(registry) as sink:
        bus.attach(optap.TracingObserver(sink))
        for index in range(80):
            Scripted(*types, name=f"model{index}", bus=bus).run()
            if index % 30 == 0:
                sink.flush()
    text = scrape(registry)
    runs, seconds = by(text, "optap_run_duration_seconds_count", "model"), "optap_operator_seconds_total"
    assert (len(runs), runs[store.OTHER]) == (store.MAX_MODELS + 1, 80 - store.MAX_MODELS)
    assert len(samples(text, seconds)) <= store.MAX_SERIES + store.MAX_MODELS + 1
    first = {s.labels["operator_type"] for s in samples(text, seconds) if s.labels["model"] == "model0"}
    assert first == {store.OTHER, *(type for (type,) in types[20:])}
    assert total(text, seconds) == pytest.approx(80 * sum(range(121)) / 1e6)


def test_runs_that_a_stalled_writer_cannot_take_are_counted_as_lost(registry, monkeypatch):
    monkeypatch.setattr("sinks.prometheus.sink.DEFAULT_CAPACITY", 60)
    model, is_stalled, go_on, apply_changes = (
        Scripted(*NETWORK),
        *(threading.Event() for _ in "ab"),
        store.apply_changes,
    )
    monkeypatch.setattr(
        store, "apply_changes", lambda *given: (is_stalled.set(), go_on.wait(), apply_changes(*given))
    )
    with optap.PrometheusSink(registry) as sink:
        model.bus.attach(optap.TracingObserver(sink))
        assert not sink.flush(0) and is_stalled.wait(60)
        model.run(25)
        go_on.set()
    text = scrape(registry)
    assert (total(text), total(text, "optap_dropped_runs_total")) == (25, 15)


def test_requests_are_counted_by_name_within_a_bound(registry):
    model = Scripted(*NETWORK)
    with optap.PrometheusSink(registry) as sink, model.bus.attach(optap.TracingObserver(sink)):
        for index in range(30):
            with optap.request("search") as request:
                model.run()
                request.status = optap.Status.ERROR if index < 4 else optap.Status.OK
        for index in range(500):
            with optap.request(f"item {index}"):
                pass
    text = scrape(registry)
    counts = by(text, "optap_request_duration_seconds_count", "name")
    assert (counts["search"], sum(counts.values()), len(counts)) == (26, 526, store.MAX_MODELS + 1)
    assert by(text, "optap_request_errors_total", "name")["search"] == 4
    in_models_s = by(text, "optap_request_model_seconds_total", "name")["search"]
    assert 26 * 10e-6 <= in_models_s <= by(text, "optap_request_duration_seconds_sum", "name")["search"]


def test_generations_have_the_standard_metrics_and_leave_the_programs_own_alone(registry):
    client.Histogram("gen_ai_server_time_to_first_token_seconds", "Mine.", registry=registry).observe(7)
    with optap.PrometheusSink(registry) as sink, optap.Bus().attach(optap.TracingObserver(sink)):
        for output_tokens in 11, 1:
            with optap.request("generate small") as request:
                request.model_name, request.first_token_ns, request.decode_ns = "small", 10**8, 10**9
                request.prompt_tokens, request.output_tokens, request.batch_size = 5, output_tokens, 2
    text = scrape(registry)
    assert by(text, "gen_ai_client_token_usage_sum", "gen_ai_token_type") == {"input": 20, "output": 24}
    later = "gen_ai_server_time_per_output_token_seconds"
    assert (by(text, f"{later}_sum", "gen_ai_request_model"), total(text, f"{later}_count")) == (
        {"small": 0.1},
        1,
    )
    assert total(text, "gen_ai_server_time_to_first_token_seconds_sum") == 7


def test_a_run_that_is_kept_for_being_slow_is_in_the_latency_and_not_in_the_operators(registry):
    class KeepsTheThirdAsAnOutlier(optap.Every):
        choices = iter([(1.0, False), (1.0, False), (1.0, True)])

        def keep(self, *about_the_run):
            return next(self.choices)

    model = Scripted(("Add",))
    with optap.PrometheusSink(registry) as sink:
        model.bus.attach(optap.TracingObserver(sink), sample=KeepsTheThirdAsAnOutlier(1))
        model.run(3)
    text = scrape(registry)
    assert (total(text), total(text, "optap_operator_seconds_total")) == (3, pytest.approx(2e-6))


def test_readings_are_gauges(registry):
    model = Scripted(*NETWORK)
    with optap.PrometheusSink(registry) as sink, model.bus.attach(optap.TracingObserver(sink)):
        for value in 3, 0.25:
            with model.publisher.announcing() as place:
                place.publish("Out of range", optap.EventType.COUNTER_EVENT, data=Reading(value, "share"))
            assert by(scrape(registry), "optap_reading", "name") == {"Out of range": value}


@needs_prometheus
def test_promtool_accepts_it_and_users_text_stays_text(registry):
    model = Scripted((AWKWARD, AWKWARD), ("x" * 10_000, "other"), name=AWKWARD)
    with optap.PrometheusSink(registry) as sink, model.bus.attach(optap.TracingObserver(sink)):
        model.run()
    text = scrape(registry)
    checked = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True, text=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")
    expected = AWKWARD.replace("\udc80", "\\udc80")
    assert by(text, "optap_run_duration_seconds_count", "model") == {expected: 1}
    assert max(map(len, by(text, "optap_operator_seconds_total", "operator_type"))) == 128


def test_separate_processes_add_up_in_the_librarys_multiprocess_mode(tmp_path):
    code = """
import optap, prometheus_client as client
from prometheus_client.multiprocess import MultiProcessCollector
from tests.dashboards import Scripted
client.Counter("requests", "Requests.").inc()
own, fresh = client.CollectorRegistry(auto_describe=True), client.CollectorRegistry()
model = Scripted(("Add",))
MultiProcessCollector(own), MultiProcessCollector(fresh)
with optap.PrometheusSink(own) as sink:
    model.bus.attach(optap.TracingObserver(sink), sample=optap.Every(3))
    model.run(7)
assert client.generate_latest(own) == client.generate_latest(fresh)
print(client.generate_latest(fresh).decode())
"""
    env = {**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    for processes in 1, 2:
        text = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env, text=True)
        assert (total(text), total(text, "requests_total")) == (7 * processes, processes)


def test_a_wrong_registry_or_folder_is_refused(registry, monkeypatch, tmp_path):
    with pytest.raises(optap.UsageError, match="CollectorRegistry, not 9464"):
        optap.PrometheusSink(9464)
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path / "missing"))
    with pytest.raises(optap.UsageError, match="PROMETHEUS_MULTIPROC_DIR"):
        optap.PrometheusSink(registry)


def test_runs_that_only_another_observer_takes_are_counted(registry):
    model = Scripted(*NETWORK)
    with optap.PrometheusSink(registry) as sink:
        model.bus.attach(optap.TracingObserver(sink), sample=optap.Every(10))
        model.bus.attach(optap.BufferedProfiler(1000), sample=optap.Every(3))
        model.run(60)
        model.run(9, failed=True)
        with model.bus.run():
            model.run(1)
    text = scrape(registry)
    assert by(text, "optap_run_duration_seconds_count", "model") == {"scripted": 61, "(none)": 1}
    assert total(text, "optap_run_errors_total") == 9
