"""The rules about how a model is set up: its precision, its delegate, its optimization, and autograd."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator

from sinks.analysis.advice.view import Advice, LogView, ModelView
from sinks.analysis.wording import duration, part
from sinks.arrow.catalog import Row

_HALF_TYPES = "float16", "bfloat16"
# In multiply-adds a nanosecond on one thread. Vector units do 15 to 60 in float32, or 2 to 5 where each
# weight is fetched for one use, and there a narrow type may well be the faster.
_FLOAT32_RATE, _SCALAR_RATE = 15, 1
_LEAST_PRODUCT_SHARE, _USUAL_PRODUCT_SHARE = 0.4, 0.8
_LONG_CALL_NS = 500_000
_LEAST_SAVED_SHARE = 0.1
_LEAST_INSPECTIONS = 3

_PRODUCTS = re.compile(r"mm|conv|matmul|linear|attention|lstm|rnn", re.IGNORECASE)
_DROPOUT = re.compile(r"bernoulli|dropout")
_DELEGATED = re.compile(r"CONV_2D|FULLY_CONNECTED|BATCH_MATMUL|TRANSPOSE_CONV")
_ACTIVATIONS = "Relu|LeakyRelu|Clip|Sigmoid|HardSigmoid|Tanh|Erf|QuantizeLinear|DequantizeLinear"
_FOLDED = "BatchNormalization|Add|Sub|Mul|Div|Pow|Sqrt|ReduceMean|Identity|Dropout|Pad|Shape|Unsqueeze|Cast"
_UNOPTIMIZED = {
    "none": re.compile(f"^({_ACTIVATIONS}|{_FOLDED})$"),
    "basic": re.compile(f"^({_ACTIVATIONS})$"),
}
_FUSED_ALREADY = re.compile(r"^Fused|^QLinear|^SkipLayer|^BiasGelu")


def precision(view: LogView) -> Iterator[Advice]:
    """A model computes in a type that is slow on this processor."""
    for model in view.models:
        if not model.is_on_cpu:
            continue
        dtype, evidence, share = _slow_type(model)
        casts = _share(model.operators, lambda row: row["type"] == "Cast")
        if not dtype and casts >= _LEAST_SAVED_SHARE and _share(model.operators, _is_in_float16):
            dtype, share = "float16", casts
            evidence = f"Converting to float32 and back takes {part(casts)} of a call."
        if not dtype:
            continue
        cure = f"Convert the model and its inputs to float32, or load the original of this {dtype} file."
        if model.facts.get("autocast"):
            cure = 'Take the call out of torch.autocast("cpu"), or give that enabled=False.'
        elif model.engine == "torch":
            cure = "model.float(), with inputs in float32 too (from_pretrained takes dtype=torch.float32)."
        cause = f"{model.name} computes in {dtype}, which this processor does more slowly than float32."
        saved_ns = model.total_ns * share
        yield Advice(
            "precision", cause, evidence, cure, saved_ns, model=model.name, **model.loaded_at._asdict()
        )


def _slow_type(model: ModelView) -> tuple[str, str, float]:
    """Return the type, the evidence and the share of a call that float32 would save; or else empty values."""
    facts = model.facts
    products = [row for row in model.operators if row["multiply_adds"] and row["per_run_ns"]]
    costliest = max(products, key=lambda row: row["per_run_ns"], default=facts)
    dtype = facts.get("autocast") or costliest.get("dtype") or ""
    if not facts.get("autocast"):
        products = [row for row in products if row["dtype"] == dtype]
    share = _share(model.kernels or products, _matching(_PRODUCTS))
    evidence = (
        f"Its matrix products and convolutions take {part(share)} of a call of {duration(model.median_ns)}"
    )
    if share < _LEAST_PRODUCT_SHARE or dtype not in (*_HALF_TYPES, "float64"):
        return "", "", 0
    if dtype == "float64":
        return dtype, f"{evidence}, and a vector unit does half as many in float64.", share / 2
    is_emulated = dtype not in facts.get("cpu_arithmetic", _HALF_TYPES)
    lack = f" The processor has no {dtype} arithmetic." * is_emulated
    if not products:  # the model is observed as a whole, as one of TorchScript is
        return (dtype, f"{evidence}.{lack}", share / 2) if is_emulated else ("", "", 0)
    multiply_adds, size_bytes = (
        sum(row[name] or 0 for row in products) for name in ("multiply_adds", "bytes")
    )
    rate = multiply_adds / sum(row["per_run_ns"] for row in products)
    is_compute_bound = is_emulated and multiply_adds > 2 * size_bytes
    usual_rate = _FLOAT32_RATE * facts.get("threads", 1) if is_compute_bound else _SCALAR_RATE
    if rate >= usual_rate / (1 + is_compute_bound):
        return "", "", 0
    return (
        dtype,
        f"{evidence}, at only {2 * rate:.2g} GFLOP/s.{lack}",
        share * max(0.5, 1 - rate / usual_rate),
    )


def delegate(view: LogView) -> Iterator[Advice]:
    """LiteRT's own kernels do the work that XNNPACK would take."""
    for model in view.models:
        facts, operators = model.facts, model.operators
        if model.engine != "litert" or any(row["backend"] != "litert" for row in operators if row["share"]):
            continue
        resolver = facts.get("resolver")
        taken = [row for row in operators if _DELEGATED.search(row["type"])]
        if resolver not in ("BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
            # XNNPACK may be on and have refused the model, but not one of floats and of a fixed shape.
            if resolver or facts.get("is_batch_free") or "xnnpack" in model.settings.get("backends", ""):
                continue
            taken = [row for row in taken if row["dtype"] == "float32"]
        share, took = _share(taken), duration(model.median_ns)
        evidence = (
            f"None of its {len(operators)} operators is delegated. Those that XNNPACK "
            f"would take are {part(share)} of a call of {took}."
        )
        # Without the clock, go by the time of a call: little but products of matrices takes that long.
        if (
            resolver
            and not (operators or facts.get("has_own_delegates"))
            and model.median_ns >= _LONG_CALL_NS
        ):
            share = _USUAL_PRODUCT_SHARE
            evidence = f"Its resolver is {resolver}, and a call takes {took}. The log has no operator times."
        if share < _LEAST_PRODUCT_SHARE:
            continue
        kernels = "reference" if resolver == "BUILTIN_REF" else "built-in"
        cure = "Interpreter(..., experimental_op_resolver_type=OpResolverType.AUTO), which is the default."
        yield Advice(
            "delegate",
            f"{model.name} runs on LiteRT's {kernels} kernels, without the faster XNNPACK delegate.",
            evidence,
            "Leave `backends` out of the Config, so that xnnpack comes first."
            if facts.get("session")
            else cure,
            model.total_ns * share / 2,
            model=model.name,
            **model.loaded_at._asdict(),
        )


def optimization(view: LogView) -> Iterator[Advice]:
    """onnxruntime is kept from fusing operators, or from giving convolutions its faster layout."""
    for model in view.models:
        level, operators = model.facts.get("optimization"), model.operators
        if level not in ("none", "basic", "extended") or not model.is_on_cpu:
            continue
        # A file that was optimized beforehand is rightly loaded with optimization off.
        if any(row["type"].startswith("Reorder") for row in operators):
            continue
        is_fused = level == "extended" or _share(operators, _matching(_FUSED_ALREADY))
        unfused = 0 if is_fused else _share(operators, _matching(_UNOPTIMIZED[level]))
        has_images = any(len(shape) == 4 for shape in model.facts["input_shapes"] or ())
        convolutions = _share(operators, _is_float_convolution) * has_images
        if (share := unfused * 0.8 + convolutions / 2) < _LEAST_SAVED_SHARE:
            continue
        shares = {"operators that could be fused": unfused, "convolutions in the slower layout": convolutions}
        found = " and ".join(f"{part(each)} in {what}" for what, each in shares.items() if each >= 0.01)
        cure = "options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL, the default."
        if model.facts.get("session"):
            cure = "Leave graph_optimization_level out of onnx_options."
        if weights := model.facts.get("overridable_weights"):
            cure += f" Also take its {weights} weights out of graph.input: no level folds or reorders inputs."
        yield Advice(
            "optimization",
            f"{model.name} runs with graph optimization {'off' if level == 'none' else 'limited'}.",
            f'Its level is "{level}", and a call of {duration(model.median_ns)} spends {found}.',
            cure,
            model.total_ns * share,
            model=model.name,
            **model.loaded_at._asdict(),
        )


def autograd(view: LogView) -> Iterator[Advice]:
    """A program that trains nothing still records gradients, or draws dropout's masks."""
    if any(map(_is_trained, view.models)):
        return
    for model in view.models:
        if len(model.inspections) < _LEAST_INSPECTIONS or not model.is_on_cpu:
            continue
        records, is_training = (model.share_with(name) > 0.5 for name in ("grad", "training"))
        steps = model.kernels or model.operators
        dropout = _share(steps, _matching(_DROPOUT)) * is_training
        # Recording adds nothing to a product itself. It costs around the products, and turns fused paths off.
        around = max(0, 1 - dropout - _share(steps, _matching(_PRODUCTS))) if records and steps else 0
        if (share := dropout + around * 0.35) < _LEAST_SAVED_SHARE:
            continue
        faults = ["in training mode"] * is_training + ["with autograd recording"] * records
        costs = {"drawing dropout's masks": dropout, "the steps between its matrix products": around}
        found = " and ".join(f"{part(each)} on {what}" for what, each in costs.items() if each >= 0.01)
        cures = ["model.eval()"] * is_training + ["call it inside `with torch.inference_mode():`"] * records
        yield Advice(
            "autograd",
            f"{model.name} serves {', '.join(faults)}, though the program trains nothing.",
            f"No weight changed or got a gradient in {model.count:,} calls. A call spends {found}.",
            ", and ".join(cures) + ".",
            model.total_ns * share,
            model=model.name,
        )


def _is_trained(model: ModelView) -> bool:
    versions = defaultdict(set)
    for each in model.inspections:
        versions[each["source"]].add(each.get("weights_version"))
    signs = "has_gradients", "input_needs_grad", "differentiates"
    return any(map(model.share_with, signs)) or any(len(found) > 1 for found in versions.values())


def _share(rows: list[Row], is_wanted: Callable[[Row], object] = bool) -> float:
    """Return the part of a typical call that some of its operators or kernels take."""
    return float(sum(row["share"] or 0 for row in rows if is_wanted(row)))


def _matching(types: re.Pattern[str]) -> Callable[[Row], object]:
    return lambda row: types.search(row["type"])


def _is_in_float16(row: Row) -> bool:
    return bool(row["dtype"] == "float16")


def _is_float_convolution(row: Row) -> bool:
    return row["type"] in ("Conv", "FusedConv") and row["dtype"] == "float32"
