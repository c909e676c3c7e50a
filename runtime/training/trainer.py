"""Takes training steps on a session's model, and judges whether they left it worse than it began."""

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
from runtime.errors import AccuracyError, InferenceError, ModelError, SessionClosedError
from runtime.model.foreign import refuse_misnamed
from runtime.plans import timing_subgraph
from runtime.session import Session, served_model
from runtime.training.graph import TrainingGraph
from runtime.training.samples import Samples, default_loss, doubt_about, of_any_batch
from runtime.training.saving import as_tflite, growth_warning, load_checkpoint, save_checkpoint
from runtime.training.step import LOSSES, OPTIMIZERS, Step, TrainingState
from sinks.files import StrPath, refuse_existing, rejected_path, written_atomically
from sinks.text import counted

_BATCH = 32
_REDUCTIONS = ("sum-over-batch-size", "sum")
# Each is what a harmless step may cost on samples that it did not learn from.
_LOSS_RISE, _LABELLED_LOSS_RISE, _ROUNDING_LOSS, _LABELLED_LOSS = 1.02, 1.1, 1e-9, 0.05
_ACCURACY_FALL, _LONE_ACCURACY_FALL = 0.02, 0.1


@dataclass(frozen=True)
class Evaluation:
    """How well the model does on a set of samples."""

    loss: float
    """The mean over the samples."""
    accuracy: float | None
    """The share of right answers, from 0 to 1, averaged over the outputs that have labels. Else None."""

    def is_worse_than(self, start: Evaluation) -> bool:
        """Compare two results on the same samples. docs/training.md gives the rule."""
        if not math.isfinite(self.loss):
            return math.isfinite(start.loss)
        if self.accuracy is None or start.accuracy is None:
            return self.loss > start.loss * _LOSS_RISE + _ROUNDING_LOSS
        fall = start.accuracy - self.accuracy
        if fall > (_ACCURACY_FALL if self.loss > start.loss else _LONE_ACCURACY_FALL):
            return True
        return fall >= 0 and self.loss > start.loss * _LABELLED_LOSS_RISE + _LABELLED_LOSS

    def __str__(self) -> str:
        return f"loss {self.loss:.4g}" + ("" if self.accuracy is None else f", accuracy {self.accuracy:.1%}")


@dataclass(frozen=True)
class Epoch:
    """The outcome of one pass over the training samples."""

    number: int
    """It counts from 1, across all of a trainer's calls to `fit`."""
    loss: float
    """The mean over the training samples, each taken before the step that learned from it."""
    validation: Evaluation | None
    """The result on the validation samples at the end of the epoch, if there are any."""


class _Judge:
    """Holds the samples on which training is judged, how the model began on them, and its best epoch."""

    def __init__(self, samples: Samples, start: Evaluation, batch: int, *, is_held_out: bool) -> None:
        self.samples, self.start, self.batch = samples, start, batch
        self._which = counted(len(samples), "held-out sample" if is_held_out else "training sample")
        self.best: tuple[Evaluation, int, TrainingState] | None = None

    def note(self, result: Evaluation, epoch: int, state: TrainingState) -> None:
        def merit(each: Evaluation) -> tuple[float, float]:
            return each.accuracy or 0, -each.loss

        if math.isfinite(result.loss) and (self.best is None or merit(result) > merit(self.best[0])):
            self.best = result, epoch, state

    def objection(self, result: Evaluation) -> str | None:
        if not result.is_worse_than(self.start):
            return None
        return f"training made the model worse on {self._which}: from {self.start} to {result}"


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
        self._state = self._first_state = TrainingState(self._graph.weights, {}, 0)
        self._judge: _Judge | None = None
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
    def start(self) -> Evaluation | None:
        """How the model did, before any training, on the samples that the last `fit` is judged by."""
        return self._judge.start if self._judge else None

    @property
    def losses(self) -> tuple[str, ...]:
        """The name of each output's loss. It is empty until the trainer has seen targets."""
        return self._losses

    def step(self, inputs: Any, expected: Any, *, update: bool = True) -> float:
        """The loss on a batch, before any update. For observers, it is one run.

        Each side is an array or, for several, a list or a mapping by name. Class numbers may stand for
        one-hot rows. If the loss or a new weight is not finite, the weights stay as they were.
        """
        return self._step(self._samples(inputs, expected), update=update)

    def fit(
        self,
        inputs: Any,
        expected: Any,
        *,
        epochs: int = 1,
        batch: int = _BATCH,
        validation: tuple[Any, Any] | float | None = None,
        progress: Callable[[int], object] | None = None,
    ) -> list[Epoch]:
        """Train on the samples `epochs` times, in shuffled batches, and return how each epoch went.

        `validation` is evaluated after each epoch, and `export` judges by it. It is a pair of inputs and
        expected values, or a share of the samples to hold out: by default about a tenth. With 0, all are
        trained on and judged by. `progress` is called with the size of each finished batch. A loss or weight
        that is not finite raises InferenceError, and a model that ends worse than it began gives a warning.
        """
        samples, history = self._samples(inputs, expected), []
        if not isinstance(validation, tuple | list):
            rows, held_out = samples.split(validation)
        else:
            rows, held_out = np.arange(len(samples)), self._samples(*validation)
        judge = self._judge = self._judge_for(held_out or samples, batch, is_held_out=bool(held_out))
        for _ in range(epochs):
            total = 0.0
            for part in samples.batches(batch, self._shuffler.permutation(rows)):
                steps = self.steps
                total += self._step(part, update=True) * (1 if self._reduction == "sum" else len(part))
                if not math.isfinite(total) or (self._graph.weights and self.steps == steps):
                    what = "a weight overflowed" if math.isfinite(total) else f"the loss became {total}"
                    raise InferenceError(
                        f"{what} in epoch {self._epochs + 1}; lower the rate, or check the data"
                    )
                if progress:
                    progress(len(part))
            self._epochs += 1
            result = self._evaluate(judge.samples, batch)
            judge.note(result, self._epochs, self._state)
            history.append(Epoch(self._epochs, total / len(rows), result if held_out else None))
        if history and (objection := judge.objection(result)):
            warnings.warn(objection, stacklevel=2)
        return history

    def evaluate(self, inputs: Any, expected: Any, *, batch: int = _BATCH) -> Evaluation:
        """Return the loss and accuracy on these samples. Nothing is learned, and observers see no run."""
        return self._evaluate(self._samples(inputs, expected), batch)

    def export(
        self,
        path: StrPath,
        *,
        overwrite: bool = False,
        float16: bool = False,
        validation: tuple[Any, Any] | None = None,
    ) -> None:
        """Write the trained model as a .tflite file, whole or not at all.

        If it is worse than it began, on `validation` or else on that of the last `fit`, the best epoch is
        written under another name, and AccuracyError is raised. Trained weights are float32, with a warning
        if that makes the file grow. With `float16`, those that were float16 are rounded to it again.
        """
        self.check_out(path, overwrite=overwrite)
        if validation:
            self._judge = self._judge_for(self._samples(*validation), _BATCH)
        self.refuse_if_worse(path, float16=float16)
        size_bytes = self._write(path, self._state, overwrite=overwrite, float16=float16)
        if warning := growth_warning(self._graph, self._state.weights, size_bytes):
            warnings.warn(warning, stacklevel=2)

    def refuse_if_worse(self, path: StrPath, *, float16: bool = False) -> None:
        """Judge the model as `export` does, but write nothing if it is sound."""
        if (judge := self._judge) is None:
            return
        result = self._evaluate(judge.samples, judge.batch)
        if objection := judge.objection(result):
            attempt, state, which = rejected_path(path), self._state, "the last weights are"
            if judge.best:
                best, epoch, state = judge.best
                which = f"the best epoch, number {epoch} with {best}, is"
            try:
                self._write(attempt, state, overwrite=True, float16=float16)
            except ModelError:  # ruined weights may not fit float16
                self._write(attempt, state, overwrite=True, float16=False)
            raise AccuracyError(
                f"{objection}. {path} was not written; {which} in {attempt}."
                " Lower the rate, train fewer operators or epochs, or check the targets",
                attempt,
                result,
            )

    @staticmethod
    def check_out(path: StrPath, *, overwrite: bool = False) -> None:
        """Refuse now, before any training, a name that `export` would refuse."""
        refuse_misnamed(path, ".tflite")
        refuse_existing(path, overwrite)

    def save_checkpoint(self, path: StrPath, *, overwrite: bool = False) -> None:
        save_checkpoint(path, self._graph, self._state, self._optimizer, overwrite=overwrite)

    def load_checkpoint(self, path: StrPath) -> None:
        """Go on from the weights, the optimizer's moments and the step count in that file."""
        with self._lock:
            self._adopt(load_checkpoint(path, self._graph, self._optimizer))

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

    def _judge_for(self, samples: Samples, batch: int, *, is_held_out: bool = True) -> _Judge:
        """A later `fit` on the same samples goes on with the same one."""
        if self._judge and self._judge.samples.equals(samples):
            return self._judge
        start = self._evaluate(samples, batch, self._first_state)
        return _Judge(samples, start, batch, is_held_out=is_held_out)

    def _write(self, path: StrPath, state: TrainingState, *, overwrite: bool, float16: bool) -> int:
        """Return the file's size in bytes."""
        content = as_tflite(self._graph, state.weights, float16=float16)
        with written_atomically(path, overwrite=overwrite) as draft:
            return draft.write_bytes(content)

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
                    state = step.update(self._optimizer, float(self.rate))
                    # One bad sample must not ruin a model that the session serves.
                    if math.isfinite(loss) and all(np.isfinite(w).all() for w in state.weights.values()):
                        self._adopt(state)
            if probe:
                self._session.bus.add_reading("Loss", Reading(loss, category="Training"))
        return loss

    def _evaluate(self, samples: Samples, batch: int, state: TrainingState | None = None) -> Evaluation:
        labelled = [i for i, target in enumerate(samples.targets) if target.is_labels]
        total, right = 0.0, 0.0
        with self._lock, np.errstate(all="ignore"):
            for part in samples.batches(batch):
                step, loss = self._forward(part, None, 1.0, state)
                total += loss
                right += len(part) * sum(part.targets[i].share_right(step.outputs()[i]) for i in labelled)
        return Evaluation(total / len(samples), right / len(samples) / len(labelled) if labelled else None)

    def _forward(
        self, batch: Samples, probe: Probe | None, scale: float, state: TrainingState | None = None
    ) -> tuple[Step, float]:
        step = Step(self._graph, state or self._state, probe)
        step.forward(batch.inputs)
        return step, step.loss(self._losses, [target.as_output() for target in batch.targets], scale)

    def _admitted(self) -> AbstractContextManager[Probe | None]:
        probe = self._served.publisher.admit(serves=False)
        if probe:
            probe.model = self._info  # the steps stay one model, while each set of weights is a new one
        return probe or nullcontext()

    def _adopt(self, state: TrainingState) -> None:
        self._state = state
        self._served.renew_from(partial(as_tflite, self._graph, state.weights))


def _choice(what: str, value: str, choices: Collection[str]) -> str:
    word = str(value).strip().lower().replace("_", "-")
    if word not in choices:
        raise UsageError(f"there is no {what} {value!r}; {suggestion(word, choices)}")
    return word
