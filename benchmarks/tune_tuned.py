"""How often `optap tune` says that a model is already tuned, when it is."""

import optap
from benchmarks.harness import CORPUS, Result

TRIES = 20
LOOKS = 3


def fastest_threads(model):
    """More threads are a real gain where cores are idle, so the tuned program has taken it.

    A core that is busy for a moment hides that gain, so one look is not enough.
    """
    bests = [optap.tune(model, settings={"threads": 1}).best for _ in range(LOOKS)]
    names = [name for best in bests if best for name in best.change.split(" + ")]
    return max((int(name.split()[0]) for name in names if "thread" in name), default=1)


def run():
    false_gains = []
    for name in ("mobilenet_v1_025_224_float.tflite", "ultraface_rfb_320.onnx"):
        model = CORPUS / "models" / name
        settings = {"threads": fastest_threads(model)}
        bests = [optap.tune(model, settings=settings).best for _ in range(TRIES // 2)]
        false_gains += [best.change for best in bests if best]
    right = TRIES - len(false_gains)
    yield Result(
        f"already tuned, and said to be, of {TRIES}", right, 19, "; ".join(false_gains), is_floor=True
    )
