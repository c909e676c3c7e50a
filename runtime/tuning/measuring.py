"""Measures variants of a program's models against the original: answers on held-out samples, and speed."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from runtime.comparing.answers import SQNR_LIMIT_DB, Closeness, Floors, without_padding
from runtime.comparing.timing import MIN_ROUNDS, Rounds
from runtime.engines.answers import are_finite
from runtime.errors import InferenceError, InputError
from runtime.tuning.calling import BATCH, PADDING, Variant, mask_name
from runtime.tuning.results import Trial
from runtime.tuning.subject import Change, Feeds, Subject
from runtime.tuning.trials import Answers, Child, TrialError

Variants = tuple[Variant, ...]
"""One for each of the program's models."""

CLEAR_GAIN = 0.9
"""Where the weights lie in memory moves a process's speed by several percent, so less is no gain."""
_CLEAR_BATCH_GAIN = 0.8
"""Batching costs latency and a change to the program's shape, so on its own it has to gain more."""
_CONFIRMED_BELOW = 0.97
_MOST_ROUNDS = 17
_CONFIRMING_ROUNDS, _MOST_CONFIRMING_ROUNDS = 15, 41
_QUICK_SAMPLES = 4
_LONG_PATIENCE_S, _LEAST_PATIENCE_S, _PATIENCE_OVER_ORIGINAL = 300.0, 30.0, 10
_FEWEST_FOR_LOSSY = 16
"""Fewer held-out samples than this say too little about a change that alters answers."""
_OWN_NOISE_MARGIN_DB = 3.0


class Verdict(NamedTuple):
    """How close a variant's answers are. `objection` is empty if that is close enough."""

    objection: str
    is_lossy: bool
    samples: int
    same_answers: float | None
    cosine: float | None
    sqnr_db: float

    @classmethod
    def worst_of(cls, verdicts: Sequence[Verdict]) -> Verdict:
        return cls(
            next((verdict.objection for verdict in verdicts if verdict.objection), ""),
            any(verdict.is_lossy for verdict in verdicts),
            min(verdict.samples for verdict in verdicts),
            min((v.same_answers for v in verdicts if v.same_answers is not None), default=None),
            min((v.cosine for v in verdicts if v.cosine is not None), default=None),
            min(verdict.sqnr_db for verdict in verdicts),
        )


class Judge:
    """Keeps one model's held-out samples, and the original's answers to them."""

    def __init__(self, subject: Subject, floors: Floors) -> None:
        distinct = list({_digest(sample): sample for sample in subject.samples}.values())
        random.Random(0).shuffle(distinct)  # files are often sorted
        self.subject = replace(subject, samples=distinct[0::2])
        """The subject with only the samples to tune on."""
        self.held_out = distinct[1::2] or distinct
        self._has_one_input = len(distinct) == 1
        self._own_noise_db = SQNR_LIMIT_DB
        """How far the original is from itself when it is loaded again, as with dropout."""
        self._floors, self._mask = floors, mask_name(distinct)
        self._expected: Answers = []

    def expect(self, answers: Answers, again: Answers) -> None:
        """Take the original's answers to the first held-out samples, and a few of them given once more."""
        self._expected, self.held_out = answers, self.held_out[: len(answers)]
        closeness = self._closeness(again)
        if not (closeness.samples and closeness.noises):
            raise InputError(
                f"{self.subject.name} gives NaN, infinity or nothing on these inputs; give other ones"
            )
        self._own_noise_db = closeness.sqnr_db()

    def why_no_loss(self) -> str:
        """Say why no change that alters answers can be accepted, or return an empty text."""
        if self.subject.is_random:
            return "the inputs are random"
        if len(self.held_out) < _FEWEST_FOR_LOSSY:
            return f"that takes {2 * _FEWEST_FOR_LOSSY} different inputs"
        return ""

    def notes(self) -> Iterator[str]:
        name = self.subject.name
        if reason := self.why_no_loss():
            yield f"Changes that alter the answers of {name}, such as int8, were left out: {reason}."
        if self._own_noise_db < Change.rounding_db:
            yield (
                f"{name} differs from itself from run to run ({self._own_noise_db:.0f} dB),"
                " so the check of its answers is only that fine."
            )
        if self._has_one_input:
            yield f"{name} had only one input, so its answers were checked on the one that was timed."

    def verdict(self, variant: Variant, answers: Answers) -> Verdict:
        closeness = self._closeness(answers)
        sqnr_db = closeness.sqnr_db()
        rounding_db = min((change.rounding_db for change in variant.changes), default=Change.rounding_db)
        is_altered = sqnr_db < min(rounding_db, self._own_noise_db - _OWN_NOISE_MARGIN_DB)
        is_lossy = is_altered or any(change.is_lossy for change in variant.changes)
        objection = ""
        if is_lossy or sqnr_db == -SQNR_LIMIT_DB:
            objection = self._floors.shortfall(closeness)
        if is_lossy and not objection and (reason := self.why_no_loss()):
            objection = f"it alters the answers, and {reason}"
        same_answers, _ = closeness.same_answers()
        return Verdict(objection, is_lossy, closeness.samples, same_answers, closeness.cosine(), sqnr_db)

    def _closeness(self, answers: Answers) -> Closeness:
        names = list(self.held_out[0])
        closeness = Closeness(list(self._expected[0]), names)
        for sample, expected, actual in zip(self.held_out, self._expected, answers, strict=False):
            if not len(actual) == len(expected) == len(closeness.noises):
                raise TrialError("it gives another number of outputs")
            pairs = list(zip(expected.values(), actual.values(), strict=True))
            if self._mask:
                pairs = [without_padding(sample[self._mask], *pair) for pair in pairs]
            wanted, got = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            if are_finite(wanted):
                closeness.add([sample[name] for name in names], wanted, got)
        return closeness


def _digest(sample: Feeds) -> bytes:
    digest = hashlib.sha256()
    for name, x in sample.items():
        digest.update(repr((name, x.shape, x.tolist() if x.dtype.hasobject else None)).encode())
        digest.update(b"" if x.dtype.hasobject else x.tobytes())
    return digest.digest()


class Measurer:
    """Keeps three children: for the original, for the best so far, and for what is being tried."""

    def __init__(self, judges: Sequence[Judge], folder: Path) -> None:
        self._judges, self._folder = judges, folder
        self.original: Variants = tuple(Variant(judge.subject) for judge in judges)
        self.latency_ns: float | None = None
        """The original's."""
        self._is_fresh = not any(judge.subject.runner.is_slow_to_start for judge in judges)
        """Whether each variant gets a new process."""
        self._reference, self._rival, self._trying = Child(), Child(), Child()
        self._counts: list[int] = []
        self._made: dict[object, Path | TrialError] = {}

    def start(self) -> None:
        """Run the original, and give the judges its answers."""
        child, samples = self._reference, [judge.held_out for judge in self._judges]
        child.set_patience(_LONG_PATIENCE_S)
        try:
            child.load(self.original, is_fresh=True)
            answers = child.answers(samples, may_stop=True)
            child.load(self.original, is_fresh=False)
            again = child.answers([own[:_QUICK_SAMPLES] for own in samples])
            self._counts = child.choose_calls([None] * len(samples))
            self.latency_ns = min(child.turn(number).wall_ns for number in range(2))
        except TrialError as error:
            names = ", ".join(judge.subject.name for judge in self._judges)
            raise InferenceError(f"{names} cannot be run as it is, so it cannot be tuned: {error}") from error
        for judge, first, second in zip(self._judges, answers, again, strict=True):
            judge.expect(first, second)

    def close(self) -> None:
        for child in (self._reference, self._rival, self._trying):
            child.close()

    def changed(self, variant: Variant, change: Change) -> Variant:
        """Add the change to the variant. A model file that it needs is made only once."""
        if not change.make:
            return variant.changed(change)
        subject = variant.subject
        precisions = tuple(earlier.name for earlier in variant.changes if earlier.kind == "precision")
        key = subject.name, subject.model, id(subject.samples), change.name, precisions
        if key not in self._made:
            path = self._folder / f"{len(self._made)}{change.suffix or subject.model.suffix}"
            trimmed = Variant(subject, tuple(c for c in variant.changes if c.kind == PADDING))
            samples = [call.feeds for call in trimmed.calls(subject.samples)]
            self._trying.set_patience(_LONG_PATIENCE_S)
            try:
                self._trying.make(change, replace(subject, samples=samples), path)
                self._made[key] = path
            except TrialError as error:
                self._made[key] = error
        if isinstance(made := self._made[key], TrialError):
            raise made
        return variant.changed(change, made)

    def trial(self, name: str, variants: Variants, rival: Variants) -> Trial:
        """Measure the variants against the original. They are accepted if they clearly beat the rival."""
        if self._trying.loaded is rival:
            self._rival, self._trying = self._trying, self._rival
        verdict = self._load(self._trying, variants, is_thorough=False)
        children = [self._reference, self._trying]
        if rival is not self.original and not verdict.objection:
            if self._rival.loaded is not rival:
                self._load(self._rival, rival, is_thorough=False)
            children.append(self._rival)
        rounds, over = Rounds([child.turn for child in children]), 2 if len(children) > 2 else 0
        is_batching_alone = not over and any(variant.has(BATCH) for variant in variants)
        most = _CLEAR_BATCH_GAIN if is_batching_alone else CLEAR_GAIN
        _play(rounds, MIN_ROUNDS, MIN_ROUNDS if verdict.objection else _MOST_ROUNDS, over, most, 1)
        gain = rounds.ratio("wall_ns", 1, over)
        trial = _figures(name, variants, verdict, rounds, 1, gain.median <= most and gain.high < 1)
        return replace(trial, verdict="no further gain") if over and not trial.accepted else trial

    def afresh(self, chosen: Sequence[tuple[str, Variants]]) -> list[Trial]:
        """Load one or two variants and the original again, and measure them at length."""
        children = [self._trying, self._rival][: len(chosen)]
        verdicts = [
            self._load(child, variants, is_thorough=True)
            for child, (_, variants) in zip(children, chosen, strict=True)
        ]
        self._reference.load(self.original, is_fresh=self._is_fresh)
        self._reference.choose_calls(self._counts)
        rounds = Rounds([child.turn for child in (self._reference, *children)])
        _play(rounds, _CONFIRMING_ROUNDS, _MOST_CONFIRMING_ROUNDS, 0, CLEAR_GAIN, _CONFIRMED_BELOW)
        self.latency_ns = rounds.median("wall_ns", 0)
        trials = []
        for side, ((name, variants), verdict) in enumerate(zip(chosen, verdicts, strict=True), 1):
            gain = rounds.ratio("wall_ns", side)
            is_gain = gain.median <= CLEAR_GAIN and gain.high < _CONFIRMED_BELOW
            trials.append(_figures(name, variants, verdict, rounds, side, is_gain))
        return trials

    def _load(self, child: Child, variants: Variants, *, is_thorough: bool) -> Verdict:
        """Load the variants, check their answers, and get them ready for turns.

        A few samples are enough to see that a change leaves the answers alone. The best gets all later.
        """
        child.set_patience(max(_LEAST_PATIENCE_S, _PATIENCE_OVER_ORIGINAL * self._reference.longest_s))
        child.load(variants, is_fresh=self._is_fresh)
        is_thorough |= any(change.is_lossy for variant in variants for change in variant.changes)
        counts = [None if is_thorough and v.changes else max(_QUICK_SAMPLES, v.batch) for v in variants]
        answers = child.answers([j.held_out[:count] for j, count in zip(self._judges, counts, strict=True)])
        judged = zip(self._judges, variants, answers, strict=True)
        verdict = Verdict.worst_of([judge.verdict(v, own) for judge, v, own in judged if v.changes])
        if verdict.is_lossy and not is_thorough:
            return self._load(child, variants, is_thorough=True)
        child.choose_calls(self._counts)
        return verdict


def _play(rounds: Rounds, fewest: int, most_rounds: int, over: int, most: float, highest: float) -> None:
    """Play until it is plain whether side 1's ratio is at `most`, with its interval under `highest`."""
    while rounds.count < most_rounds:
        rounds.play()
        if rounds.count >= fewest:
            gain = rounds.ratio("wall_ns", 1, over)
            if gain.low >= most or gain.median >= 1 or (gain.median <= most and gain.high < highest):
                return


def _figures(
    name: str, variants: Variants, verdict: Verdict, rounds: Rounds, side: int, is_gain: bool
) -> Trial:
    figures: dict[str, Any] = verdict._asdict()
    measures = {"latency": "wall_ns", "cpu": "cpu_ns"}
    # After an export the program still holds its module, while a child may never have loaded that engine.
    if not any(variant.is_exported for variant in variants):
        measures["memory"] = "memory_bytes"
    for key, figure in measures.items():
        names = f"{key}_ratio", f"{key}_ratio_low", f"{key}_ratio_high"
        figures.update(zip(names, rounds.ratio(figure, side), strict=True))
    is_slower = figures["latency_ratio_low"] > 1 and figures["latency_ratio"] > 1 / CLEAR_GAIN
    speed = "faster" if is_gain else "slower" if is_slower else "no clear gain"
    return Trial(
        name,
        accepted=is_gain and not verdict.objection,
        verdict="answers differ" if verdict.objection else speed,
        throughput_ratio=1 / figures["latency_ratio"],
        batch=max(variant.batch for variant in variants),
        call_latency_ratio=rounds.ratio("call_ns", side).median,
        latency_ns=rounds.median("wall_ns", side),
        call_latency_ns=rounds.median("call_ns", side),
        **figures,
    )
