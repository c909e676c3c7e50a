"""The executors against one another, and how preparing scales."""

from benchmarks.harness import RESNET, cifar_images, compare, repeated, seconds
from instrument import BufferedProfiler
from runtime import Config, Session
from tests import models


def serving(model, x, times, *, stepwise=False, **settings):
    session = Session(model, Config(timing="stepwise", **settings))
    if stepwise:
        session.attach(BufferedProfiler(1))
    seconds(lambda: session.run(x), 5)
    return repeated(lambda: session.run(x), times)


def preparing(operators, **settings):
    content = models.chain(*["TANH", "NEG"] * (operators // 2))
    return lambda: seconds(lambda: Session(content, Config(**settings)).prepare())


def run():
    image = cifar_images()[0]
    pair = (serving(RESNET, image, 20, stepwise=True, executor=name) for name in ("dataflow", "linear"))
    yield compare("dataflow / linear, stepwise", *pair, 1.10)
    model, x = models.two_branches(512, depth=8, rows=256), models.noise(256, 512)
    for plan in ("unobserved", "stepwise"):
        pair = (
            serving(model, x, 3, stepwise=plan == "stepwise", executor=name)
            for name in ("parallel", "linear")
        )
        yield compare(f"parallel / linear, two heavy branches, {plan}", *pair, 0.70)
    for settings in ({"backends": "xnnpack"}, {"backends": "numpy"}, {"disable_compile": True}):
        pair = (preparing(operators, **settings) for operators in (10_000, 1000))
        label = settings.get("backends", "stepwise")
        yield compare(f"load and prepare 10,000 operators / 1,000, {label}", *pair, 12, rounds=7)
