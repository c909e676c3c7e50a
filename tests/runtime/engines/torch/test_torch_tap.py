"""`tap` on real PyTorch modules."""

import copy
import gc
import inspect
import io
import logging
import math
import os
import pickle
import subprocess
import sys
import threading
import weakref

import pytest

from instrument import Every, MinMaxRecorder, NonFiniteWatch, Observer, TracingObserver
from runtime import tap
from sinks import ArrowSink, MinMaxSink, read_ranges, summarize
from tests.recorder import Recorder

torch = pytest.importorskip("torch")
nn = torch.nn

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|nested tensors)")

X = torch.linspace(-1, 1, 8).reshape(2, 4)


class Ends(Observer):
    def __init__(self):
        self.events, self.runs = [], []

    def on_end(self, event):
        self.events.append(event)

    def on_run_end(self, run):
        self.runs.append(run)

    @property
    def names(self):
        return [event.operator.name for event in self.events]


class Does(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def net():
    return nn.Sequential(nn.Linear(4, 3), nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2))).eval()


def heard(model):
    ends = Ends()
    tap(model).attach(ends)
    return ends


def attributes(model):
    return [set(vars(module)) for module in model.modules()]


@pytest.mark.parametrize("kind", [Ends, Recorder])
def test_submodules_are_nested_operators(kind):
    model, observer = net(), kind()
    expected, before = model(X), attributes(model)
    with tap(model) as tapped:
        tapped.attach(observer)
        assert torch.equal(model(X), expected)
        assert attributes(model)[1:] == before[1:]
        assert [operator.name for operator in tapped.describe().operators] == ["0", "1", "1.0", "1.1"]
    assert attributes(model) == before
    first, relu, last, block = observer.events
    assert [(e.tag, e.metadata1, e.operator.name) for e in observer.events] == [
        ("Linear", 1, "0"), ("ReLU", 3, "1.0"), ("Linear", 4, "1.1"), ("Sequential", 2, "1"),
    ]  # fmt: skip
    assert relu.parent is last.parent is block
    assert (first.operator.input_shapes, first.operator.output_shapes) == (((2, 4),), ((2, 3),))
    assert first.plan == ("timed" if kind is Ends else "stepwise")


def test_no_module_holds_anything_during_a_run():
    seen = []
    model = nn.Sequential(Does(lambda x: seen.append(attributes(model) == before)))
    before, ends = attributes(model), Ends()
    tap(model).attach(ends, sample=Every(4))
    for _ in range(8):
        model(X)
    assert (seen.count(True), len(ends.runs)) == (8, 2)


def test_another_thread_stays_out_of_an_observed_run():
    def meanwhile(x):
        if threading.current_thread() is not thread:
            thread.start()
            thread.join()
        return x

    model, ends = nn.Sequential(Does(meanwhile), nn.ReLU()), Ends()
    thread = threading.Thread(target=model, args=[X])
    tap(model).attach(ends, sample=Every(1000, warmup=0))
    model(X)
    assert ends.names == ["0", "1"]


def test_shared_replaced_and_reentrant_modules():
    shared = nn.ReLU()
    model = nn.Sequential(shared, Does(lambda x: model(x[0]) if x.dim() == 2 else x), shared)
    ends = heard(model)
    model(X)
    assert (len(ends.runs), ends.names) == (1, ["0", "0", "1", "0", "1", "0"])
    model[1] = nn.Tanh()
    model(X)
    assert (ends.events[-2].tag, ends.events[-2].metadata1) == ("Tanh", 3)
    model.append(nn.Sigmoid())
    model(X)
    assert ends.events[-1].tag == "Sigmoid"


def test_an_exception_passes_through():
    error = KeyError("mine")

    def fail(x):
        raise error

    model = nn.Sequential(nn.ReLU(), nn.Sequential(Does(fail)), nn.ReLU())
    before, ends = attributes(model)[1:], heard(model)
    with pytest.raises(KeyError) as caught:
        model(X)
    assert caught.value is error and ends.runs[0].status and attributes(model)[1:] == before
    assert [bool(event.status) for event in ends.events] == [False, True, True]


def test_a_fault_of_ours_is_one_warning(monkeypatch, caplog):
    model = net()
    expected, _ = model(X), heard(model)
    monkeypatch.setattr("runtime.engines.torch.recorder.Recording.node_of", lambda *_: 1 / 0)
    with caplog.at_level(logging.WARNING, "optap"):
        assert torch.equal(model(X), expected) and torch.equal(model(X), expected)
    assert len(caplog.records) == 1


@pytest.mark.parametrize(
    "make",
    [
        net,
        lambda: nn.GRU(4, 2),
        lambda: torch.fx.symbolic_trace(net()),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)),
    ],
)
def test_a_deep_copy_is_untapped_and_independent(make):
    model = make()
    ends = heard(model)
    twin = copy.deepcopy(model)
    for weight in twin.parameters():
        weight.data.add_(1)
    answer = twin(X)[0]
    assert not ends.runs and not torch.equal(answer, model(X)[0])
    assert list(twin.state_dict()) == list(make().state_dict())


def test_saved_modules_and_replicas_hold_nothing_of_optap():
    model, file = net(), io.BytesIO()
    before, _ = attributes(model), heard(model)
    torch.save(model, file)
    assert b"runtime" not in file.getvalue() and b"instrument" not in file.getvalue()
    assert attributes(pickle.loads(pickle.dumps(model))) == attributes(copy.copy(model)) == before
    assert "forward" not in vars(model._replicate_for_data_parallel())


def test_training_gives_the_same_gradients():
    model = net().train()
    twin = copy.deepcopy(model)
    tap(model).attach(NonFiniteWatch())
    for one in (model, twin):
        one(X).sum().backward()
    assert all(
        torch.equal(a.grad, b.grad) for a, b in zip(model.parameters(), twin.parameters(), strict=True)
    )


def test_the_module_is_freed_at_once():
    model = net()
    tapped = tap(model)
    tapped.attach(Ends())
    gc.disable()
    try:
        model(X), model.forward(X)
        weight = weakref.ref(model[0].weight)
        del model
        assert tapped.closed and weight() is None
    finally:
        gc.enable()


def test_a_wrapper_around_the_tap_outlives_it():
    model = net()
    tapped, inner = tap(model), model.forward
    model.forward = lambda x: inner(x) + 1
    expected = model(X)
    tapped.close()
    assert torch.equal(model(X), expected) and "compile" not in vars(model)


def test_a_forked_child_is_observed():
    model = nn.Sequential(nn.Identity())
    ends = heard(model)
    if not (pid := os.fork()):
        try:
            model(X)
        finally:
            os._exit(ends.names != ["0"])
    assert os.waitpid(pid, 0)[1] == 0


def test_the_transformer_fast_path_stays_on(monkeypatch):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False] * 3, [False, False, True]])
    fused, calls = torch._transformer_encoder_layer_fwd, []
    with torch.no_grad():
        expected, ends = model(x, src_key_padding_mask=padding), heard(model)
        tap(model).attach(NonFiniteWatch())
        monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *a: calls.append(1) or fused(*a))
        assert torch.equal(model(x, src_key_padding_mask=padding), expected)
    assert len(calls) == 2 and ends.names == ["layers.0", "layers.1"]
    assert "fused kernel" in tap(model).describe().notes[0]


@pytest.mark.parametrize(
    "case", ["around", "wrapper", "child", "child in place", "in place before", "in place after"]
)
def test_compiled_modules_compile_once(case):
    torch._dynamo.reset()
    graphs = []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph.forward, "fullgraph": True}
    model = net()
    expected = model(X)
    if case == "wrapper":
        model = torch.compile(model, **options)
    elif case == "child":
        model[1] = torch.compile(model[1], **options)
    elif case == "child in place":
        model[1] = Does(model[1])
        model[1].compile(**options)
    elif case == "in place before":
        model = Does(model)
        model.compile(**options)
    if case == "in place after":
        model = Does(model)
    model(X)
    tapped, ends, call = tap(model), Ends(), model
    if case == "around":
        call = torch.compile(model, **options)
    elif case == "in place after":
        model.compile(**options)
    call(X)
    with tapped.attach(ends):
        assert torch.equal(call(X), expected)
    call(X)
    assert len(graphs) == 1 and len(ends.runs) == (case != "around")
    assert ends.names == ["0", "1"] * case.startswith("child")


@pytest.mark.parametrize("case", ["forward", "graph break", "function inside"])
def test_observers_do_not_disturb_the_compiler(case):
    def count_graphs(is_tapped):
        torch._dynamo.reset()
        graphs, inner = [], net()
        compiled = torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
        pause = Does(torch.compiler.disable(torch.neg)) if case == "graph break" else nn.Identity()
        model = call = Does(nn.Sequential(inner, pause, nn.Tanh()))
        other = net()
        tapped = tap(model if is_tapped else other)
        if case == "forward":
            model.forward = compiled(model.forward)
        elif case == "graph break":
            call = compiled(model)
        else:
            model.function[0], model.inner = Does(compiled(lambda x: inner(x))), inner
        expected = call(X)
        with tapped.attach(Ends()):
            assert torch.equal(call(X), expected)
        call(X)
        return len(graphs)

    assert count_graphs(True) == count_graphs(False)


def test_export():
    model = Does(net())
    expected, ends = model(X), heard(model)
    assert torch.equal(torch.export.export(model, (X,)).module()(X), expected) and not ends.runs


def test_torchscript():
    model = net()
    expected, ends = model(X), heard(model)
    for scripted in (torch.jit.script(model), torch.jit.trace(model, X, check_trace=False)):
        outer = nn.Sequential(scripted)
        inside, around = heard(scripted), heard(outer)
        assert torch.equal(outer(X), expected)
        assert (len(inside.runs), inside.names, around.names) == (1, [], ["0"])
    assert not ends.runs


def test_ranges_are_taken_before_an_in_place_module(tmp_path):
    model, x = nn.Sequential(Does(torch.neg), nn.ReLU(inplace=True), Does(lambda x: {"a": [x]})), X.bfloat16()
    with MinMaxSink(tmp_path / "minmax.bin") as sink, tap(model) as tapped:
        tapped.attach(MinMaxRecorder(sink))
        model(x.requires_grad_())
    recording = read_ranges(tmp_path / "minmax.bin")
    ranges = {recording.names[key]: tuple(bounds) for key, bounds in recording.ranges("percentile").items()}
    assert ranges == {"input": (-1, 1), "0": (-1, 1), "1": (0, 1), "2:a:0": (0, 1), "output:a:0": (0, 1)}


def test_the_first_nan_is_blamed_on_its_maker():
    class Block(nn.Sequential):
        def forward(self, x):
            return self[0](x.log())

    for maker, x, name in [
        (Does(torch.log), X, "Does"),
        (Block(nn.ReLU()), X, "Block"),
        (Does(abs), X * math.nan, None),
    ]:
        model, watch = nn.Sequential(nn.Identity(), maker, nn.ReLU()), NonFiniteWatch()
        tap(model).attach(watch)
        model(x)
        assert (watch.finding and watch.finding.tensor.operator_type) == name


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_other_devices_have_launch_times(device, tmp_path):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    model = net().to(device)
    with ArrowSink(tmp_path) as log, tap(model) as tapped:
        tapped.attach(TracingObserver(log))
        model(X.to(device))
    summary = summarize(tmp_path)
    assert summary.sections["plan"].to_pylist() == ["timed-launch"] and "launch times" in summary.notes[0]


def test_an_untouched_transformers_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=32, n_embd=8, n_layer=1, n_head=2, eos_token_id=None, bos_token_id=0
    )
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])
    signature, expected = inspect.signature(model.forward), model.generate(ids, max_new_tokens=3)
    with ArrowSink(tmp_path) as log, tap(model) as tapped:
        tapped.attach(TracingObserver(log))
        assert inspect.signature(model.forward) == signature
        assert torch.equal(model.generate(ids, max_new_tokens=3), expected)
    summary = summarize(tmp_path)
    operators = {row["name"]: row for row in summary.operators.to_pylist()}
    assert summary.runs == 3 and operators["transformer.h.0.mlp"]["type"] == "GPT2MLP"
    assert sum(row["share"] for row in operators.values()) <= 1


def test_the_registry_does_not_import_torch():
    code = "import sys, runtime.engines.registry; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
