"""Takes training steps on a session's model."""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from instrument import Probe, Reading, UsageError
from runtime.config.keys import suggestion
from runtime.errors import InferenceError, ModelError, SessionClosedError
from runtime.plans import timing_subgraph
from runtime.session import Session, served_model
from runtime.training.graph import TrainingGraph
from runtime.training.samples import Samples, default_loss, doubt_about, of_any_batch
from runtime.training.saving import as_tflite, growth_warning, load_checkpoint, save_checkpoint
from runtime.training.step import LOSSES, OPTIMIZERS, Step, TrainingState
from sinks.files import StrPath, written_atomically

_REDUCTIONS = ("sum-over-batch-size", "sum")


@dataclass(frozen=True)
class Evaluation:
    """How well the model does on a set of samples."""

    loss: float
    """The mean over the samples."""
    accuracy: float | None
    """The share of right answers, from 0 to 1, averaged over the outputs that have labels. Else None."""


@dataclass(frozen=True)
class Epoch:
    """The outcome of one pass over the training samples."""

    number: int
    """It counts from 1, across all of a trainer's calls to `fit`."""
    loss: float
    """The mean over the training samples, each taken before the step that learned from it."""
    validation: Evaluation | None
    """The result on the validation samples at the end of the epoch, if there are any."""


class Trainer:
    """Trains the weights and biases of the `last` operators of the file: all by default, none with 0.

    Unless `loss` names one, the first targets choose it: cross-entropy for class numbers, and mse for
    anything else. Integer labels that are fitted with mse give a warning.

    Cross-entropy takes the model's outputs as logits, unless they come from a softmax. An operator with no
    gradient on the trained path is refused here. The session's next run uses the new weights.
    """

    def __init__(
        self,
        session: Session,
        *,
        loss: str | None = None,
        reduction: str = "sum-over-batch-size",
        optimizer: str = "sgd",
        rate: float = 0.001,
        last: int | None = None,
    ) -> None:
        self._asked_loss = None if loss is None else _choice("loss", loss, LOSSES)
        self._losses: tuple[str, ...] = ()
        self._doubts_told: set[str] = set()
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
        self._state = TrainingState(self._graph.weights, {}, 0)
        entry = session.signature()
        if self._asked_loss == "cross-entropy" and all(s.shape_signature[-1:] == (1,) for s in entry.outputs):
            raise UsageError("cross-entropy over a single class is always 0; choose mse for this model")
        self._signature = of_any_batch(entry)
        self._shuffler, self._epochs = np.random.default_rng(0), 0
        self._last_shapes: list[tuple[int, ...]] = []
        self._lock = threading.RLock()

    @property
    def steps(self) -> int:
        """How many have updated the weights."""
        return self._state.steps

    @property
    def losses(self) -> tuple[str, ...]:
        """The name of each output's loss. It is empty until the trainer has seen targets."""
        return self._losses

    def step(self, inputs: Any, expected: Any, *, update: bool = True) -> float:
        """The loss on a batch, before any update. For observers, it is one run.

        Each side is an array or, for several, a list or a mapping by name. Class numbers may stand for
        one-hot rows.
        """
        return self._step(self._samples(inputs, expected), update=update)

    def fit(
        self,
        inputs: Any,
        expected: Any,
        *,
        epochs: int = 1,
        batch: int = 32,
        validation: tuple[Any, Any] | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> list[Epoch]:
        """Train on all the samples `epochs` times, in shuffled batches, and return how each epoch went.

        `validation` is a pair of inputs and expected values to evaluate after each epoch. `progress` is
        called with the size of each finished batch. A loss that is not finite raises InferenceError.
        """
        samples, history = self._samples(inputs, expected), []
        held_out = None if validation is None else self._samples(*validation)
        if held_out:
            self._evaluate(next(held_out.batches(batch)), batch)  # finds a misfit before any training is done
        for _ in range(epochs):
            total = 0.0
            for part in samples.batches(batch, self._shuffler.permutation(len(samples))):
                total += self._step(part, update=True) * (1 if self._reduction == "sum" else len(part))
                if not math.isfinite(total):
                    raise InferenceError(
                        f"the loss became {total} in epoch {self._epochs + 1};"
                        " lower the rate, or check the data"
                    )
                if progress:
                    progress(len(part))
            self._epochs += 1
            result = self._evaluate(held_out, batch) if held_out else None
            history.append(Epoch(self._epochs, total / len(samples), result))
        return history

    def evaluate(self, inputs: Any, expected: Any, *, batch: int = 32) -> Evaluation:
        """Return the loss and accuracy on these samples. Nothing is learned, and observers see no run."""
        return self._evaluate(self._samples(inputs, expected), batch)

    def export(self, path: StrPath, *, overwrite: bool = False, float16: bool = False) -> None:
        """Write the trained model as a .tflite file, whole or not at all.

        Trained weights are float32, with a warning if that makes the file grow. With `float16`, those that
        the original stored as float16 are rounded to it again.
        """
        parts = self._graph.original, self._graph.model, self._state.weights
        content = as_tflite(*parts, float16=float16)
        with written_atomically(path, overwrite=overwrite) as draft:
            draft.write_bytes(content)
        if warning := growth_warning(*parts, len(content)):
            warnings.warn(warning, stacklevel=2)

    def save_checkpoint(self, path: StrPath, *, overwrite: bool = False) -> None:
        save_checkpoint(path, self._state, self._graph.fingerprint(), self._optimizer, overwrite=overwrite)

    def load_checkpoint(self, path: StrPath) -> None:
        """Go on from the weights, the optimizer's moments and the step count in that file."""
        with self._lock:
            self._adopt(load_checkpoint(path, self._state, self._graph.fingerprint(), self._optimizer))

    def _samples(self, inputs: Any, expected: Any) -> Samples:
        """Check the samples. The first ones also settle the losses, so that all later values compare."""
        if self._served.is_closed:
            raise SessionClosedError
        samples = Samples.checked(self._signature, inputs, expected)
        if not self._losses:
            self._losses = tuple(self._asked_loss or default_loss(target) for target in samples.targets)
        for loss, target in zip(self._losses, samples.targets, strict=True):
            doubt = doubt_about(loss, target, is_asked_for=self._asked_loss is not None)
            if doubt and doubt not in self._doubts_told:
                self._doubts_told.add(doubt)
                warnings.warn(doubt, stacklevel=3)
        return samples

    def _step(self, batch: Samples, *, update: bool) -> float:
        with self._lock, self._admitted() as probe:
            shapes = [array.shape for array in batch.inputs]
            if probe:
                probe.set_plan("training", cold=shapes != self._last_shapes)
            self._last_shapes = shapes
            with timing_subgraph(probe, probe.wants if probe else 0, 0), np.errstate(all="ignore"):
                step, loss = self._forward(batch, probe, 1.0 if self._reduction == "sum" else 1 / len(batch))
                if update and self._graph.weights:
                    step.backward()
                    # A numpy scalar, as a schedule gives, would make the weights float64.
                    self._adopt(step.update(self._optimizer, float(self.rate)))
            if probe:
                self._session.bus.add_reading("Loss", Reading(loss, category="Training"))
        return loss

    def _evaluate(self, samples: Samples, batch: int) -> Evaluation:
        labelled = [i for i, target in enumerate(samples.targets) if target.is_labels]
        total, right = 0.0, 0.0
        with self._lock, np.errstate(all="ignore"):
            for part in samples.batches(batch):
                step, loss = self._forward(part, None, 1.0)
                total += loss
                right += len(part) * sum(part.targets[i].share_right(step.outputs()[i]) for i in labelled)
        return Evaluation(total / len(samples), right / len(samples) / len(labelled) if labelled else None)

    def _forward(self, batch: Samples, probe: Probe | None, scale: float) -> tuple[Step, float]:
        step = Step(self._graph, self._state, probe)
        step.forward(batch.inputs)
        return step, step.loss(self._losses, [target.as_output() for target in batch.targets], scale)

    def _admitted(self) -> AbstractContextManager[Probe | None]:
        probe = self._served.publisher.admit(serves=False)
        if probe:
            probe.model = (
                self._info
            )  # the steps stay one model, while each set of weights serves as a new one
        return probe or nullcontext()

    def _adopt(self, state: TrainingState) -> None:
        self._state = state
        self._served.renew_from(partial(as_tflite, self._graph.original, self._graph.model, state.weights))


def _choice(what: str, value: str, choices: Collection[str]) -> str:
    word = str(value).strip().lower().replace("_", "-")
    if word not in choices:
        raise UsageError(f"there is no {what} {value!r}; {suggestion(word, choices)}")
    return word
