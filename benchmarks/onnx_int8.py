"""Quantized ONNX models, against those of onnxruntime's own quantizers."""

import os
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np

from benchmarks.harness import CORPUS, Result, compare, repeated
from benchmarks.minilm import bare_onnxruntime
from runtime import Session, calibrate
from runtime.comparing.answers import Noise
from runtime.quantization import quantize

ULTRAFACE = CORPUS / "models" / "ultraface_rfb_320.onnx"
MINILM = "Xenova/all-MiniLM-L6-v2"


def frames(photos, count):
    """Random crops of the photos, every other one flipped, as UltraFace takes them."""
    random = np.random.default_rng(0)
    for n in range(count):
        side = random.integers(150, 224)
        top, left = random.integers(0, 224 - side, 2)
        rows, columns = top + np.arange(240) * side // 240, left + np.arange(320) * side // 320
        crop = photos[n % len(photos)][rows][:, columns[:: (-1) ** n]]
        yield (crop.transpose(2, 0, 1)[None].astype(np.float32, order="C") - 127) / 128


def stock_int8(model, samples, out):
    """Its quickest form on x86: optimised first, with unsigned activations and signed weights."""
    import onnx
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

    proto = onnx.version_converter.convert_version(onnx.load(model), 13)  # for a scale in each channel
    for value in list(proto.graph.input)[1:]:  # weights that are also inputs are never folded
        proto.graph.input.remove(value)
    onnx.save(proto, out)
    quant_pre_process(out, out, skip_symbolic_shape=True)
    feeds = ({"input": x} for x in samples)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(out, out, reader, per_channel=True, activation_type=QuantType.QUInt8)
    return out


def ultraface(folder, count=28, rounds=21):
    photos = np.load(CORPUS / "data" / "photos_224.npz")["x"]
    calibration, held_out = list(frames(photos[::2], count)), list(frames(photos[1::2], count))
    with Session(ULTRAFACE) as session:
        calibrate(session, [[x] for x in calibration], folder / "ranges")
    paths = (
        quantize(ULTRAFACE, folder / "ranges", folder / "ours.onnx"),
        stock_int8(ULTRAFACE, calibration, folder / "stock.onnx"),
        ULTRAFACE,
    )
    ours, stock, exact = sessions = [bare_onnxruntime(path) for path in paths]
    timed = [repeated(lambda s=s: s.run(None, {"input": held_out[0]}), 5) for s in sessions]
    yield compare("UltraFace, int8 / onnxruntime's own int8", timed[0], timed[1], 1.1, rounds)
    yield compare("UltraFace, int8 / float", timed[0], timed[2], rounds=rounds)
    noises = {ours: Noise(), stock: Noise()}
    for x in held_out:
        for session, noise in noises.items():
            noise.add(exact.run(["scores"], {"input": x})[0], session.run(["scores"], {"input": x})[0])
    note = f"onnxruntime's own {noises[stock].sqnr_db():.1f} dB"
    yield Result("UltraFace, int8: SQNR of the scores in dB", noises[ours].sqnr_db(), note=note)


def sentences(count):
    """Prose from Python's language reference."""
    found = re.findall(r"[A-Z][a-z]+(?: [A-Za-z,-]+){6,40}\.", " ".join(" ".join(topics.values()).split()))
    return list(dict.fromkeys(found))[:count]


def embeddings(path, encodings):
    session, means = bare_onnxruntime(path), []
    for encoding in encodings:
        ids = np.array([encoding.ids])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        means.append(session.run(None, feeds)[0][0].mean(0))
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def minilm(folder, count=200, rounds=11):
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import quantize_dynamic
    from tokenizers import Tokenizer

    model = hf_hub_download(MINILM, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    encodings = tokenizer.encode_batch(sentences(count))
    paths = quantize(model, None, folder / "ours.onnx", scheme="dynamic"), folder / "stock.onnx"
    quantize_dynamic(model, paths[1])
    ours_mb, stock_mb = (path.stat().st_size / 1e6 for path in paths)
    yield Result("MiniLM, dynamic: size in MB", ours_mb, 25, f"onnxruntime's own {stock_mb:.1f}")
    exact = embeddings(model, encodings)
    ours, stock = ((embeddings(path, encodings) * exact).sum(1) for path in paths)
    note = f"lowest {ours.min():.4f}; onnxruntime's own {stock.mean():.4f}, lowest {stock.min():.4f}"
    yield Result("MiniLM, dynamic: mean cosine to float", float(ours.mean()), 0.99, note, is_floor=True)
    ids = np.array([[token for encoding in encodings for token in encoding.ids][:128]])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    timed = [repeated(lambda s=s: s.run(None, feeds), 3) for s in map(bare_onnxruntime, paths)]
    yield compare("MiniLM, dynamic / onnxruntime's own dynamic", *timed, rounds=rounds)


def run():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for cases in (ultraface, minilm):
        with tempfile.TemporaryDirectory() as folder:
            yield from cases(Path(folder))
