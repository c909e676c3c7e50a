"""Changes a recipe until its file is sound.

Masks and uneven joins show in the ranges. All other faults are found by running variants of the file.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from instrument import TensorKey
from runtime.comparing.timing import OnProgress
from runtime.errors import InferenceError, ModelError
from runtime.model.graph import Model, Operator, Subgraph
from runtime.quantization.accuracy import Target, Tuning
from runtime.quantization.recipe import (
    CrashError,
    OperatorId,
    QuantizationError,
    Quantized,
    Range,
    Recipe,
    keyed_tensors,
)
from runtime.quantization.sandbox import Sandbox
from runtime.quantization.trial import BrokenFileError, Error, Suspect, Trial
from sinks import Recording

_MASKED_SHARE_OF_RUNS = 0.1
"""In fewer runs than this, a huge value is taken for a bad sample."""
_LONGEST_CAUSE, _MOST_NAMED = 200, 8

_JOINS = {"CONCATENATION", "PACK", "DYNAMIC_UPDATE_SLICE", "Concat", "ScatterND", "ScatterElements"}
_LAYERS = {"CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV", "BATCH_MATMUL"}
_LAYERS |= {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_STEPS = {"int8": 2**8, "int16": 2**16}
_FEWEST_STEPS = 16
_MOST_LAYERS_IN_A_HEAD = 3


class Repairs:
    """Drives a sandbox that holds a Trial. `recipe` is the one reached so far, and `notes` say why."""

    def __init__(self, sandbox: Sandbox, model: Model, recipe: Recipe, progress: OnProgress) -> None:
        self.recipe = recipe
        self.notes: list[str] = []
        self._sandbox, self._model, self._progress = sandbox, model, progress
        self._operators = {(graph.index, op.index): (graph, op) for graph, op in model.operators()}
        self._keys = {tensor: key for key, tensor in keyed_tensors(model)}
        self._quantizable = sandbox.call(Trial.quantizable_ids, recipe.scheme)
        self._cleared: set[tuple[OperatorId, str]] = set()

    def keep_masks_in_float(self, masked: Collection[TensorKey]) -> None:
        """No integer scale holds both a mask and the scores beside it."""
        places = [place for place in self._quantized() if any(key in masked for key in self._ends(place))]
        if places:
            self._keep(places, "no integer range holds the infinite or huge mask values there")

    def keep_joins_in_float(self, *, is_judged: bool) -> None:
        """`is_judged` says whether samples will show what an integer output loses."""
        for join in uneven_joins(self._model, self.recipe.ranges, self.recipe.scheme):
            reason = f"a join's parts differ {join.ratio:,.0f} times in range, so they cannot share one scale"
            if join.reaches_output and not self.recipe.float_io and not is_judged:
                raise QuantizationError(
                    f"in an output of {self._model.name}, {reason}; keep the inputs and outputs in float,"
                    " or pass --inputs to have the result judged"
                )
            if set(join.operators) & set(self._quantized()):
                self._keep([place for place in join.operators if place not in self.recipe.keep_float], reason)

    def sound_file(self) -> Quantized:
        """Repair until nothing is left to repair. Raise if no choice of float operators gives a file."""
        while True:
            self._progress(0, 1, "Checking the result")
            try:
                quantized, suspects = self._sandbox.call(Trial.verdict, self.recipe)
            except (BrokenFileError, CrashError) as error:
                self._isolate_failure(str(error))
                continue
            before = self.recipe
            for done, suspect in enumerate(suspects):
                self._progress(done, len(suspects), "Checking noisy operators")
                self._examine(suspect, may_presume=self.recipe is before)
            if self.recipe is before:
                return quantized

    def tuned_file(self, untuned: Quantized, target: Target) -> tuple[Quantized, Tuning | None]:
        """Tune the repaired recipe. If that crashes, or its file does not run, keep the file that does."""
        try:
            tuning = self._sandbox.call(Trial.tuning, self.recipe, target, progress=self._progress)
            quantized = self._sandbox.call(Trial.running_file, tuning.recipe)
        except (BrokenFileError, CrashError, InferenceError, ModelError) as error:
            self.notes.append(f"The result is not tuned, because a variant of it failed ({error}).")
            return untuned, None
        self.recipe = tuning.recipe
        return quantized, tuning

    def _isolate_failure(self, cause: str) -> None:
        """Find by bisection the first operator that cannot be quantized along with those before it."""
        places = self._quantized()

        def fails(count: int) -> bool:
            self._progress(count, len(places), "Looking for the operator that fails")
            try:
                self._sandbox.call(Trial.running_file, self._only(places[:count]))
            except (BrokenFileError, CrashError):
                return True
            except QuantizationError:
                if count:  # a format may refuse to quantize nothing
                    raise
            return False

        if not places or fails(0):
            raise QuantizationError(
                f"no {self.recipe.scheme} form of {self._model.name} works, whichever operators stay in float"
                f" ({cause}); try another scheme"
                + ("" if self.recipe.float_io else ", or float inputs and outputs")
            )
        count = bisect_left(range(len(places)), True, lo=1, key=fails)
        self._keep([places[count - 1]], f"the quantized form failed ({cause[:_LONGEST_CAUSE]})")

    def _examine(self, suspect: Suspect, *, may_presume: bool) -> None:
        """Quantize each possible cause alone, so that it inherits no noise, and repair those that do harm."""
        before, quantized = self.recipe, set(self._quantized())
        places = [place for place in suspect.operators if place in quantized]
        for place, error in self._harmful(places, suspect.tensor):
            # Inside a branch or loop, all that follows an operator may magnify its ordinary noise.
            is_seen_from_afar = place[0] != suspect.operators[0][0]
            if (error.is_garbage or not is_seen_from_afar) and not self._widen(place, suspect.tensor):
                self._keep([place], f"quantized alone, it left {suspect.tensor!r} at {error.sqnr_db:.0f} dB")
        # Some faults show only among quantized neighbours, such as a conversion that is missing.
        if self.recipe is before and may_presume and suspect.is_garbage and places:
            among = self._error(self.recipe, suspect.tensor)
            if among and among.is_faulty:
                self._keep(
                    places[:1], f"from sound inputs it left {suspect.tensor!r} at {among.sqnr_db:.0f} dB"
                )

    def _harmful(self, places: list[OperatorId], tensor: str) -> list[tuple[OperatorId, Error]]:
        """Return those that ruin the tensor alone. A group that does no harm together is cleared at once."""
        places = [place for place in places if (place, tensor) not in self._cleared]
        error = self._error(self._only(places), tensor) if places else None
        is_faulty = bool(error and error.is_faulty)
        if len(places) > 1 and (is_faulty or error is None):
            half = len(places) // 2
            return self._harmful(places[:half], tensor) + self._harmful(places[half:], tensor)
        if error and is_faulty:
            return [(places[0], error)]
        self._cleared.update((place, tensor) for place in places)
        return []

    def _widen(self, place: OperatorId, tensor: str) -> bool:
        """Try its neighbour's range for a tensor that was always zero, whose scale is too fine for a bias."""
        ranges = {key: self.recipe.ranges[key] for key in self._ends(place) if key in self.recipe.ranges}
        empty = [key for key, bounds in ranges.items() if not any(bounds)]
        if len(empty) in (0, len(ranges)):
            return False
        limit = max(abs(end) for bounds in ranges.values() for end in bounds)
        wider = {**self.recipe.ranges, **dict.fromkeys(empty, (-limit, limit))}
        error = self._error(replace(self._only([place]), ranges=wider), tensor)
        if error is None or error.is_faulty:
            return False
        self.recipe = replace(self.recipe, ranges=wider)
        self.notes.append(
            f"Widened to ±{limit:.3g} the range of an all-zero tensor of operator {self._name(place)}."
        )
        return True

    def _error(self, recipe: Recipe, tensor: str) -> Error | None:
        try:
            return self._sandbox.call(Trial.error_without_clipping, recipe, tensor)
        except QuantizationError:  # this variant is only a measurement, and is never written
            return None

    def _quantized(self) -> list[OperatorId]:
        return [place for place in self._quantizable if place not in self.recipe.keep_float]

    def _only(self, places: Iterable[OperatorId]) -> Recipe:
        others = frozenset(self._quantizable).difference(places)
        return replace(self.recipe, keep_float=self.recipe.keep_float | others)

    def _ends(self, place: OperatorId) -> list[TensorKey]:
        """Return the keys of the computed tensors that an operator reads and writes."""
        graph, operator = self._operators[place]
        tensors = (graph.tensors[i] for i in (*operator.inputs, *operator.outputs) if i >= 0)
        return [self._keys[tensor] for tensor in tensors if tensor in self._keys]

    def _keep(self, places: Sequence[OperatorId], reason: str) -> None:
        self.recipe = replace(self.recipe, keep_float=self.recipe.keep_float.union(places))
        names = ", ".join(map(self._name, places[:_MOST_NAMED]))
        names += f" and {len(places) - _MOST_NAMED} more" * (len(places) > _MOST_NAMED)
        self.notes.append(f"Kept operator{'s' * (len(places) > 1)} {names} in float: {reason}.")

    def _name(self, place: OperatorId) -> str:
        graph, operator = self._operators[place]
        return f"{operator.index} ({operator.type})" + (f" of subgraph {graph.index}" if graph.index else "")


def masked_tensors(recording: Recording, model: Model) -> set[TensorKey]:
    """Return the tensors that regularly held an attention mask's values, which their ranges leave out."""
    position = next((at for at, hash in recording.hashes.items() if hash == model.hash), 0)
    rows = [row for row in recording.exclusions if row.key.model == position]
    spoiled = {row.run for row in rows if row.nans}
    runs = Counter(row.key._replace(model=0) for row in rows if row.run not in spoiled)
    return {key for key, count in runs.items() if count > _MASKED_SHARE_OF_RUNS * recording.runs}


class UnevenJoin(NamedTuple):
    operators: list[OperatorId]
    """The join, and then those that carry its parts further."""
    ratio: float
    """How many times as wide the result's range is as that of its narrowest part."""
    reaches_output: bool


def uneven_joins(model: Model, ranges: Mapping[TensorKey, Range], scheme: str) -> Iterator[UnevenJoin]:
    """Yield each join whose scale would leave one of its parts only a few steps."""
    widths = {
        tensor: max(ranges[key][1], 0) - min(ranges[key][0], 0)
        for key, tensor in keyed_tensors(model)
        if key in ranges and not tensor.element_type.startswith(("int", "uint", "bool"))
    }
    for graph, operator in model.operators():
        if operator.type not in _JOINS or not operator.outputs:
            continue
        parts = [width for i in operator.inputs if i >= 0 and (width := widths.get(graph.tensors[i]))]
        ratio = widths.get(graph.tensors[operator.outputs[0]], 0) / min(parts) if parts else 0
        if ratio and ratio > _STEPS[scheme] / _FEWEST_STEPS:
            real = {index for index, tensor in enumerate(graph.tensors) if tensor in widths}
            carriers = _carriers(graph, operator, real)
            is_last = any(index in graph.outputs for each in carriers for index in each.outputs)
            yield UnevenJoin([(graph.index, each.index) for each in carriers], ratio, is_last)


def _carriers(graph: Subgraph, join: Operator, real: set[int]) -> list[Operator]:
    """Return the join and all that follows it in a model's head. `real` holds the tensors of real numbers.

    Deep inside a model the next layer mixes the parts, so only the way up to that layer is returned.
    """
    layers_before, layers_passed = {join: 0}, dict.fromkeys(join.outputs, 0)
    for operator in graph.operators:
        counts = [layers_passed[index] for index in operator.inputs if index in layers_passed]
        if counts and real.intersection(operator.outputs):
            layers_before[operator] = max(counts)
            layers_passed |= dict.fromkeys(operator.outputs, max(counts) + (operator.type in _LAYERS))
    is_head = max(layers_passed.values()) <= _MOST_LAYERS_IN_A_HEAD
    return [operator for operator, count in layers_before.items() if is_head or not count]
