"""Photos as inputs: the accuracy from a folder of PNG files, and the memory that 5,000 of them take."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import CORPUS, RESNET, Result

CLASSES = "airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"
FEW, MANY = 2500, 5000


def optap(*arguments):
    """Return what the command printed, and the peak memory of its largest process in MB."""
    command = [sys.executable, "-m", "optap", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, output
    return output, usage.ru_maxrss / 1e3


def save_photos(folder, images, labels):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / CLASSES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / CLASSES[label] / f"img_{number}.png")


def accuracies(folder, images, labels):
    save_photos(folder / "test", images, labels)
    np.savez(folder / "test.npz", x=images.astype(np.float32), y=labels)
    compare = "compare", RESNET, RESNET.with_name("resnet8_int8.tflite"), "--rounds", 6, "--json", "--inputs"
    photos = json.loads(optap(*compare, folder / "test", "--pixels", "0..255")[0])
    array = json.loads(optap(*compare, folder / "test.npz", "--labels", folder / "test.npz")[0])
    for name, key in ("float", "a_accuracy"), ("int8", "b_accuracy"):
        note = f"{photos[key]:.2%} and {array[key]:.2%} on {len(images)} images"
        yield Result(
            f"ResNet-8 {name}: accuracy from PNGs less from an array", abs(photos[key] - array[key]), 0, note
        )


def memory(folder, images, labels):
    for count in FEW, MANY:
        rows = np.arange(count) % len(images)
        save_photos(folder / str(count), images[rows], labels[rows])
    for command, suffix in ("calibrate", "bin"), ("quantize", "tflite"):
        few_mb, many_mb = (
            optap(
                command,
                RESNET,
                "--inputs",
                folder / str(n),
                "--pixels",
                "0..255",
                "--out",
                folder / f"{n}.{suffix}",
            )[1]
            for n in (FEW, MANY)
        )
        held_mb = (MANY - FEW) * images[0].size * 4 / 1e6
        note = f"peaks of {few_mb:.0f} and {many_mb:.0f} MB; to hold them takes {held_mb:.0f} MB more"
        yield Result(
            f"{command}: peak memory with {MANY:,} photos / with {FEW:,}", many_mb / few_mb, 1.05, note
        )


def run():
    with tempfile.TemporaryDirectory() as folder, np.load(CORPUS / "data" / "cifar10_test.npz") as data:
        yield from accuracies(Path(folder), data["x"], data["y"])
        yield from memory(Path(folder), data["x"], data["y"])
