"""What XNNPACK's kernel times cost on ResNet-8, against a bare LiteRT Interpreter."""

from benchmarks.harness import RESNET, bare_litert, cifar_images, compare, repeated
from benchmarks.tracing import traced
from instrument import EventType
from runtime import Session
from runtime.backends.litert.profiler import ProfiledModel


def run():
    image = cifar_images()[0]
    bare, session = bare_litert(RESNET, image), Session(RESNET)
    yield traced(
        "kernel events on every run, to Arrow / bare LiteRT",
        session,
        lambda: session.run(image),
        bare,
        1.7,
        runs=1000,
        mask=EventType.DELEGATE_OPERATOR_INVOKE_EVENT,
    )
    engine = ProfiledModel(session._ready().planners[0].model, threads=1)

    def profiled():
        return engine.run(0, [image]), engine.timings(0)

    yield compare("LiteRT's C profiler alone / bare LiteRT", repeated(profiled, 20), repeated(bare, 20))
