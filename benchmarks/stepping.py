"""The least that each way of stepping through ResNet-8 could cost: the calls alone, with no events."""

from functools import partial

from benchmarks.harness import RESNET, bare_litert, cifar_images, compare, repeated
from instrument import BufferedProfiler
from runtime import Session
from runtime.backends.litert.profiler import ProfiledModel
from runtime.planning.plans import STEPWISE


def run():
    image, session = cifar_images()[0], Session(RESNET)
    with session.attach(BufferedProfiler()):
        session.run(image)
    executor = session._runner._pools[STEPWISE].first.executors[0]
    through_c, kept_alive = [], []
    for job in executor.jobs:
        kept_alive.append(engine := ProfiledModel(job.region.as_model()[0], threads=1))
        engine.run(0, [job.values[tensor] for tensor in job.region.inputs])
        call = partial(engine._api.library.LiteRtRunCompiledModel, *engine._signatures[0].run_arguments)
        through_c.append(((), call))

    def step(calls):
        for copies, call in calls:
            for target, source in copies:
                target[:] = source
            call()

    bare = repeated(bare_litert(RESNET, image), 20)
    for case, calls in (
        ("Interpreters, with their copies", executor._shortcut.calls),
        ("the C API, as if buffers were shared", through_c),
    ):
        yield compare(f"stepping through {case} / bare", repeated(partial(step, calls), 20), bare)
