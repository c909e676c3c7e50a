"""The rules about how a model is set up: its precision, its delegate, its optimization, and autograd."""

from __future__ import annotations

import re
from collections.abc import Callable

from sinks.analysis.advice.view import Advice, LogView, ModelView, for_each_model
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


@for_each_model
def precision(view: LogView, model: ModelView) -> Advice | None:
    """A model computes in a type that is slow on this processor."""
    if not model.is_on_cpu:
        return None
    dtype, evidence, share = _slow_type(model)
    casts = _share(model.operators, lambda row: row["type"] == "Cast")
    in_float16 = _share(model.operators, lambda row: row["dtype"] == "float16")
    if not dtype and casts >= _LEAST_SAVED_SHARE and in_float16:
        dtype, share = "float16", casts
        evidence = f"Converting to float32 and back takes {part(casts)} of a call."
    if not dtype:
        return None
    cure = f"Convert the model and its inputs to float32, or load the original of this {dtype} file."
    if model.facts.get("autocast"):
        cure = 'Take the call out of torch.autocast("cpu"), or give that enabled=False.'
    elif model.engine == "torch":
        cure = "model.float(), with inputs in float32 too (from_pretrained takes dtype=torch.float32)."
    cause = f"{model.name} computes in {dtype}, which this processor does more slowly than float32."
    return Advice("precision", cause, evidence, cure, model.total_ns * share).at(model.loaded_at)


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
    saved = share * max(0.5, 1 - rate / usual_rate)
    return dtype, f"{evidence}, at only {2 * rate:.2g} GFLOP/s.{lack}", saved


@for_each_model
def delegate(view: LogView, model: ModelView) -> Advice | None:
    """LiteRT's own kernels do the work that XNNPACK would take."""
    facts, operators = model.facts, model.operators
    if model.engine != "litert" or any(row["backend"] != "litert" for row in operators if row["share"]):
        return None
    resolver = facts.get("resolver")
    taken = [row for row in operators if _DELEGATED.search(row["type"])]
    if resolver not in ("BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
        # XNNPACK may be on and have refused the model, but not one of floats and of a fixed shape.
        if resolver or facts.get("is_batch_free") or "xnnpack" in model.settings.get("backends", ""):
            return None
        taken = [row for row in taken if row["dtype"] == "float32"]
    share, took = _share(taken), duration(model.median_ns)
    evidence = (
        f"None of its {len(operators)} operators is delegated. Those that XNNPACK "
        f"would take are {part(share)} of a call of {took}."
    )
    # Without the clock, go by the time of a call: little but products of matrices takes that long.
    if resolver and not (operators or facts.get("has_own_delegates")) and model.median_ns >= _LONG_CALL_NS:
        share = _USUAL_PRODUCT_SHARE
        evidence = f"Its resolver is {resolver}, and a call takes {took}. The log has no operator times."
    if share < _LEAST_PRODUCT_SHARE:
        return None
    kernels = "reference" if resolver == "BUILTIN_REF" else "built-in"
    cause = f"{model.name} runs on LiteRT's {kernels} kernels, without the faster XNNPACK delegate."
    cure = "Interpreter(..., experimental_op_resolver_type=OpResolverType.AUTO), which is the default."
    if facts.get("session"):
        cure = "Leave `backends` out of the Config, so that xnnpack comes first."
    return Advice("delegate", cause, evidence, cure, model.total_ns * share / 2).at(model.loaded_at)


@for_each_model
def optimization(view: LogView, model: ModelView) -> Advice | None:
    """onnxruntime is kept from fusing operators, or from giving convolutions its faster layout."""
    level, operators = model.facts.get("optimization"), model.operators
    if level not in ("none", "basic", "extended") or not model.is_on_cpu:
        return None
    # A file that was optimized beforehand is rightly loaded with optimization off.
    if any(row["type"].startswith("Reorder") for row in operators):
        return None
    is_fused = level == "extended" or _share(operators, _matching(_FUSED_ALREADY))
    unfused = 0 if is_fused else _share(operators, _matching(_UNOPTIMIZED[level]))
    has_images = any(len(shape) == 4 for shape in model.facts["input_shapes"] or ())
    convolutions = _share(operators, _is_float_convolution) * has_images
    if (share := unfused * 0.8 + convolutions / 2) < _LEAST_SAVED_SHARE:
        return None
    shares = {
        "in operators that could be fused": unfused,
        "in convolutions in the slower layout": convolutions,
    }
    cure = "options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL, the default."
    if model.facts.get("session"):
        cure = "Leave graph_optimization_level out of onnx_options."
    if weights := model.facts.get("overridable_weights"):
        cure += f" Also take its {weights} weights out of graph.input: no level folds or reorders inputs."
    cause = f"{model.name} runs with graph optimization {'off' if level == 'none' else 'limited'}."
    evidence = f'Its level is "{level}", and a call of {duration(model.median_ns)} spends {_listed(shares)}.'
    return Advice("optimization", cause, evidence, cure, model.total_ns * share).at(model.loaded_at)


@for_each_model
def autograd(view: LogView, model: ModelView) -> Advice | None:
    """A program that trains nothing still records gradients, or draws dropout's masks."""
    if len(model.inspections) < _LEAST_INSPECTIONS or not model.is_on_cpu:
        return None
    records, is_training = (model.share_with(name) > 0.5 for name in ("grad", "training"))
    steps = model.kernels or model.operators
    dropout = _share(steps, _matching(_DROPOUT)) * is_training
    # Recording adds nothing to a product itself. It costs around the products, and turns fused paths off.
    around = max(0, 1 - dropout - _share(steps, _matching(_PRODUCTS))) if records and steps else 0
    if (share := dropout + around * 0.35) < _LEAST_SAVED_SHARE or any(map(_is_trained, view.models)):
        return None
    faults = ["in training mode"] * is_training + ["with autograd recording"] * records
    costs = {"on drawing dropout's masks": dropout, "on the steps between its matrix products": around}
    cures = ["model.eval()"] * is_training + ["call it inside `with torch.inference_mode():`"] * records
    cause = f"{model.name} serves {', '.join(faults)}, though the program trains nothing."
    evidence = (
        f"No weight changed or got a gradient in {model.count:,} calls. A call spends {_listed(costs)}."
    )
    return Advice("autograd", cause, evidence, ", and ".join(cures) + ".", model.total_ns * share)


def _is_trained(model: ModelView) -> bool:
    versions = {(each["source"], each.get("weights_version")) for each in model.inspections}
    signs = "has_gradients", "input_needs_grad", "differentiates"
    return any(map(model.share_with, signs)) or len(versions) > len({source for source, _ in versions})


def _listed(shares: dict[str, float]) -> str:
    return " and ".join(f"{part(share)} {where}" for where, share in shares.items() if share >= 0.01)


def _share(rows: list[Row], is_wanted: Callable[[Row], object] = bool) -> float:
    """Return the part of a typical call that some of its operators or kernels take."""
    return float(sum(row["share"] or 0 for row in rows if is_wanted(row)))


def _matching(types: re.Pattern[str]) -> Callable[[Row], object]:
    return lambda row: types.search(row["type"])


def _is_float_convolution(row: Row) -> bool:
    return row["type"] in ("Conv", "FusedConv") and row["dtype"] == "float32"
