"""What int8 costs ResNet-8 in accuracy, and what quantizing on the device costs a request."""

import itertools
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import CORPUS, RESNET, Result, cifar_images, seconds
from instrument import Every
from runtime import Session, calibrate
from runtime.quantization import State, quantize, quantize_on_device


def answers(model, images):
    with Session(model) as session:
        return np.array([session.run(image)[0].argmax() for image in images])


def accuracy(case, calibration):
    images, labels = cifar_images(), np.load(CORPUS / "data" / "cifar10_test.npz")["y"]
    with tempfile.TemporaryDirectory() as folder, Session(RESNET) as session:
        ranges = Path(folder, "ranges.bin")
        calibrate(session, calibration[:, None], ranges)
        ours = answers(quantize(RESNET, ranges, Path(folder, "int8.tflite")), images)
    original = answers(RESNET, images)
    before, after = np.mean(original == labels), np.mean(ours == labels)
    yield Result(
        f"{case}: top-1 points lost", round(100 * (before - after), 6), 1.0, f"{before:.1%} to {after:.1%}"
    )
    yield Result(f"{case}: changed answers, %", 100 * np.mean(ours != original), 3)


def serving():
    images = itertools.cycle(cifar_images("cifar10_calibration"))
    with Session(RESNET) as session:

        def request_s():
            return seconds(lambda: session.run(next(images)))

        usual_s = np.percentile([request_s() for _ in range(3000)][100:], 99)
        job = quantize_on_device(session, sample=Every(2), max_runs=500)
        durations_s = {State.SAMPLING: [], State.QUANTIZING: []}
        while (state := job.state) in durations_s:
            durations_s[state].append(request_s())
        job.wait()
    if job.state is not State.SWAPPED:
        raise RuntimeError(f"quantization ended as {job.state}: {job.error or job.report}")
    for state, case, bar in [
        (State.SAMPLING, "p99 while sampling every other run, over usual", None),
        (State.QUANTIZING, "p99 during quantization and swap, over usual", 2),
    ]:
        note = f"{len(durations_s[state]):,} requests; usual {usual_s * 1e6:,.0f} µs"
        yield Result(case, np.percentile(durations_s[state], 99) / usual_s, bar, note)


def run():
    calibration = cifar_images("cifar10_calibration")
    yield from accuracy("int8 ResNet-8", calibration)
    calibration[7, 0, 3, 3, 0], calibration[-1, 0, 5, 5, 1] = np.nan, 1e6
    yield from accuracy("with a NaN and a 1e6 outlier", calibration)
    yield from serving()
