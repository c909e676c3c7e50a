"""Whether RangeWatch stays quiet on ResNet-8's test images, how soon it notices wrong ones, and its cost."""

import math
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import RESNET, Result, cifar_images, compare, repeated
from instrument import Every, RangeWatch
from runtime import Session, calibrate
from runtime.quantization import quantize
from sinks import read_ranges


def as_input(session, image):
    """Quantize the image as an application would, if the model takes integers."""
    (spec,) = session.inputs
    if not spec.scale:
        return image
    limits = np.iinfo(spec.dtype)
    return np.round(image / spec.scale + spec.zero_point).clip(limits.min, limits.max).astype(spec.dtype)


def findings(session, watch, images):
    """Whether the watch has a finding after each image."""
    for image in images:
        session.run(as_input(session, image))
        yield watch.finding is not None


def noticing(case, model, recording, images):
    for fault, factor in ("doubled", 2), ("divided by 255", 1 / 255):
        with Session(model) as session:
            session.attach(watch := RangeWatch(recording))
            false = sum(findings(session, watch, images))
            found = list(findings(session, watch, images[:200] * factor))
        if factor > 1:
            yield Result(f"{case}: runs with a finding, of {len(images)} test images", false, 0)
        runs = found.index(True) + 1 if any(found) else math.inf
        first = watch.finding and watch.finding.tensors[0]
        note = f"first: {first.name} {first.kind}" if first else ""
        yield Result(f"{case}: runs to notice inputs {fault}", runs, 100, note)


def cost(case, model, recording, image, rounds):
    for every in 1, 100:
        with Session(model) as watched, Session(model) as plain:
            watched.attach(RangeWatch(recording), sample=Every(every))
            ours, peer = (repeated(lambda s=session: s.run(image), 200) for session in (watched, plain))
            yield compare(f"{case}: watching 1 run in {every}, over unwatched", ours, peer, rounds=rounds)


def run(rounds=21):
    images = cifar_images()
    with tempfile.TemporaryDirectory() as folder:
        ranges = Path(folder, "ranges.bin")
        with Session(RESNET) as session:
            calibrate(session, cifar_images("cifar10_calibration")[:, None], ranges)
        int8, recording = quantize(RESNET, ranges, Path(folder, "int8.tflite")), read_ranges(ranges)
        for case, model in ("float ResNet-8", RESNET), ("int8 ResNet-8", int8):
            yield from noticing(case, model, recording, images)
            yield from cost(case, model, recording, images[0], rounds)
        integers = quantize(RESNET, ranges, Path(folder, "integers.tflite"), float_io=False)
        yield from noticing("int8 ResNet-8 with integer inputs", integers, recording, images)
