"""A program behaves the same whether or not its modules are observed, and they stay observed."""

import copy
import dataclasses
import gc
import signal
import subprocess
import sys
import threading
import warnings
from collections import Counter, UserDict
from collections.abc import Mapping

import pytest

from instrument import NonFiniteWatch, TracingObserver
from runtime import tap
from sinks import ArrowSink, summarize
from tests.recorder import Recorder

pytest.importorskip("torch")  # first, since a module that pytest has skipped stays half imported

from tests.runtime.engines.torch.test_torch_kernels import KERNEL, WithKernels
from tests.runtime.engines.torch.test_torch_tap import Does, X, heard, net, nn, torch

PROGRAM = """
import copy, io, pickle, sys, threading, traceback, warnings
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
warnings.simplefilter("ignore")
torch.manual_seed(0)
x = torch.ones(1, 2)

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(2, 2)
    def forward(self, x):
        return self.inner(x) + 1

class Served(Block): pass
class Direct(Block): pass
class Traced(Block): pass
class Trained(Block):
    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=True)

class Looks(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner
    def forward(self, x):
        print(len(traceback.extract_stack()), sorted(vars(self)))
        return self.inner(x) if self.inner else x

def serve():
    barrier.wait()
    for _ in range(10):
        served(x)

served, barrier = Served(), threading.Barrier(4)
threads = [threading.Thread(target=serve) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
Looks(Looks())(x)
Direct().forward(x)
nn.MSELoss()(Trained()(x.clone().requires_grad_()), x).backward()

model = Traced()
print(model(x), len(pickle.dumps(model)), sorted(vars(copy.deepcopy(model))))
print(torch.jit.script(model).code, torch.jit.trace(model, x).code, torch.fx.symbolic_trace(model).code)
for strict in (True, False):
    program = torch.export.export(model, (x,), strict=strict)
    print([(node.name, node.meta.get("nn_module_stack", {}).values()) for node in program.graph.nodes])

graphs = []
for number in range(10):  # more than Dynamo's limit of recompilations for one function
    exec(f"class Compiled(nn.Module):\\n def forward(self, x): return x + {number}")
    compiled = torch.compile(Compiled(), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    print(compiled(x), compiled(x), len(graphs))
"""


def test_a_program_prints_the_same_under_optap_run(tmp_path):
    (tmp_path / "app.py").write_text(PROGRAM)
    plain = [sys.executable, "app.py"]
    observed = [sys.executable, "-m", "optap", "run", "--out", "log", "--every", "1", "--", *plain]
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen(command, **options) for command in (plain, observed)]
    alone, beside = (child.communicate(timeout=200)[0] for child in children)
    assert [child.returncode for child in children] == [0, 0] and beside == alone
    summary, runs = summarize(tmp_path / "log"), Counter()
    for row in summary.sections.to_pylist():
        runs[row["name"]] += row["warm_runs"] + row["cold_runs"]
    assert runs == {"Served": 40, "Looks": 1, "Linear": 1, "Trained": 1, "Traced": 1, "Compiled": 20}
    assert "aten::addmm" in summary.kernels["type"].to_pylist()


@pytest.mark.parametrize("kind", [None, WithKernels, Recorder, NonFiniteWatch])
def test_a_warning_names_the_programs_line(kind):
    def warn(x):
        warnings.warn("of the child", stacklevel=5)  # past Does.forward and PyTorch's two frames
        warnings.warn("of the model", stacklevel=9)
        return x

    def outer(x):
        return model.child(x)

    model = Does(outer)
    model.child = Does(warn)
    with tap(model) as tapped, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if kind:
            tapped.attach(kind())
        _, line = model(X), sys._getframe().f_lineno
    lines = [outer.__code__.co_firstlineno + 1, line]
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, n) for n in lines]


@pytest.mark.parametrize("kind", [WithKernels, Recorder, NonFiniteWatch])
def test_reading_values_runs_none_of_the_programs_code(kind):
    touched = []

    def note(*args, **kwargs):
        touched.append(args[1:])
        raise AssertionError

    hooks = dict.fromkeys(["__iter__", "__len__", "__getitem__", "items", "values", "__format__"], note)
    bases = Mapping, dict, list, tuple, UserDict

    class Subclass(torch.Tensor):
        shape = property(note)
        __torch_function__ = classmethod(note)

    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(note)

    class Mode(torch.overrides.TorchFunctionMode):
        __torch_function__ = note

    @dataclasses.dataclass
    class Record:
        tensor: object
        __getattribute__ = note

    proxy = type("Proxy", (), {"__class__": property(note), "__getattr__": note, "__format__": note})()
    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (3,), dispatch_sizes_strides_policy="sizes")
    values = [type("Lazy", (base,), hooks)() for base in bases]
    values += [X[:1].as_subclass(Subclass), wrapper, proxy, Record(X[0]), {proxy: X}]
    model, observer = nn.Sequential(nn.Identity()), kind()
    subscription = tap(model).attach(observer)
    with Mode():
        assert model(values) is values and model(X) is X
    assert not touched and not subscription.error
    if kind is not NonFiniteWatch:
        assert [event.operator.output_shapes for event in observer.events] == [
            ((1, 4), (4,), (2, 4)),
            ((2, 4),),
        ]


def test_no_timeout_is_lost_and_later_runs_are_whole(tmp_path):
    def on_alarm(number, frame):
        raised.append(True)
        raise TimeoutError

    model, raised, caught = nn.Sequential(*(nn.Tanh() for _ in range(3))), [], 0
    gc.collect()  # Python ignores an exception in a finalizer, which other tests' garbage may have
    earlier = signal.signal(signal.SIGVTALRM, on_alarm)
    with ArrowSink(tmp_path) as log, tap(model) as tapped:
        tapped.attach(TracingObserver(log, mask=TracingObserver.mask | KERNEL))
        model(X)
        try:
            for attempt in range(150):
                try:
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0.0005)
                    while len(raised) == attempt:
                        model(X)
                except TimeoutError:
                    caught += 1
        finally:
            signal.signal(signal.SIGVTALRM, earlier)
        observer = WithKernels()
        tapped.attach(observer)
        model(X), model(X)
    assert caught == 150 and len(observer.runs) == 2
    assert observer.outermost == [("aten::tanh", name) for name in "012012"]


def test_endless_recursion_leaves_the_model_observed():
    model = nn.Sequential(Does(lambda x: model(x) if x is X else x))
    ends = heard(model)
    with pytest.raises(RecursionError):
        model(X)
    model(X + 1)
    assert [bool(run.status) for run in ends.runs] == [True, False] and ends.names[-1] == "0"


def test_a_direct_forward_gives_each_child_as_a_run():
    model = net()
    expected, ends = model(X), heard(model)
    assert torch.equal(model.forward(X), expected)
    assert len(ends.runs) == 2
    assert [(event.model.name, event.operator.name) for event in ends.events] == [
        ("Sequential", n) for n in "01"
    ]
    ends.events.clear()
    model(X)
    assert len(ends.runs) == 3 and ends.names == ["0", "1.0", "1.1", "1"]


def test_a_run_is_heard_while_another_thread_compiles():
    def backend(graph, inputs):
        thread.start()
        thread.join()
        return graph.forward

    model = net()
    ends, thread = heard(model), threading.Thread(target=model, args=[X])
    torch.compile(lambda x: x + 1, backend=backend)(X)
    assert len(ends.runs) == 1


def test_lazy_weights_and_ragged_inputs():
    model = nn.Sequential(nn.LazyLinear(3))
    ends = heard(model)
    model(X)
    model(torch.nested.nested_tensor([X, X[:1]], layout=torch.jagged))
    assert [event.operator.output_shapes for event in ends.events] == [((2, 3),), ((2, -1, 3),)]


def test_moved_modules_get_their_new_paths():
    model = nn.Sequential(nn.ReLU(), nn.Tanh())
    ends = heard(model)
    del model[0]
    model(X)
    assert [(event.tag, event.operator.name) for event in ends.events] == [("Tanh", "0")]


def test_accelerates_hooks_come_and_go():
    hooks = pytest.importorskip("accelerate.hooks")
    model = net()
    expected, ends = model(X), heard(model)
    for change in (hooks.add_hook_to_module, hooks.add_hook_to_module, hooks.remove_hook_from_module):
        change(model, *[hooks.ModelHook()] * (change is hooks.add_hook_to_module))
        assert torch.equal(model(X), expected) and torch.equal(copy.deepcopy(model)(X), expected)
    assert ends.names == ["0", "1.0", "1.1", "1"] * 3


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    import transformers

    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat"]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    transformers.BertTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device="cpu", local_files_only=True)
    expected, observer = model.encode(["a cat", "cat"]), WithKernels()
    tap(model).attach(observer)
    assert (model.encode(["a cat", "cat"]) == expected).all()
    assert (copy.deepcopy(model).encode(["a cat", "cat"]) == expected).all()
    (embeddings,) = (event for event in observer.events if event.tag == "BertEmbeddings")
    assert embeddings.operator.output_shapes == ((2, 4, 8),)
    assert "aten::gelu" in {event.tag for event in observer.kernels}
