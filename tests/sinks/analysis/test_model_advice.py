"""The advice on a model's settings and inputs, from figures that are made up and so are known."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from sinks.analysis.advice import inputs, settings
from sinks.analysis.advice.view import ModelView

MS = 1_000_000
RULES = [getattr(settings, name) for name in ("precision", "delegate", "optimization", "autograd")]
RULES += [getattr(inputs, name) for name in ("copy", "padding", "batching", "cache")]
LOOP = {"file": "app.py", "line": 3, "function": "rank", "is_carried": False, "is_repeated": True}
TORCH = {"engine": "torch", "cpu_arithmetic": []}
PADDED = {"mask_rows": 1, "mask_length": 512, "mask_longest": 12, "mask_tokens": 12}
BURSTS = np.tile([5_000] * 7 + [60_000], 25)
FAINT_BURSTS = np.tile([5_000] * 7 + [6_500], 25) + np.random.default_rng(0).integers(0, 1_000, 200)
NOISE = np.random.default_rng(0).choice([5_000, 60_000], 200, p=[0.88, 0.12])


def step(type, share=0.9, **columns):
    row = {"type": type, "share": share, "per_run_ns": share * 10 * MS, "count": 200, "backend": "cpu"}
    return row | {"dtype": "float32", "multiply_adds": 2 * 10**8, "bytes": 10**6} | columns


DENSE, VECTOR = [step("MatMul")], [step("MatMul", multiply_adds=250_000)]
HALF = [step("Conv2d", dtype="float16", multiply_adds=2 * 10**7)]
BUILT_IN = [step("CONV_2D", backend="litert")]


def advice_on(facts, operators=DENSE, *, kernels=(), gaps_ns=(5_000,) * 200, shapes=None, **columns):
    """Two hundred calls of 10 ms, with one in twenty inspected. A column is a function of its row."""
    calls = [
        {"source": "s", "thread": 1, "start_ns": int(start_ns), "duration_ns": 10 * MS, "request": None}
        | {"plan": "", "input_shapes": shapes(n) if shapes else [[1, 3, 8, 8]]}
        | {"inspection": None if n % 20 else json.dumps(facts(n) if callable(facts) else facts)}
        | {name: value(n) for name, value in columns.items()}
        for n, start_ns in enumerate(np.cumsum(np.add(gaps_ns, 10 * MS)))
    ]
    outside_ns = 10 * MS - sum(row["per_run_ns"] for row in operators)
    section = {"plan": "timed", "count": 200, "typical_ns": 10 * MS, "unattributed_ns": outside_ns}
    figures = {"count": 200, "total_ns": 2000 * MS, "median_ns": 10 * MS, "section": section}
    model = ModelView(0, "net", {}, calls=calls, operators=operators, kernels=list(kernels), **figures)
    view = SimpleNamespace(
        models=[model], calls=calls, gain_of=lambda saved_ns: 1 / (1 - saved_ns / 2000 / MS)
    )
    return [advice for rule in RULES for advice in rule(view)]


def growing(n):
    return [[1, 100 + n % 10]]


def decoding(n):
    return "decode" if n % 10 else "prefill"


@pytest.mark.parametrize(
    ("kind", "words", "facts", "given"),
    [
        ("precision", "model.float()", TORCH, {"operators": HALF}),
        (
            "precision",
            "autocast",
            TORCH | {"autocast": "bfloat16"},
            {"operators": [HALF[0] | {"dtype": "float32"}]},
        ),
        ("precision", "float32", {}, {"operators": [step("Conv", 0.5), step("Cast", 0.4, dtype="float16")]}),
        ("delegate", "AUTO", {"engine": "litert", "resolver": "BUILTIN_REF"}, {"operators": BUILT_IN}),
        ("delegate", "AUTO", {"engine": "litert", "resolver": "BUILTIN_REF"}, {"operators": []}),
        ("optimization", "ENABLE_ALL", {"optimization": "basic"}, {"operators": [step("Conv")]}),
        (
            "optimization",
            "9 weights out of graph.input",
            {"optimization": "none", "overridable_weights": 9},
            {"operators": [step("Conv")]},
        ),
        ("autograd", "eval()", TORCH | {"training": True}, {"kernels": [step("aten::bernoulli_", 0.3)]}),
        ("autograd", "inference_mode", TORCH | {"grad": True}, {"kernels": [step("aten::addmm", 0.3)]}),
        (
            "copy",
            "ascontiguous",
            {"strided_input": "x", "strided_bytes": 10**7},
            {"operators": [step("Conv", 0.4)]},
        ),
        ("padding", "longest", PADDED, {}),
        ("padding", "sorted", PADDED | {"mask_rows": 32, "mask_longest": 512, "mask_tokens": 900}, {}),
        ("batching", "concatenate", {"loop": LOOP}, {"operators": VECTOR, "gaps_ns": BURSTS}),
        ("batching", "concatenate", {"loop": LOOP}, {"operators": VECTOR, "gaps_ns": FAINT_BURSTS}),
        ("batching", "torch.cat", TORCH | {"loop": LOOP}, {"operators": VECTOR, "request": lambda n: n // 8}),
        ("cache", "use_cache=True", TORCH, {"shapes": growing, "plan": decoding}),
        ("cache", "past_key_values", {"loop": LOOP | {"is_carried": True}}, {"shapes": growing}),
    ],
)
def test_a_costly_cause_gets_its_cure(kind, words, facts, given):
    (advice,) = advice_on(facts, **given)
    assert advice.kind == kind and words in advice.cure and advice.cost_ns > 400 * MS


@pytest.mark.parametrize(
    ("facts", "given"),
    [
        (TORCH | {"cpu_arithmetic": ["float16"]}, {"operators": HALF}),
        (TORCH, {"operators": [step("Linear", dtype="bfloat16", multiply_adds=4 * 10**7, bytes=8 * 10**7)]}),
        ({"engine": "litert", "resolver": "AUTO"}, {"operators": BUILT_IN}),
        ({"engine": "litert", "resolver": "BUILTIN_REF"}, {"operators": [step("TOPK_V2", backend="litert")]}),
        ({"engine": "litert", "resolver": "BUILTIN_REF", "has_own_delegates": True}, {"operators": []}),
        ({"optimization": "none"}, {}),
        ({"optimization": "none"}, {"operators": [step("Conv"), step("ReorderInput", 0.02)]}),
        (TORCH | {"grad": True}, {"kernels": [step("aten::addmm", 0.95)]}),
        (lambda n: TORCH | {"grad": True, "weights_version": n}, {"kernels": [step("aten::addmm", 0.3)]}),
        (TORCH | {"grad": True, "input_needs_grad": True}, {"kernels": [step("aten::addmm", 0.3)]}),
        ({"strided_input": "x", "strided_bytes": 10**7}, {}),
        ({"strided_input": "x", "strided_bytes": 100}, {"operators": [step("Conv", 0.4)]}),
        (PADDED, {"operators": [step("MatMul", 0.2)]}),
        (PADDED | {"mask_rows": 8, "mask_length": 24, "mask_longest": 24, "mask_tokens": 110}, {}),
        ({"loop": LOOP}, {"gaps_ns": BURSTS}),
        ({"loop": LOOP}, {"operators": VECTOR, "gaps_ns": NOISE}),
        ({"loop": LOOP}, {"operators": VECTOR, "gaps_ns": np.repeat([5_000, 60_000, 5_000], [60, 80, 60])}),
        ({"loop": LOOP}, {"operators": VECTOR, "request": lambda n: n}),
        ({"loop": LOOP | {"is_repeated": False}}, {"operators": VECTOR, "gaps_ns": BURSTS}),
        ({"loop": LOOP | {"is_carried": True}}, {"operators": VECTOR, "gaps_ns": BURSTS}),
        ({"loop": LOOP, "is_batch_free": False}, {"operators": VECTOR, "gaps_ns": BURSTS}),
        ({"loop": LOOP}, {"shapes": growing}),
        (TORCH, {"shapes": lambda n: [[1, 1], *growing(n)], "plan": decoding}),
    ],
)
def test_a_harmless_or_needed_setting_gets_no_advice(facts, given):
    assert advice_on(facts, **given) == []


def test_the_gain_from_less_padding_follows_the_tokens_and_the_operators_share():
    (advice,) = advice_on(PADDED)
    assert advice.gain == pytest.approx(1 / (0.1 + 0.9 * 20 / 520), rel=0.01)
    assert "2% full" in advice.evidence
