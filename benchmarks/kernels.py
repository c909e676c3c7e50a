"""What XNNPACK's kernel times cost on ResNet-8, against a bare LiteRT Interpreter."""

from unittest import mock

from benchmarks.harness import RESNET, bare_litert, cifar_images, compare, repeated
from benchmarks.tracing import traced
from instrument import EventType
from runtime import Session
from runtime.engines.litert.profiler_twin import ProfiledKernel
from runtime.model.loading import load_model
from runtime.model.region import Region


def run():
    image = cifar_images()[0]
    bare, session = bare_litert(RESNET, image), Session(RESNET)
    both, mask = (session, lambda: session.run(image), bare), EventType.DELEGATE_OPERATOR_INVOKE_EVENT
    yield from traced("kernel events on every run, to Arrow", *both, 1.7, mask=mask)
    model = load_model(RESNET)
    whole = Region.around(model, model.subgraphs[0], model.subgraphs[0].operators)
    # An interpreter has room for one profiler, which is optap's clock unless there is none.
    with mock.patch("runtime.engines.litert.clock.why_no_clock", lambda: "it is switched off"):
        kernel = ProfiledKernel(whole, threads=1)
    profiled = repeated(lambda: (kernel([image]), kernel.timings()), 20)
    yield compare("LiteRT's own profiler, read but not stored", profiled, repeated(bare, 20))
