"""PyTorch's own operators, as kernels inside the modules that dispatch them."""

import logging
import threading
from collections import Counter

import pytest

from instrument import EventType, TracingObserver
from runtime import tap
from sinks import ArrowSink, diff, summarize
from tests.runtime.engines.torch.test_torch_tap import Does, Ends, X, net, nn, torch

KERNEL = EventType.DELEGATE_OPERATOR_INVOKE_EVENT


class WithKernels(Ends):
    mask = Ends.mask | KERNEL

    @property
    def kernels(self):
        return sorted((e for e in self.events if e.type == KERNEL), key=lambda event: event.start_ns)

    @property
    def outermost(self):
        return [(e.tag, e.operator.name) for e in self.kernels if not (e.parent and e.parent.type == KERNEL)]


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def heard(model):
    observer = WithKernels()
    tap(model).attach(observer)
    return observer


def test_kernels_lie_in_their_module_or_between_modules():
    model = Residual(nn.Linear(4, 4), Residual(nn.Tanh()))
    expected, observer = model(X), heard(model)
    assert torch.equal(model(X), expected)
    assert observer.outermost == [
        ("aten::linear", "0"), ("aten::tanh", "1.0"), ("aten::add", "1"), ("aten::add", ""),
    ]  # fmt: skip
    linear, product = observer.kernels[:2]
    assert (product.tag, product.parent, product.metadata1) == ("aten::addmm", linear, 1)
    assert linear.parent.tag == "Linear"
    for event in filter(lambda event: event.parent and event.parent.operator, observer.events):
        end_ns, outer = event.start_ns + event.duration_ns, event.parent
        assert outer.start_ns <= event.start_ns <= end_ns <= outer.start_ns + outer.duration_ns


def test_the_same_kernels_in_other_modules_are_another_run():
    turns = [True, False]
    model = nn.Sequential(Does(lambda x: -x if turns[0] else x), Does(lambda x: x if turns.pop(0) else -x))
    observer = heard(model)
    model(X), model(X)
    assert observer.outermost == [("aten::neg", "0"), ("aten::neg", "1")]


def test_it_agrees_with_the_profiler_which_may_run_around_it():
    model = net()
    observer = heard(model)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        model(X)
    theirs = [event.name for event in profiler.events() if event.cpu_parent is None]
    assert [tag for tag, _ in observer.outermost] == theirs == ["aten::linear", "aten::relu_", "aten::linear"]


def test_a_fused_layer_is_opened_and_no_time_counts_twice(tmp_path):
    model = nn.Sequential(nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)).eval()
    with torch.no_grad(), ArrowSink(tmp_path) as log, tap(model) as tapped:
        tapped.attach(TracingObserver(log, mask=TracingObserver.mask | KERNEL))
        for _ in range(30):
            model(torch.ones(2, 32, 64))
    summary = summarize(tmp_path)
    kernels = {row["type"]: row for row in summary.kernels.to_pylist()}
    assert {"aten::_transformer_encoder_layer_fwd", "aten::native_layer_norm", "aten::addmm"} < set(kernels)
    assert {row["name"] for row in kernels.values()} == {"0"}
    (layer,) = summary.operators.to_pylist()
    assert sum(row["share"] for row in kernels.values()) <= layer["share"] <= 1
    assert diff(tmp_path, tmp_path).operators["type"].to_pylist() == ["TransformerEncoderLayer"]


def test_a_module_inside_an_autograd_function():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return model.inner(x)

    model = Does(Twice.apply)
    model.inner = nn.Tanh()
    observer = heard(model)
    model(X)
    tanh = observer.kernels[-1]
    assert (tanh.tag, tanh.parent.tag, tanh.parent.parent.tag) == ("aten::tanh", "Tanh", "Twice")


def test_a_failing_kernel_ends_and_the_clock_goes_off():
    model = net()
    observer = heard(model)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(X.T)
    assert observer.runs[0].status and observer.outermost == [("aten::linear", "0")]
    observer.events.clear()
    torch.neg(X)
    model(X)
    assert [name for _, name in observer.outermost] == ["0", "1.0", "1.1"]


def test_a_model_that_another_calls_keeps_its_own_kernels():
    helper = nn.Sequential(nn.Tanh())
    model = Does(lambda x: helper(-x).abs())
    inner, outer = heard(helper), heard(model)
    model(X)
    assert inner.outermost == [("aten::tanh", "0")]
    assert outer.outermost == [("aten::neg", ""), ("aten::abs", "")]


def test_threads_keep_their_own_kernels():
    model = nn.Sequential(Does(lambda x: x.tanh() if x.dim() == 2 else x.neg().neg()))
    observer = heard(model)
    threads = [threading.Thread(target=lambda x=x: [model(x) for _ in range(200)]) for x in (X, X[0], X)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    by_run = {run: [] for run in observer.runs}
    for event in observer.kernels:
        by_run[event.run].append(event.tag)
    assert Counter(map(tuple, by_run.values())) == {("aten::tanh",): 400, ("aten::neg",) * 2: 200}


def test_a_long_run_keeps_only_its_start(caplog):
    model = Does(lambda x: [model.step(x) for _ in range(17000)][-1])
    model.step = Does(lambda x: x.neg().neg())
    observer = heard(model)
    with caplog.at_level(logging.WARNING, "optap"):
        assert torch.equal(model(X), X)
    (warning,) = caplog.records
    assert 0 < warning.args[1] == 3 * 17000 - len(observer.events)


def test_without_the_clock_modules_are_still_timed(monkeypatch, caplog, tmp_path):
    from runtime.engines.torch import clock

    monkeypatch.setattr(clock, "_LIBRARY", tmp_path / "absent.so")
    caches = clock.why_no_clock, clock.proved_clock
    try:
        for cache in caches:
            cache.cache_clear()
        for model in (net(), net()):
            observer = heard(model)
            model(X)
            assert observer.names == ["0", "1.0", "1.1", "1"]
    finally:
        for cache in caches:
            cache.cache_clear()
    assert ["C compiler" in message for message in caplog.messages] == [True]
