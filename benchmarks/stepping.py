"""Where the cost of timing ResNet-8's operators lies: each way's calls alone, then optap's layers on top."""

import warnings
from ctypes import byref, c_void_p

from benchmarks.harness import RESNET, bare_litert, cifar_images, compare, repeated
from instrument import MinMaxRecorder, TracingObserver
from runtime import Config, Session
from runtime.backends.litert.context import Context
from runtime.backends.litert.kernel import RegionKernel
from runtime.backends.litert.kernel_times import load_library
from runtime.formats.loading import load_model
from runtime.graph.region import Region


def stepping(image, *, shares):
    model = load_model(RESNET)
    (graph,) = model.subgraphs
    values, steps = {graph.inputs[0]: image}, []
    for operator in graph.operators:
        region = Region.around(model, graph, [operator])
        kernel = RegionKernel(region, threads=1, use_xnnpack=True)
        inputs = [values[tensor] for tensor in region.inputs]
        values.update(zip(region.outputs, kernel(inputs), strict=True))
        copies = [
            (view.data.cast("B"), source.data.cast("B"))
            for position, (view, source) in enumerate(zip(kernel.fixed.inputs, inputs, strict=True))
            if not (shares and kernel.fixed.borrow(position, source))
        ]
        steps.append((copies, kernel.fixed.call, kernel))

    def request():
        for copies, call, _ in steps:
            for target, source in copies:
                target[:] = source
            call()

    return request


class DelegatedSingly:
    """Keeping all tensors makes LiteRT delegate each operator on its own, in one interpreter."""

    def __init__(self, image):
        from ai_edge_litert.interpreter import Interpreter

        with warnings.catch_warnings(action="ignore"):
            self.interpreter = Interpreter(str(RESNET), num_threads=1, experimental_preserve_all_tensors=True)
        self.image, self.wrapper = image, self.interpreter._interpreter
        self.library, self.profiler, self.context = load_library(), c_void_p(), Context(self.wrapper)
        self.library.LiteRtCreateProfiler(100, byref(self.profiler))
        self.context.set_profiler(self.profiler)
        self.wrapper.AllocateTensors(0)
        (self.source,) = self.wrapper.InputIndices().tolist()

    def __call__(self):
        self.wrapper.SetTensor(self.source, self.image, 0)
        self.library.LiteRtStartProfiler(self.profiler)
        self.wrapper.Invoke(0)


class Discarding:
    closed = False

    def write_run(self, record):
        pass

    write_latencies = write_extremes = write_run


def served(image, observer=None, **settings):
    session = Session(RESNET, Config(**settings))
    if observer:
        session.attach(observer)
    return lambda: session.run(image)


def run():
    image = cifar_images()[0]
    bare = repeated(bare_litert(RESNET, image), 20)
    for case, request in (
        ("an Interpreter for each operator, with copies between", stepping(image, shares=False)),
        ("an Interpreter for each operator, sharing buffers", stepping(image, shares=True)),
        ("one Interpreter delegated singly, with the profiler", DelegatedSingly(image)),
        ("a session that steps, with nobody listening", served(image, disable_compile=True)),
        ("a tracer whose sink discards", served(image, TracingObserver(Discarding()))),
        ("a min/max recorder whose sink discards", served(image, MinMaxRecorder(Discarding()))),
    ):
        yield compare(f"{case} / bare", repeated(request, 20), bare, rounds=101)
