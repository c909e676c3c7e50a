"""How many of a detector's detections default int8 keeps, on crops of the photos that it did not see."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import CORPUS, Result
from runtime import AccuracyError, Session, quantize
from runtime.model.graph import Operator, Tensor
from runtime.model.loading import load_model
from runtime.model.tflite_writer import write_tflite

BLAZEFACE = CORPUS / "models" / "face_detection_short_range_fp16.tflite"
ULTRAFACE = CORPUS / "models" / "ultraface_rfb_320.onnx"


def frames(count, seed, height, width):
    """Random crops, from -1 to 1 and flipped half the time. Every other one is of the photo with a face."""
    data, generator = np.load(CORPUS / "data" / "photos_224.npz"), np.random.default_rng(seed)
    photos, portrait = data["x"], next(at for at, name in enumerate(data["names"]) if "hopper" in name)
    for number in range(count):
        photo = photos[portrait if number % 2 else number % len(photos)]
        side = generator.integers(150, 224)
        top, left = generator.integers(0, 224 - side, 2)
        rows, columns = top + np.arange(height) * side // height, left + np.arange(width) * side // width
        yield photo[rows][:, columns[:: generator.choice([1, -1])]][None] / np.float32(127.5) - 1


def for_blazeface(count, seed):
    return [[frame] for frame in frames(count, seed, 128, 128)]


def for_ultraface(count, seed):
    return [[frame.transpose(0, 3, 1, 2).copy()] for frame in frames(count, seed, 240, 320)]


def ultraface_with_joined_head():
    """Its one output is [1, 5, anchors], as YOLO's: a box's centre and size in pixels, and then the score."""
    import onnx
    from onnx import helper, numpy_helper

    model = onnx.load(ULTRAFACE)
    graph, centres = model.graph, np.eye(5, dtype=np.float32)
    centres[:4, :4] = [[0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5], [-1, 0, 1, 0], [0, -1, 0, 1]]
    stored = {"side": np.float32(320), "face": np.array([1]), "centres": centres[..., None]}
    graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items())
    graph.node.extend(
        [
            helper.make_node("Mul", ["boxes", "side"], ["pixels"]),
            helper.make_node("Gather", ["scores", "face"], ["faces"], axis=2),
            helper.make_node("Concat", ["pixels", "faces"], ["rows"], axis=2),
            helper.make_node("Transpose", ["rows"], ["columns"], perm=[0, 2, 1]),
            helper.make_node("Conv", ["columns", "centres"], ["head"]),
        ]
    )
    del graph.output[:]
    graph.output.append(helper.make_tensor_value_info("head", onnx.TensorProto.FLOAT, [1, 5, 4420]))
    model.ir_version = 4  # from which on a weight need not be an input
    return model.SerializeToString()


def blazeface_with_joined_head():
    """Its one output is [1, anchors, 17]: the score, after a box and key points in pixels."""
    model = load_model(BLAZEFACE)
    (graph,) = model.subgraphs
    (places, logits), scores, last = graph.outputs, len(graph.tensors), len(graph.operators)
    tensors = *graph.tensors, Tensor("faces", "float32", (1, 896, 1)), Tensor("head", "float32", (1, 896, 17))
    head = (
        Operator(last, "LOGISTIC", (logits,), (scores,)),
        Operator(
            last + 1, "CONCATENATION", (places, scores), (scores + 1,), {"axis": 2}, "ConcatenationOptions"
        ),
    )
    graph = replace(graph, tensors=tensors, operators=graph.operators + head, outputs=(scores + 1,))
    return write_tflite(replace(model, subgraphs=(graph,), content=None))


def detected(model, samples, read):
    with Session(model) as session:
        return np.array([read(session.run(*sample)) for sample in samples])


def run(count=100):
    detectors = {
        "BlazeFace": (BLAZEFACE, for_blazeface, lambda outputs: outputs[1] > 0),
        "UltraFace": (ULTRAFACE, for_ultraface, lambda outputs: outputs[0][..., 1] > 0.5),
        "YOLO-style head, LiteRT": (
            blazeface_with_joined_head(),
            for_blazeface,
            lambda o: o[0][..., -1] > 0.5,
        ),
        "YOLO-style head, ONNX": (ultraface_with_joined_head(), for_ultraface, lambda o: o[0][:, -1] > 0.5),
    }
    for name, (model, make, read) in detectors.items():
        with tempfile.TemporaryDirectory() as folder:
            try:
                path, bar, note = quantize(model, None, Path(folder, "int8"), samples=make(count, 0)), 90, ""
            except AccuracyError as error:
                path, bar, note = error.attempt, None, "; quantize failed, and this is its attempt"
            test = make(count, 1)
            expected, actual = detected(model, test, read), detected(path, test, read)
        kept = 100 * np.sum(expected & actual) / expected.sum()
        note = f"of {expected.sum():,} anchors; {np.sum(actual & ~expected):,} more are new{note}"
        yield Result(f"{name}: detections kept, %", kept, bar, note, is_floor=True)
