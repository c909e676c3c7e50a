"""Compares two models' speed and answers on the same inputs."""

from __future__ import annotations

import json
import math
import os
import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain, starmap
from pathlib import Path
from time import process_time_ns, sleep, thread_time_ns
from typing import Any

import numpy as np

from instrument import UsageError
from runtime.comparing.answers import Closeness, Noise, top_classes
from runtime.comparing.difference import Search
from runtime.comparing.side import (
    Inputs,
    Labels,
    Sample,
    Side,
    aligned,
    class_numbers,
    line_up,
    pair_outputs,
    real_samples,
    tensor_noises,
)
from runtime.comparing.steps import Step
from runtime.comparing.timing import MIN_ROUNDS, OnProgress, Rounds, Turn, no_progress
from runtime.config.settings import Config
from runtime.engines.answers import are_finite
from runtime.errors import InferenceError, InputError, ModelError, ModelSourceError
from runtime.model.graph import Array
from runtime.session import Session

_TURN_NS = 10_000_000
_WARMUP_RUNS = 3
_NAP_S, _MOST_NAPS = 0.012, 25  # the system may bill another thread only every 10 ms
_IDLE_NS = 1_000_000


@dataclass(frozen=True)
class TensorError:
    """How far one of B's tensors is from A's."""

    name: str
    sqnr_db: float
    """A's signal over the difference, from -200 dB to 200 dB, which means no difference."""
    max_error: float | None
    """The largest difference in one element, or None if it is not a finite number."""
    type: str = ""
    """The type of the operator that makes the tensor in A. It is empty for the rows of outputs."""
    subgraph: int | None = None
    index: int | None = None


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. A is the reference."""

    a_name: str
    b_name: str
    a_latency_ns: float
    b_latency_ns: float
    latency_ratio: float
    """B's latency over A's. The next two fields are its 95% interval."""
    latency_ratio_low: float
    latency_ratio_high: float
    samples: int
    same_answers: float | None
    """The share of equal answers, in the output that agrees least; None if no output holds answers."""
    sqnr_db: float | None
    """The noisiest output's SQNR, or None if the models have different numbers of outputs."""
    a_accuracy: float | None
    b_accuracy: float | None
    outputs: tuple[TensorError, ...]
    tensors: tuple[TensorError, ...]
    """The tensors that have the same name and shape in both models, in the order of A's operators."""
    notes: tuple[str, ...]
    answer_kind: str | None = None
    """What `same_answers` counts: "class", "detection", "pixel", "mask" or "embedding"."""
    a_cpu_ns: float = 0
    """The CPU time of all threads for one run."""
    b_cpu_ns: float = 0
    cpu_ratio: float = 1
    """B's CPU time over A's. The next two fields are its 95% interval."""
    cpu_ratio_low: float = 1
    cpu_ratio_high: float = 1
    first_difference: str | None = None
    """The first layer at which the models part, or None if their outputs differ by no more than rounding."""
    likely_reason: str | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, allow_nan=False)


def compare(
    a: Any,
    b: Any,
    inputs: Inputs,
    *,
    labels: Labels | None = None,
    signature: str | None = None,
    rounds: int = 51,
    progress: OnProgress = no_progress,
) -> Comparison:
    """Run both models on `inputs`: a file or a folder of samples, or lists or dicts of arrays.

    A model is a Session, a path, an onnxruntime.InferenceSession or a torch.nn.Module, which runs in the mode
    that it is in and is left as it was. Loading a .pt2 file can run any code: give only one that you trust.

    Outputs are compared on every sample. The first 32 are also timed, for `rounds` turns of each model, and
    give the error of the tensors inside. `labels` has a class number for each sample, or is a file of them.
    `progress(done, total, what)` is called as the work goes on, with a total of 0 while that is unknown.
    """
    if rounds < MIN_ROUNDS:
        raise UsageError(f"an interval needs at least {MIN_ROUNDS} rounds, not {rounds}")
    with ExitStack() as stack:
        first, second, samples = _lined_up(a, b, inputs, signature, stack)
        return _compare(first, second, samples, class_numbers(labels, inputs, first), rounds, progress)


def _lined_up(
    a: Any, b: Any, inputs: Inputs, signature: str | None, stack: ExitStack
) -> tuple[Side, Side, Iterator[Sample]]:
    """Return both sides and their samples. The stack closes files, and puts modules back as they were."""
    models = [_opened(model, stack) for model in (a, b)]
    files = [Side(model, signature) if isinstance(model, Session) else None for model in models]
    specs = next((side.inputs for side in files if side), ())
    example = None
    if not isinstance(inputs, str | os.PathLike):
        example, inputs = _peeked(iter(inputs))

    def module_side(given: Any, module: Any) -> Side:
        from runtime.comparing.module_side import ModuleSide, left_as_it_was

        stack.enter_context(left_as_it_was(module))
        return ModuleSide(
            module, type(module).__name__ if module is given else Path(given).stem, specs, example
        )

    first, second = files[0] or module_side(a, models[0]), files[1] or module_side(b, models[1])
    line_up(first, second)
    sample, samples = _peeked(real_samples(inputs, first, second))
    pair_outputs(first, second, sample)
    return first, second, samples


def _peeked(samples: Iterator[Any]) -> tuple[Any, Iterator[Any]]:
    for sample in samples:
        return sample, chain([sample], samples)
    raise InputError("there is no sample to compare with; give at least one")


def _opened(model: Any, stack: ExitStack) -> Any:
    """Return a Session or a module. Whoever has a module or an InferenceSession has loaded its library."""
    torch, onnxruntime = map(sys.modules.get, ("torch", "onnxruntime"))
    if isinstance(model, Session) or (torch and isinstance(model, torch.nn.Module)):
        return model
    if onnxruntime and isinstance(model, onnxruntime.InferenceSession):
        config = Config(onnx_options=model.get_session_options(), providers=model.get_providers())
        return stack.enter_context(Session(model._model_path or model._model_bytes, config))
    if not isinstance(model, str | os.PathLike | bytes):
        raise ModelSourceError(
            "compare takes a Session, a model's path, an onnxruntime.InferenceSession or a torch.nn.Module, "
            f"not {type(model).__name__!r}"
        )
    if isinstance(model, bytes) or Path(model).suffix.lower() != ".pt2":
        return stack.enter_context(Session(model))
    try:
        from runtime.comparing.module_side import load_program
    except ImportError as error:
        raise ModelError(f"{model} needs PyTorch; install the version that wrote it ({error})") from error
    return load_program(Path(model))


def _compare(
    first: Side,
    second: Side,
    samples: Iterator[Sample],
    classes: Array | None,
    rounds: int,
    progress: OnProgress,
) -> Comparison:
    answers = _Answers(first, second)
    for done, sample in enumerate(samples):
        progress(done, 0, "Comparing the answers")
        answers.add(sample)
    closeness = answers.closeness
    if not closeness.samples:
        if answers.refused:
            layer, reason, _ = answers.search.difference()
            raise InputError(f"no sample can be compared: at {layer}, {reason}")
        raise InputError("there is no sample free of NaN and infinity to compare with; give other inputs")
    a_accuracy, b_accuracy = (None, None) if classes is None else answers.accuracies(classes)
    played = time_in_turns(first, second, closeness.first_samples, rounds, progress)
    progress(0, 0, "Comparing the tensors inside")
    has_module = first.is_module or second.is_module
    noises = {} if has_module else tensor_noises(first, second, closeness.first_samples)
    difference = answers.search.difference()
    tensors = tuple(_tensor_errors(first, noises))
    if len(tensors) <= len(first.outputs) and difference.pairs:
        tensors = tuple(starmap(_paired_error, difference.pairs))
    notes = list(answers.notes())
    if not (tensors or has_module):
        notes.append("The models share no tensor's name and shape, so only their outputs are compared.")
    outputs = tuple(_error(s.name, noise) for s, noise in zip(first.outputs, closeness.noises, strict=False))
    same_answers, answer_kind = closeness.same_answers()
    return Comparison(
        first.name,
        second.name,
        played.median("wall_ns", 0),
        played.median("wall_ns", 1),
        *played.ratio("wall_ns", 1),
        closeness.samples,
        same_answers,
        closeness.sqnr_db() if outputs else None,
        a_accuracy,
        b_accuracy,
        outputs,
        tensors,
        tuple(notes),
        answer_kind,
        played.median("cpu_ns", 0),
        played.median("cpu_ns", 1),
        *played.ratio("cpu_ns", 1),
        difference.layer,
        difference.reason,
    )


class _Answers:
    """Runs both models sample by sample, and keeps only what the result needs."""

    def __init__(self, a: Side, b: Side) -> None:
        self._a, self._b = a, b
        self.closeness = Closeness(*a.names()) if len(a.outputs) == len(b.outputs) else Closeness([])
        self._skipped = self._class_count = 0
        self._choices: list[Array] = []
        """For each sample, a row per answer: A's class, B's class, and whether the sample counts."""
        self._is_classifier = True
        self._is_b_original = b.is_module and not a.is_module
        labels = ("the module", "the export") if a.is_module != b.is_module else ("A", "B")
        self.search = Search(b, a, labels) if self._is_b_original else Search(a, b, labels)
        self.refused = 0
        """How many samples an export fails on, although its module answers them."""

    def add(self, sample: Sequence[Array]) -> None:
        original, other = (self._b, self._a) if self._is_b_original else (self._a, self._b)
        right = original.answer(sample)
        try:
            given = other.answer(sample)
        except (InputError, InferenceError) as error:
            if other.is_module or not original.is_module:
                raise
            self.search.add_failure(sample, error)
            self.refused += 1
            return
        expected, actual = (given, right) if self._is_b_original else (right, given)
        counts = are_finite([*sample, *right])
        if len(expected) == len(actual):
            actual = list(map(aligned, expected, actual))
            if counts:
                self.search.add(sample, right, given)
        if counts:
            self.closeness.add(sample, expected, actual)
        else:
            self._skipped += 1
        is_alike = [got.shape for got in actual] == [expected[0].shape]
        self._is_classifier &= is_alike and _is_classification(sample, expected)
        if self._is_classifier:
            self._class_count = expected[0].shape[1]
            choices = expected[0].argmax(-1), top_classes(actual[0])
            self._choices.append(np.column_stack([*choices, np.full(len(choices[0]), counts)]))

    def accuracies(self, classes: Array) -> tuple[float, float]:
        if self.refused:
            raise InputError(f"the export fails on {self.refused:,} samples; leave out the labels to see why")
        if not self._is_classifier:
            raise InputError("labels need two models whose one output is [batch, classes]; leave them out")
        a, b, counts = np.concatenate(self._choices).T
        if len(classes) != len(a):
            raise InputError(f"there are {len(classes):,} labels for {len(a):,} samples; give one for each")
        if not np.isin(classes, range(self._class_count)).all():
            raise InputError(f"the labels must be class numbers from 0 to {self._class_count - 1}")
        a_accuracy, b_accuracy = (float(np.average(side == classes, weights=counts)) for side in (a, b))
        return a_accuracy, b_accuracy

    def notes(self) -> Iterator[str]:
        yield from dict.fromkeys([*self._a.notes, *self._b.notes])
        if self.refused:
            yield f"Samples left out because the export fails on them: {self.refused:,}."
        if self._skipped:
            yield f"Samples left out because they, or A's outputs, hold NaN or infinity: {self._skipped:,}."
        for label, side in (("A", self._a), ("B", self._b)):
            if any(map(side.clips, self.closeness.first_samples)):
                yield f"Some values lie outside the range of {label}'s quantized input, and were clipped."
        yield from self.closeness.notes()
        if not self.closeness.noises:
            yield "The models have different numbers of outputs, so their answers are not compared."
        for spec, noise in zip(self._a.outputs, self.closeness.noises, strict=False):
            if noise.reshaped:
                yield f"The shapes of output {spec.name!r} differ on {noise.reshaped:,} of the samples."


def _tensor_errors(reference: Side, noises: dict[str, Noise]) -> Iterator[TensorError]:
    for model in reference.models:
        for subgraph, operator in model.operators():
            for name in (subgraph.tensors[i].name for i in operator.outputs):
                if name in noises:
                    yield _error(name, noises[name], operator.type, subgraph.index, operator.index)


def _paired_error(step: Step, theirs: Array) -> TensorError:
    noise = Noise()
    noise.add(np.asarray(step.numbers), theirs)
    return _error(step.name or "forward", noise, step.type)


def _error(
    name: str, noise: Noise, type: str = "", subgraph: int | None = None, index: int | None = None
) -> TensorError:
    max_error = noise.max_error if noise.compared and math.isfinite(noise.max_error) else None
    return TensorError(name, noise.judged_db(), max_error, type, subgraph, index)


def _is_classification(inputs: Sequence[Array], outputs: Sequence[Array]) -> bool:
    """An output in the shape of an input is a reconstruction, not a score for each class."""
    shape = outputs[0].shape
    is_table = len(shape) == 2 and shape[0] > 0 and shape[1] > 1
    return len(outputs) == 1 and is_table and shape not in map(np.shape, inputs)


def time_in_turns(
    a: Side, b: Side, samples: Sequence[Sample], rounds: int, progress: OnProgress = no_progress
) -> Rounds:
    """Give each model a turn in each round, on the same samples.

    A turn's first run is not timed, since the other model filled the caches. An engine's threads spin for a
    while after its turn, so the next waits for them, unless the process is one that never goes idle.
    """
    stored = {side: [side.stored(sample) for sample in samples] for side in (a, b)}
    run_ns = max(min(side.time_ns(stored[side][0]) for _ in range(_WARMUP_RUNS)) for side in (a, b))
    runs, goes_idle = math.ceil(_TURN_NS / run_ns), True

    def turn(side: Side, number: int) -> Turn:
        nonlocal goes_idle
        inputs = [stored[side][at % len(samples)] for at in range(number * runs, (number + 1) * runs)]
        side.time_ns(inputs[0])
        start_cpu_ns, start_own_ns = process_time_ns(), thread_time_ns()
        times_ns = list(map(side.time_ns, inputs))
        own_ns, cpu_ns = thread_time_ns() - start_own_ns, process_time_ns() - start_cpu_ns
        if goes_idle and cpu_ns - own_ns > _IDLE_NS:
            goes_idle = any(_cpu_ns_of_a_nap() < _IDLE_NS for _ in range(_MOST_NAPS))
        return Turn(statistics.median(times_ns), cpu_ns / runs)

    played = Rounds([partial(turn, a), partial(turn, b)])
    while played.count < rounds:
        progress(played.count, rounds, "Timing")
        played.play()
    return played


def _cpu_ns_of_a_nap() -> int:
    start_ns = process_time_ns()
    sleep(_NAP_S)
    return process_time_ns() - start_ns
