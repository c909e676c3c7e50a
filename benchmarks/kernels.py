"""What XNNPACK's kernel times cost on ResNet-8, against a bare LiteRT Interpreter."""

from benchmarks.harness import RESNET, bare_litert, cifar_images
from benchmarks.tracing import traced
from instrument import EventType
from runtime import Session


def run():
    image = cifar_images()[0]
    bare, session = bare_litert(RESNET, image), Session(RESNET)
    both, mask = (session, lambda: session.run(image), bare), EventType.DELEGATE_OPERATOR_INVOKE_EVENT
    yield from traced("kernel events on every run, to Arrow", *both, 1.7, mask=mask)
