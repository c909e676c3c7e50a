"""transformers' `generate` as a request, on tiny models with random weights."""

import json
import os
import subprocess
import sys
import threading
import warnings
from collections import Counter
from contextlib import contextmanager
from time import perf_counter_ns

import pytest

import optap
from tests.conftest import ROOT

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

PROMPT = torch.tensor([[1, 2, 3, 4, 5]])
PADDED = {
    "input_ids": torch.tensor([[0, 2, 3], [4, 5, 6]]),
    "attention_mask": torch.tensor([[0, 1, 1], [1] * 3]),
}
SPECIAL = {"vocab_size": 32, "eos_token_id": None, "bos_token_id": 0, "pad_token_id": 0}


def gpt2():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, **SPECIAL)
    ).eval()


class Heard(optap.Observer):
    mask = optap.TracingObserver.mask
    lets_sampler_choose = True

    def __init__(self):
        self.requests, self.calls = [], []

    def on_request(self, request):
        self.requests.append(request)

    def on_record(self, record):
        self.calls += [record] if record.is_request else []


@contextmanager
def hearing(model, sample=None):
    with optap.tap(model) as tap:
        tap.bus.strict = True
        tap.attach(heard := Heard(), sample=sample)
        yield heard


class Stopwatch:
    def __init__(self):
        self.times_ns = []

    def put(self, tokens):
        self.times_ns.append(perf_counter_ns())

    def end(self):
        pass


def lengths(request):
    return request.batch_size, request.prompt_tokens, request.output_tokens


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"inputs": PROMPT}, (1, 5, 4)),
        ({"inputs": PROMPT, "do_sample": True, "num_return_sequences": 2}, (1, 5, 4)),
        ({"inputs": PROMPT, "num_beams": 3}, (1, 5, 4)),
        ({"inputs": PROMPT, "use_cache": False}, (1, 5, 4)),
        ({"inputs_embeds": torch.ones(2, 6, 8)}, (2, 6, 4)),
        (PADDED, (2, 3, 4)),
        ({}, (1, None, 4)),
    ],
)
def test_every_way_of_decoding_is_one_request_and_gives_the_same(arguments, expected):
    model = gpt2()
    generate, names, state = model.generate, set(vars(model)), torch.get_rng_state()
    plain, plain_state = generate(max_new_tokens=4, **arguments), torch.get_rng_state()
    torch.set_rng_state(state)
    with hearing(model, optap.Every(2)) as heard:
        assert torch.equal(generate(max_new_tokens=4, **arguments), plain)
    assert torch.equal(torch.get_rng_state(), plain_state) and set(vars(model)) == names
    (request,) = heard.requests
    assert (request.name, request.calls, lengths(request)) == ("generate GPT2LMHeadModel", 4, expected)
    assert [call.plan for call in heard.calls] == ["timed-prefill", "decode", "timed-decode", "decode"]


def test_each_token_is_timed_just_before_a_streamer_on_another_thread_gets_it():
    model, stopwatch = gpt2(), Stopwatch()
    with hearing(model) as heard:
        arguments = {"max_new_tokens": 3, "streamer": stopwatch}
        thread = threading.Thread(target=model.generate, args=[PROMPT], kwargs=arguments)
        thread.start()
        thread.join()
    (request,), (first, _, last) = heard.requests, heard.calls
    first_ns = request.start_ns + request.first_token_ns
    assert first.start_ns + first.duration_ns < first_ns < stopwatch.times_ns[1]
    assert last.start_ns + last.duration_ns < first_ns + request.decode_ns < stopwatch.times_ns[-1]


def test_it_nests_in_a_request_and_a_failure_is_its_status():
    model = gpt2()
    with hearing(model) as heard, optap.request("chat"):
        model.generate(PROMPT, max_new_tokens=2)
        model(PROMPT)
        with pytest.raises(IndexError):
            model.generate(PROMPT + 100, max_new_tokens=2)
        gpt2().generate(PROMPT, max_new_tokens=2)  # which is not tapped
    good, failed, outer = heard.requests
    assert good.outer is failed.outer is outer and (outer.calls, outer.model_name) == (4, None)
    assert (failed.status, failed.first_token_ns, failed.output_tokens) == (optap.Status.ERROR, None, 0)
    assert heard.calls[2].plan == "timed"


def test_an_assistants_tokens_are_not_the_models():
    model = gpt2()
    with hearing(model) as heard:
        answer = model.generate(PROMPT, max_new_tokens=6, assistant_model=gpt2())
    (request,) = heard.requests
    assert request.output_tokens == answer.shape[1] - 5 == 6


def test_an_encoders_call_is_a_part_of_the_prefill():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **SPECIAL)).eval()
    with hearing(model) as heard:
        model.generate(PROMPT, max_new_tokens=3)
    (request,) = heard.requests
    assert (request.calls, lengths(request)) == (4, (1, 5, 3))
    assert [(call.model.name[:5], call.plan) for call in heard.calls] == [
        ("T5Sta", "timed-prefill"), ("T5For", "timed-prefill"), *[("T5For", "timed-decode")] * 2,
    ]  # fmt: skip


def test_whisper_is_one_request_with_its_search_for_the_language():
    sizes = {"d_model": 8, "num_mel_bins": 4, "max_source_positions": 5, "max_target_positions": 16}
    for part in "encoder", "decoder":
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 8}
    config = transformers.WhisperConfig(**sizes, **SPECIAL | {"eos_token_id": 1}, decoder_start_token_id=2)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    vars(model.generation_config).update(
        lang_to_id={"<|en|>": 3, "<|de|>": 4}, begin_suppress_tokens=None, _from_model_config=False
    )
    with hearing(model) as heard:
        model.generate(torch.ones(1, 4, 10), max_new_tokens=3, min_new_tokens=3)
    (request,) = heard.requests
    assert lengths(request) == (1, None, 3) and request.calls == len(heard.calls) > 4


def test_growing_shapes_share_a_layout_and_are_described_as_growing(tmp_path):
    model = gpt2()
    with hearing(model) as heard, optap.ArrowSink(tmp_path) as log, optap.tap(model) as tap:
        tap.attach(optap.TracingObserver(log))
        model.generate(**PADDED, max_new_tokens=30)
        model.generate(PROMPT, max_new_tokens=2)
    assert len({call.layout for call in heard.calls[1:30]}) == 2
    blocks = [next(e.operator for e in call.events if e.tag == "GPT2Block") for call in heard.calls]
    assert blocks[1].input_shapes[:2] == ((2, 1, 8), (2, 1, 1, 4))
    assert blocks[29].input_shapes[:2] == ((2, 1, 8), (2, 1, 1, -1))
    assert blocks[31].input_shapes[0] == (1, 1, 8)
    summary = optap.summarize(tmp_path)
    assert {row["phase"] for row in summary.operators.to_pylist()} == {"prefill", "decode"}
    assert "gives its first token after" in summary.findings[0]
    assert summary.models["prefill_ns"][0].as_py() and summary.models["decode_ns"][0].as_py()
    (row,) = json.loads(summary.to_json())["generation"]
    requests = optap.read_requests(tmp_path).to_pylist()
    token_ns = sum(each["decode_ns"] / (each["output_tokens"] - 1) for each in requests) / 2
    assert (row["name"], row["count"], row["output_tokens"]) == ("GPT2LMHeadModel", 2, 16)
    assert row["tokens_per_second"] == pytest.approx(1e9 / token_ns, rel=0.01)
    assert row["first_token_ns"] == pytest.approx(
        sum(each["first_token_ns"] for each in requests) / 2, rel=0.01
    )


def test_a_budget_samples_the_first_prefills_and_judges_them_apart():
    model = gpt2()
    with hearing(model, optap.Budget(0.001, warmup=1000)) as heard:
        for _ in range(5):
            model.generate(PROMPT, max_new_tokens=2)
    assert Counter(call.plan for call in heard.calls) == {"timed-prefill": 4, "prefill": 1, "decode": 5}
    keep = optap.Budget(0.01).keep
    for _ in range(100):
        keep(1.0, 0, 1000, False)
    assert keep(1.0, 0, 50_000, False)[1] and not keep(1.0, 0, 50_000, False, "prefills")[1]


def test_spans_and_metrics_have_the_gen_ai_names():
    sdk = pytest.importorskip("opentelemetry.sdk.metrics.export")
    from opentelemetry.sdk.metrics import MeterProvider

    from tests.sinks.opentelemetry.test_sink import in_memory, tree

    model, (provider, finished), reader = gpt2(), in_memory(), sdk.InMemoryMetricReader()
    sink = optap.OpenTelemetrySink(provider, max_layers=0, meter_provider=MeterProvider([reader]))
    with sink, optap.tap(model) as tap, provider.get_tracer("app").start_as_current_span("chat"):
        tap.attach(optap.TracingObserver(sink), sample=optap.Every(100))
        for _ in range(2):  # no call of the second is sampled
            model.generate(**PADDED, max_new_tokens=4)
    name = "text_completion GPT2LMHeadModel"
    assert tree(finished()) == {"chat": None, name: "chat", "invoke GPT2LMHeadModel": name}
    spans = [span for span in finished() if span.name == name]
    usage = [
        [span.attributes[f"gen_ai.usage.{kind}_tokens"] for kind in ("input", "output")] for span in spans
    ]
    assert usage == [[6, 8], [6, 8]]
    metrics = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    points = {metric.name.removeprefix("gen_ai."): metric.data.data_points for metric in metrics}
    assert {p.attributes["gen_ai.token.type"]: p.sum for p in points["client.token.usage"]} == {
        "input": 12,
        "output": 16,
    }
    assert (
        points["server.time_to_first_token"][0].count == points["server.time_per_output_token"][0].count == 2
    )


def test_a_wrapped_from_pretrained_still_aims_its_warnings_at_the_caller():
    from runtime.engines.torch.generation import _loading

    def from_pretrained(cls):
        warnings.warn("old", stacklevel=2)

    with pytest.warns(UserWarning, match="old") as caught:
        line = _loading(from_pretrained)(int) or sys._getframe().f_lineno
    assert (caught[0].filename, caught[0].lineno) == (__file__, line)


def test_an_untouched_program_has_its_first_generation_and_each_load(tmp_path):
    gpt2().save_pretrained(tmp_path / "tiny")
    (tmp_path / "program.py").write_text(
        "import torch, transformers\n"
        "for _ in range(2):\n"
        "    model = transformers.GPT2LMHeadModel.from_pretrained('tiny')\n"
        "    model.generate(torch.tensor([[1, 2]]), max_new_tokens=3)\n"
    )
    command = [sys.executable, "-m", "optap", "run", "--out", "log", "--", "env", "OPTAP_RUN_PID=1"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    subprocess.run([*command, sys.executable, "program.py"], cwd=tmp_path, env=environment, check=True)
    log = tmp_path / "log"
    assert optap.read_requests(log)["output_tokens"].to_pylist() == [3, 3]
    assert optap.read_calls(log)["cold"].to_pylist() == [True, False, False] * 2
    loads = [(row["path"], row["file"], row["line"]) for row in optap.read_loads(log).to_pylist()]
    assert loads == [(str(tmp_path / "tiny"), str(tmp_path / "program.py"), 3)] * 2
