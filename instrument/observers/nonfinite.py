"""The observer that follows NaN and infinity through a run, to the operator that made them by accident."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from instrument.annotations import Value, current_context
from instrument.core.batches import Culprit, Scan, TensorInfo, Tensors
from instrument.core.events import ModelInfo, Run
from instrument.observers.minmax import TensorObserver
from instrument.records import InputSink

# The types are in lower case without underscores, so that one spelling serves LiteRT and ONNX.
_COPYING = frozenset({
    "broadcastto", "concat", "concatenation", "constantofshape", "dynamicupdateslice", "expand", "fill",
    "gather", "gatherelements", "gathernd", "identity", "onehot", "pack", "pad", "padv2", "reshape",
    "scatterelements", "scatternd", "select", "selectv2", "slice", "squeeze", "stridedslice", "tile",
    "transpose", "trilu", "unsqueeze", "where",
})  # fmt: skip
_ADDING = frozenset({"add", "sub", "sum"})
_MAY_MAKE_MASKS = _ADDING | {"cast", "if", "log", "loop", "mul", "scan", "stablehlocomposite", "while"}
_Id = tuple[ModelInfo | None, object]
_log = logging.getLogger("optap")


@dataclass(frozen=True)
class Finding:
    model: ModelInfo | None
    tensor: TensorInfo
    """The output, with its operator's `subgraph`, `index`, `operator_type` and `phase`."""
    nans: int
    infinities: int
    inputs: Mapping[str, NDArray[Any]]
    """The run's inputs, by tensor name."""
    run: int = 0
    """The run's number among the observed runs of its bus, as a log has it."""
    attributes: Mapping[str, Value] = field(default_factory=dict)
    """Those of the `annotate` blocks around the run, such as a request's id."""
    fused: tuple[str, ...] = ()
    """If the fault could only be traced to a kernel that does several operators, the types of them all."""

    def __str__(self) -> str:
        tensor = self.tensor
        labels = ", ".join(f"{name}={value!r}" for name, value in self.attributes.items())
        text = (
            f"operator {tensor.index} ({tensor.operator_type}, {tensor.phase}) of subgraph {tensor.subgraph}"
            f" put {self.nans} NaN and {self.infinities} infinite values in {tensor.name!r},"
            f" in run {self.run}" + (f" ({labels})" if labels else "")
        )
        if self.fused:
            text += f"; it runs as one kernel for {', '.join(self.fused)}, and any may be at fault"
        return text


class NonFiniteWatch(TensorObserver["_RunSoFar"]):
    """Finds the first operator whose output holds NaN or Inf while its inputs did not, and leaves.

    It logs the `finding`, and hands that run's inputs to `sink`. Weights are not looked at, so an operator
    with a broken one is named. A deliberate mask of -inf is let through; `Blame` says how it is told.
    """

    def __init__(self, sink: InputSink | None = None) -> None:
        super().__init__(_RunSoFar)
        self.finding: Finding | None = None
        self.runs_with_bad_inputs = 0
        """Runs whose own inputs held NaN or Inf, for which no operator is to blame."""
        self._sink = sink
        self._first_bad: Run | None = None

    def on_scan(self, scan: Scan) -> None:
        if (seen := self._notes.get(scan.frame.run)) is None or (seen.scan and seen.scan.culprit):
            return
        seen.scan = scan
        if scan.culprit:  # its run may yet wait for a twin, and no later one is to overtake it
            with self._lock:
                self._first_bad, self.satisfied = self._first_bad or scan.frame.run, True

    def on_run_end(self, run: Run) -> None:
        seen = self._notes.pop(run, None) or _RunSoFar()
        scan = seen.scan or Scan(run, None, False)
        has_bad_input = scan.has_bad_input or seen.blame.has_bad_input
        if culprit := seen.blame.culprit():  # tensors tell the operators of one kernel apart
            scan = Scan(run, culprit, has_bad_input, seen.inputs)
        with self._lock:
            self.runs_with_bad_inputs += has_bad_input
            if scan.culprit is None or self.finding or self._first_bad not in (None, run):
                return
            self.finding = Finding(*scan.culprit, scan.inputs, run.id, seen.attributes, scan.fused)
            self._first_bad, self.satisfied = None, True
        _log.warning("%s", self.finding)
        if self._sink and scan.inputs:
            self._sink.write_inputs(scan.inputs)

    def on_fork(self) -> None:
        super().on_fork()
        self._first_bad = None

    def _note(self, tensors: Tensors, seen: _RunSoFar) -> None:
        model, bounds = tensors.frame.model, tensors.extremes()
        for position, info in enumerate(tensors.group.tensors):
            is_input = info.position == info.INPUT
            is_request = is_input and seen.entries.setdefault(model, info.subgraph) == info.subgraph
            if is_request and info.name not in seen.inputs:
                seen.inputs[info.name] = tensors.array(position).copy()
            low, high = bounds[2 * position : 2 * position + 2]
            if (
                math.isfinite(low - high)
                or tensors.kind(position) not in "fc"
                or np.isfinite(array := tensors.array(position)).all()
            ):
                seen.blame.add_finite(model, info, max(-low, high))
            else:
                seen.blame.add(model, info, Contents.of(array), is_request=is_request)


class Contents(NamedTuple):
    """What `Blame` must know of a tensor's values."""

    nans: int
    infinities: int
    is_mask_like: bool
    """Whether it has no fault but -inf."""
    peak: float
    """Its largest magnitude, which counts only if it is finite."""
    limit: float
    """The magnitude at which its type overflows."""

    @staticmethod
    def of(array: NDArray[Any]) -> Contents | None:
        """Return None for an array that cannot hold NaN or infinity."""
        if array.dtype.kind not in "fc" or not array.size:
            return None
        is_mask_like = array.dtype.kind == "f" and bool(array.max() < np.inf)
        counts = int(np.isnan(array).sum()), int(np.isinf(array).sum())
        return Contents(*counts, is_mask_like, float(np.abs(array).max()), float(np.finfo(array.dtype).max))


class Blame:
    """Give it each tensor of a run, in the order they were computed.

    A tensor whose only fault is -inf is a mask if that came from a constant, or from any input but the first.
    If it was computed in a way in which masks are, such as the logarithm of 0, it is a mask only if a softmax
    then takes it in. Whatever turns a mask into NaN or +inf is to blame for that.
    """

    def __init__(self) -> None:
        self.has_bad_input = False
        self._peaks: dict[_Id, float] = {}
        self._faulty: set[_Id] = set()
        self._masks: dict[_Id, set[int]] = {}
        """For each tensor that holds what may be a mask, the numbers of the suspects that it came from."""
        self._suspects: list[Culprit] = []
        self._cleared: set[int] = set()
        self._certain: Culprit | None = None
        self._is_last_finite = True

    def add_finite(self, model: ModelInfo | None, info: TensorInfo, peak: float) -> None:
        """`peak` is its largest magnitude, or NaN if it is not a float tensor."""
        self._peaks[model, info.id], self._is_last_finite = peak, True
        if self._masks and any(word in info.operator_type.lower() for word in ("softmax", "attention")):
            self._cleared.update(*(self._masks.get((model, id), ()) for id in info.reads))
        self._faulty.discard((model, info.id))
        self._masks.pop((model, info.id), None)

    def add(
        self,
        model: ModelInfo | None,
        info: TensorInfo,
        contents: Contents | None,
        *,
        is_request: bool = False,
    ) -> None:
        """`contents` may be None if they are finite and far from overflowing."""
        if contents is None or not (contents.nans or contents.infinities):
            self.add_finite(model, info, contents.peak if contents else 0.0)
            return
        own, reads = (model, info.id), [(model, id) for id in info.reads]
        found, is_mask_like = Culprit(model, info, contents.nans, contents.infinities), contents.is_mask_like
        self._is_last_finite = False
        if info.position == info.INPUT:
            if is_mask_like and (info.index > 0 if is_request else not self.has_bad_input):
                self._masks[own] = set()
            else:
                self._faulty.add(own)
                self.has_bad_input |= is_request and not self._certain
        elif self._certain or not self._faulty.isdisjoint(reads):
            self._faulty.add(own)
        elif is_mask_like and (suspects := self._mask_suspects(found, reads, contents.limit)) is not None:
            self._masks[own] = suspects
        else:
            self._faulty.add(own)
            self._certain = found

    def culprit(self) -> Culprit | None:
        """Return the first operator to blame, once the run is over."""
        is_harmless = self._is_last_finite and not self._certain
        for number, suspect in enumerate(self._suspects):
            # No softmax can be seen inside a module, so there it must do that the -inf went away.
            if number not in self._cleared and not (suspect.tensor.is_opaque and is_harmless):
                return suspect
        return self._certain

    def _mask_suspects(self, found: Culprit, reads: list[_Id], limit: float) -> set[int] | None:
        """Return the suspects behind a tensor's -inf, or None if it cannot be a mask."""
        type, is_opaque = found.tensor.operator_type.lower().replace("_", ""), found.tensor.is_opaque
        if inherited := [self._masks[read] for read in reads if read in self._masks]:
            return set[int]().union(*inherited)
        is_too_small_to_overflow = type in _ADDING and all(
            self._peaks.get(read, 0.0) * max(2, len(reads)) < limit for read in reads
        )
        if not is_opaque and (type in _COPYING or is_too_small_to_overflow):
            return set()
        if not is_opaque and type not in _MAY_MAKE_MASKS:
            return None
        self._suspects.append(found)
        return {len(self._suspects) - 1}


@dataclass
class _RunSoFar:
    attributes: Mapping[str, Value] = field(default_factory=lambda: current_context()[0])
    inputs: dict[str, NDArray[Any]] = field(default_factory=dict)
    entries: dict[ModelInfo | None, int] = field(default_factory=dict)
    blame: Blame = field(default_factory=Blame)
    scan: Scan | None = None
