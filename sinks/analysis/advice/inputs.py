"""The rules about what a model is given: copied, padded, one at a time, or the same text again and again."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise
from math import prod
from operator import itemgetter
from statistics import median, median_low
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sinks.analysis.advice.view import Advice, LogView, ModelView, Place, for_each_model
from sinks.analysis.wording import duration, grouped, part
from sinks.arrow.catalog import Row

_LEAST_COPY_SHARE = 0.15
# No copy is slower than this, so the rest of the time around a model's operators has other causes.
_MOST_NS_PER_BYTE, _MOST_NS_PER_LISTED_NUMBER = 8, 100

_KERNEL_START_NS, _OPERATOR_START_NS = 8000, 2000
_WEIGHTS_AS_TOKENS = 8
"""To fetch a layer's weights takes about as long as to multiply this many tokens by them."""
_LEAST_PADDING_SHARE, _RAGGED_FILL = 0.3, 1 / 3

_LEAST_BATCH, _LARGEST_BATCH, _LEAST_BURSTS = 4, 512, 5
_LONG_GAP_SHARE = 0.4
_LEAST_BATCHING_SHARE = 0.4
_BALANCED_INTENSITY = 3
"""With this many multiply-adds for each byte, a product spends half of its time on fetching weights."""
_IDLE_NS = 20_000_000
"""A gap this long is more than a wait for a core or for the interpreter lock."""

_LEAST_STEPS = 4

_thread_of = itemgetter("source", "thread")


@for_each_model
def copy(view: LogView, model: ModelView) -> Advice | None:
    """The engine must copy an input into another form at each call."""
    facts, is_torch = model.facts, model.engine == "torch"
    if (calls_share := model.share_with("strided_bytes")) >= model.share_with("listed_input"):
        if not calls_share:
            return None
        name, most_ns = facts["strided_input"], facts["strided_bytes"] * _MOST_NS_PER_BYTE
        fault = "is not contiguous in memory, as a transposed or sliced view is not"
        call = "x.contiguous()" if is_torch else "np.ascontiguousarray(x)"
        cure = f"Produce it in the model's layout, or store {call} once: per call it saves nothing."
    else:
        calls_share, name = model.share_with("listed_input"), facts["listed_input"]
        most_ns = max(map(prod, facts["input_shapes"] or [[0]])) * _MOST_NS_PER_LISTED_NUMBER
        fault = "is a Python list"
        cure = "Keep it as a numpy array of the model's type, without .tolist()."
    if measured := [each["copy_ns"] for each in model.inspections if each.get("copy_ns")]:
        copy_ns, where = median(measured), "Setting it takes"
    elif is_torch:
        copy_ns = sum(row["per_run_ns"] or 0 for row in model.kernels if row["type"] == "aten::copy_")
        where = "Copying takes"
    else:
        copy_ns = (model.section.get("unattributed_ns") or 0) if model.operators else 0
        where = "The engine's work outside the operators takes"
    if min(copy_ns, most_ns) < _LEAST_COPY_SHARE * model.median_ns:
        return None
    saved_ns = min(copy_ns, most_ns) * model.count * calls_share
    cause = f"The input {name!r} of {model.name} {fault}, so it is copied at every call."
    evidence = f"{where} {duration(copy_ns)} for each call of {duration(model.median_ns)}."
    return Advice("copy", cause, evidence, cure, saved_ns, view.gain_of(saved_ns))


@for_each_model
def padding(view: LogView, model: ModelView) -> Advice | None:
    """Most of the positions that a model works on are masked out."""
    if not (masks := [each for each in model.inspections if "mask_length" in each]):
        return None
    padded = sum(each["mask_rows"] * each["mask_length"] for each in masks)
    trimmed = sum(each["mask_rows"] * each["mask_longest"] for each in masks)
    tokens, fixed = sum(each["mask_tokens"] for each in masks), _WEIGHTS_AS_TOKENS * len(masks)
    is_ragged = tokens < _RAGGED_FILL * padded and trimmed > padded / 2
    share = _growing_share(model) * (1 - ((tokens if is_ragged else trimmed) + fixed) / (padded + fixed))
    if share < _LEAST_PADDING_SHARE:
        return None
    cure = 'tokenizer(texts, padding="longest"), or cut the ids and the mask to the longest text.'
    if is_ragged:
        cure = "Batch texts of similar length: sorted(texts, key=len), then pad each batch to its longest."
    elif model.engine == "litert":
        cure = "Cut ids and mask, with resize_tensor_input(index, [1, length]) or a model converted shorter."
    elif model.facts.get("is_batch_free") is False:
        cure += " If the file fixes the length, export it again with that axis dynamic."
    rows = sum(each["mask_rows"] for each in masks)
    saved_ns = share * _time_of(model, [call for call in model.calls if not _is_decoding(call)])
    cause = f"{model.name} spends most of its time on padding."
    evidence = (
        f"Its attention mask is {part(tokens / padded)} full: {tokens / rows:.0f} tokens on average, "
        f"padded to {padded / rows:.0f}. A call takes {duration(model.median_ns)}."
    )
    return Advice("padding", cause, evidence, cure, saved_ns, None if is_ragged else view.gain_of(saved_ns))


@for_each_model
def batching(view: LogView, model: ModelView) -> Advice | None:
    """A loop gives a model independent inputs one by one, and one call for all would cost much less."""
    loops = [each["loop"] for each in model.inspections if each.get("loop") and _is_single(each)]
    if not loops or not model.facts.get("is_batch_free", True) or any(loop["is_carried"] for loop in loops):
        return None
    singles = [call for call in model.calls if _is_single(call) and not _is_decoding(call)]
    if len(singles) < len(model.calls) / 2 or (share := _shared_by_a_batch(model)) < _LEAST_BATCHING_SHARE:
        return None
    if requests := Counter(call["request"] for call in singles if call["request"] is not None):
        size = median(requests.values())
    else:  # a loop that no other repeats is the one that serves requests
        size = _burst_size(view, singles) if loops[-1]["is_repeated"] else 0
    if size < _LEAST_BATCH:
        return None
    stack = "torch.cat" if model.engine == "torch" else "np.concatenate"
    alike = ", padded to one length" * (len({str(call["input_shapes"]) for call in singles}) > 1)
    return Advice(
        "batching",
        f"{model.name} is called in a loop, with a batch of one each time.",
        f"About {size:.0f} calls of {duration(model.median_ns)} come together. Of each, {part(share)} "
        "goes on starting operators and fetching weights, which a batch does once.",
        f"Make one call for them all, on {stack}(inputs){alike}.",
        _time_of(model, singles) * share * (1 - 1 / size),
    ).at(Place.of(loops[-1]))


def _is_single(call: Row) -> bool:
    """Say whether a call's inputs are a batch of one, or for PyTorch a vector without a batch's axis."""
    shapes = [shape for shape in call["input_shapes"] or () if shape]
    return bool(shapes) and (all(shape[0] == 1 for shape in shapes) or list(map(len, shapes)) == [1])


def _shared_by_a_batch(model: ModelView) -> float:
    """Return the part of a call that would not grow with its batch."""
    if not model.operators and not model.kernels:
        return 0
    products = [row for row in model.operators if row["multiply_adds"] and row["bytes"] and row["per_run_ns"]]
    fetching_ns = sum(
        row["per_run_ns"] / (1 + row["multiply_adds"] / row["bytes"] / _BALANCED_INTENSITY)
        for row in products
        if "conv" not in row["type"].lower() or row["type"] == "Conv1D"  # a dense layer of transformers
    )
    growing = min(1, _growing_share(model) * (model.section.get("typical_ns") or 0) / max(1, model.median_ns))
    return float(1 - growing * (1 - fetching_ns / max(1, sum(row["per_run_ns"] for row in products))))


def _burst_size(view: LogView, calls: list[Row]) -> float:
    """Return how many of these calls come back to back, if pauses part them regularly or clearly; or 0."""
    ((thread, _),) = Counter(map(_thread_of, calls)).most_common(1)
    own = [call for call in view.calls if _thread_of(call) == thread]
    # A gap is the time from one of these calls to the next that no model's call fills.
    idle_ns = np.cumsum([0, *(b["start_ns"] - a["start_ns"] - a["duration_ns"] for a, b in pairwise(own))])
    wanted = set(map(id, calls))
    gaps_ns = np.diff(idle_ns[[id(call) in wanted for call in own]])
    if len(gaps_ns) < _LEAST_BURSTS * _LEAST_BATCH:
        return 0
    # Noise lengthens gaps too, but in stretches, or not after the same number of calls each time.
    usual_ns, neighbours_ns = np.median(gaps_ns), np.maximum(np.roll(gaps_ns, 1), np.roll(gaps_ns, -1))
    is_pause = (gaps_ns > 2 * usual_ns) & (gaps_ns > 1.5 * neighbours_ns)
    for size in range(2, min(_LARGEST_BATCH, len(gaps_ns) // _LEAST_BURSTS) + 1):
        pairs = is_pause[size:] & is_pause[:-size]
        if (pairs[2 * size :] & pairs[: -2 * size]).mean() * size > 0.5:
            return size
    waits = np.flatnonzero(gaps_ns > max(_IDLE_NS, 20 * usual_ns))
    between = float(np.median(np.diff(waits))) if len(waits) >= _LEAST_BURSTS else 0
    return between if 0 < between <= _LARGEST_BATCH else _period(gaps_ns)


def _period(gaps_ns: NDArray[Any]) -> int:
    """Return after how many gaps a slightly longer one comes, far more surely than by chance; or 0."""
    is_long = gaps_ns > np.quantile(gaps_ns, 1 - _LONG_GAP_SHARE)
    spread = (_LONG_GAP_SHARE * (1 - _LONG_GAP_SHARE)) ** 0.5
    for size in range(2, min(_LARGEST_BATCH, len(gaps_ns) // _LEAST_BURSTS) + 1):
        bursts = len(is_long) // size
        share = is_long[-bursts * size :].reshape(bursts, size).mean(0).max()
        if share > max(0.75, _LONG_GAP_SHARE + 5 * spread / bursts**0.5):
            return size
    return 0


@for_each_model
def cache(view: LogView, model: ModelView) -> Advice | None:
    """Each step of a generation runs the whole text so far, and not only its newest token."""
    is_own_loop = any(each.get("loop", {}).get("is_carried") for each in model.inspections)
    steps = [
        (call, length)
        for calls in grouped(model.calls, _thread_of).values()
        for earlier, call in pairwise(calls)
        if (_is_decoding(call) or is_own_loop) and (length := _rerun_length(earlier, call))
    ]
    if len(steps) < max(_LEAST_STEPS, len(model.calls) / 4):
        return None
    length = median_low(length for _, length in steps)
    saved_ns = _time_of(model, [call for call, _ in steps]) * _growing_share(model) * (1 - 1 / length)
    cure = "Keep the keys and values that it returns as past_key_values, and give it only the newest token."
    if _is_decoding(steps[-1][0]):
        cure = "model.generate(..., use_cache=True)"
    elif model.engine != "torch":
        cure += " That needs a model that was exported with them."
    cause = f"{model.name} generates without its cache, so each new token runs the whole text again."
    lasts = duration(median(call["duration_ns"] for call, _ in steps))
    evidence = f"A step takes in {length:.0f} tokens where one would do, and lasts {lasts}."
    gain = view.gain_of(saved_ns) if length > 8 * _WEIGHTS_AS_TOKENS else None
    return Advice("cache", cause, evidence, cure, saved_ns, gain)


def _rerun_length(earlier: Row, call: Row) -> int:
    """Return the length of a call's sequence if that is one more than before, and no input is one token."""
    before, shapes = (
        [shape for shape in each["input_shapes"] or () if len(shape) in (2, 3)] for each in (earlier, call)
    )
    if len(before) != len(shapes) or any(shape[1] == 1 for shape in shapes):
        return 0
    return next((new[1] for old, new in zip(before, shapes, strict=True) if new[1] == old[1] + 1), 0)


def _is_decoding(call: Row) -> bool:
    return "decode" in (call["plan"] or "")


def _time_of(model: ModelView, calls: list[Row]) -> float:
    """Scale the time of some of a model's sampled calls to the whole log."""
    sampled_ns = sum(call["duration_ns"] or 0 for call in model.calls)
    return float(model.total_ns * sum(call["duration_ns"] or 0 for call in calls) / max(1, sampled_ns))


def _growing_share(model: ModelView) -> float:
    """Return the part of a call that grows with its inputs: its kernels' time, less their starting."""
    if not (model.is_on_cpu and model.section.get("typical_ns")):
        return 0
    is_torch = model.engine == "torch" and model.kernels
    steps, start_ns = (model.kernels, _KERNEL_START_NS) if is_torch else (model.operators, _OPERATOR_START_NS)
    runs = max(1, model.section["count"] or 0)
    growing_ns = sum(
        max(0, (row["per_run_ns"] or 0) - start_ns * (row["count"] or 0) / runs) for row in steps
    )
    return float(min(1, growing_ns / model.section["typical_ns"]))
