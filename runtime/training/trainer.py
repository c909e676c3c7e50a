"""Takes training steps on a session's model."""

from __future__ import annotations

import math
import threading
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from instrument import Probe, Reading, UsageError
from runtime.config.keys import suggestion
from runtime.errors import InputError, ModelError, SessionClosedError
from runtime.executors.base import timing_subgraph
from runtime.graph.model import Array
from runtime.inputs.signature import TensorSpec
from runtime.session import Session, served_model
from runtime.training import checkpoint
from runtime.training.graph import TrainingGraph
from runtime.training.objective import LOSSES, OPTIMIZERS
from runtime.training.step import Step
from sinks.files import StrPath, written_atomically

_REDUCTIONS = ("sum-over-batch-size", "sum")


class Trainer:
    """Trains the weights and biases of the `last` operators of the file: all by default, none with 0.

    Cross-entropy takes the model's outputs as logits, unless they come from a softmax. An operator with no
    gradient on the trained path is refused here. The session's next run uses the new weights.
    """

    def __init__(
        self,
        session: Session,
        *,
        loss: str = "mse",
        reduction: str = "sum-over-batch-size",
        optimizer: str = "sgd",
        rate: float = 0.001,
        last: int | None = None,
    ) -> None:
        self._loss = _choice("loss", loss, LOSSES)
        self._reduction = _choice("reduction", reduction, _REDUCTIONS)
        self._optimizer = _choice("optimizer", optimizer, OPTIMIZERS)
        if not 0 < rate < math.inf or (last is not None and last < -1):
            raise UsageError("rate must be above 0, and last a number of operators")
        self.rate = float(rate)
        """It may be changed between steps."""
        self._served = served_model(session)
        prepared = self._served.current()
        if prepared.package.wiring:
            raise ModelError("a package of several models cannot be trained; open one of its files")
        self._session, self._info = session, prepared.runner.info
        self._graph = TrainingGraph(prepared.package.engines[0], None if last == -1 else last)
        self._state = checkpoint.TrainingState(self._graph.weights, {}, 0)
        entry = session.signature()
        if self._loss == "cross-entropy" and all(s.shape_signature[-1:] == (1,) for s in entry.outputs):
            raise UsageError("cross-entropy over a single class is always 0; choose mse for this model")
        self._signature = replace(entry, inputs=tuple(map(_of_any_batch, entry.inputs)))
        self._last_shapes: list[tuple[int, ...]] = []
        self._lock = threading.RLock()

    @property
    def steps(self) -> int:
        """How many have updated the weights."""
        return self._state.steps

    def step(self, inputs: Any, expected: Any, *, update: bool = True) -> float:
        """The loss on a batch, before any update. For observers, it is one run.

        Each side is an array or, for several, a list or a mapping by name. Class numbers may stand for
        one-hot rows.
        """
        session, bus = self._session, self._session.bus
        if self._served.is_closed:
            raise SessionClosedError
        arrays = self._signature.check(_listed(inputs, len(session.inputs)))
        targets = self._targets(expected)
        if not (batch := len(arrays[0])):
            raise InputError("the batch is empty")
        with self._lock, self._admitted() as probe:
            shapes = [array.shape for array in arrays]
            if probe:
                probe.set_plan("training", cold=shapes != self._last_shapes)
            self._last_shapes = shapes
            with timing_subgraph(probe, probe.wants if probe else 0, 0), np.errstate(all="ignore"):
                step = Step(self._graph, self._state, probe)
                step.forward(arrays)
                loss = step.loss(self._loss, targets, 1.0 if self._reduction == "sum" else 1 / batch)
                if update and self._graph.weights:
                    step.backward()
                    # A numpy scalar, as a schedule gives, would make the weights float64.
                    self._adopt(step.update(self._optimizer, float(self.rate)))
            if probe:
                bus.add_reading("Loss", Reading(loss, category="Training"))
        return loss

    def export(self, path: StrPath, *, overwrite: bool = False) -> None:
        """Write the trained model as a .tflite file, whole or not at all."""
        with written_atomically(path, overwrite=overwrite) as draft:
            draft.write_bytes(self._graph.as_tflite(self._state.weights))

    def save_checkpoint(self, path: StrPath, *, overwrite: bool = False) -> None:
        checkpoint.save(path, self._state, self._graph.fingerprint(), self._optimizer, overwrite=overwrite)

    def load_checkpoint(self, path: StrPath) -> None:
        """Go on from the weights, the optimizer's moments and the step count in that file."""
        with self._lock:
            self._adopt(checkpoint.load(path, self._state, self._graph.fingerprint(), self._optimizer))

    def _admitted(self) -> AbstractContextManager[Probe | None]:
        probe = self._served.publisher.admit(serves=False)
        if probe:
            probe.model = (
                self._info
            )  # the steps stay one model, while each set of weights serves as a new one
        return probe or nullcontext()

    def _adopt(self, state: checkpoint.TrainingState) -> None:
        self._state = state
        self._served.renew_from(partial(self._graph.as_tflite, state.weights))

    def _targets(self, expected: Any) -> list[Array]:
        specs = self._session.outputs
        values = (
            [expected.get(s.name) for s in specs]
            if isinstance(expected, Mapping)
            else _listed(expected, len(specs))
        )
        if len(values) != len(specs) or any(value is None for value in values):
            raise InputError(
                f"give an expected value for each output: {', '.join(spec.name for spec in specs)}"
            )
        return [_target(np.asarray(value), spec) for value, spec in zip(values, specs, strict=True)]


def _choice(what: str, value: str, choices: Collection[str]) -> str:
    word = str(value).strip().lower().replace("_", "-")
    if word not in choices:
        raise UsageError(f"there is no {what} {value!r}; {suggestion(word, choices)}")
    return word


def _listed(values: Any, count: int) -> Sequence[Any]:
    is_list = isinstance(values, list | tuple) and (
        count > 1 or isinstance(next(iter(values), None), np.ndarray)
    )
    return list(values) if is_list else [values]


def _of_any_batch(spec: TensorSpec) -> TensorSpec:
    if not spec.shape:
        raise ModelError(f"input {spec.name!r} has no batch axis to train along")
    return replace(spec, shape_signature=(-1, *spec.shape_signature[1:]))


def _target(array: Array, spec: TensorSpec) -> Array:
    classes = spec.shape[-1] if spec.shape else 1
    if array.dtype.kind not in "biuf":
        raise InputError(f"the expected values of {spec.name!r} must be numbers, not {array.dtype.name}")
    if classes == 1 and array.ndim == len(spec.shape) - 1:
        array = array[..., None]
    elif (
        classes > 1
        and array.dtype.kind in "iu"
        and array.shape[1:] in (spec.shape[1:-1], (*spec.shape[1:-1], 1))
    ):
        if array.size and not 0 <= array.min() <= array.max() < classes:
            raise InputError(f"the class numbers of {spec.name!r} must be from 0 to {classes - 1}")
        array = array.reshape(-1, *spec.shape[1:-1], 1) == np.arange(classes)
    return array.astype(np.float32)
