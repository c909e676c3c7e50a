"""Holds some of a model's samples out of tuning, and judges each variant's answers on them."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from runtime.comparing.answers import SQNR_LIMIT_DB, Closeness, Floors, without_padding
from runtime.engines.answers import are_finite
from runtime.errors import InputError
from runtime.tuning.calling import Variant, mask_name
from runtime.tuning.subject import Change, Feeds, Subject
from runtime.tuning.trials import Answers, TrialError

FEWEST_FOR_LOSSY = 16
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
        if not distinct:
            raise InputError(f"there are no samples to tune {subject.name} with")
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
        if len(self.held_out) < FEWEST_FOR_LOSSY:
            return f"that takes {2 * FEWEST_FOR_LOSSY} different inputs"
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
        closeness = Closeness(list(self._expected[0]))
        for sample, expected, actual in zip(self.held_out, self._expected, answers, strict=False):
            if not len(actual) == len(expected) == len(closeness.noises):
                raise TrialError("it gives another number of outputs")
            pairs = list(zip(expected.values(), actual.values(), strict=True))
            if self._mask:
                pairs = [without_padding(sample[self._mask], *pair) for pair in pairs]
            wanted, got = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
            if are_finite(wanted):
                closeness.add(list(sample.values()), wanted, got)
        return closeness


def _digest(sample: Feeds) -> bytes:
    digest = hashlib.sha256()
    for name, x in sample.items():
        digest.update(repr((name, x.shape, x.tolist() if x.dtype.hasobject else None)).encode())
        digest.update(b"" if x.dtype.hasobject else x.tobytes())
    return digest.digest()
