"""Tries each change alone, then the winners together, and measures the best afresh."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from instrument import UsageError
from runtime.comparing.answers import Floors
from runtime.comparing.timing import MIN_ROUNDS, OnProgress, Ratio, Rounds, no_progress
from runtime.errors import InferenceError
from runtime.tuning.calling import BATCH, PADDING, Variant, calling_changes
from runtime.tuning.judging import Judge, Verdict
from runtime.tuning.results import Trial, Tuning, lines_to_paste
from runtime.tuning.subject import Change, Subject
from runtime.tuning.trials import Child, TrialError
from sinks.files import StrPath, refuse_existing, written_atomically

_CLEAR_GAIN = 0.9
"""Where the weights lie in memory moves a process's speed by several percent, so less is no gain."""
_CLEAR_BATCH_GAIN = 0.8
"""Batching costs latency and a change to the program's shape, so on its own it has to gain more."""
_CONFIRMED_BELOW = 0.97
_HOPELESS = 1.5
_CPU_SAVING = 0.7
_MOST_ROUNDS = 17
_CONFIRMING_ROUNDS = 15
_LONGEST_BATCH_NS = 500_000_000
_QUICK_SAMPLES = 4
_LONG_PATIENCE_S, _LEAST_PATIENCE_S, _PATIENCE_OVER_ORIGINAL = 300.0, 30.0, 10

_Offer = dict[int, Change]
"""One change, for each of the models that it is made to."""


@dataclass(frozen=True)
class _Tried:
    variants: tuple[Variant, ...]
    trial: Trial
    is_sound: bool = False
    """Whether it ran and its answers held, however fast it was."""


def tune_subjects(
    subjects: Sequence[Subject],
    *,
    out: StrPath | None = None,
    overwrite: bool = False,
    floors: Floors = Floors(),  # noqa: B008
    max_batch: int = 32,
    progress: OnProgress = no_progress,
) -> Tuning:
    """Tune the models of one program together. After Ctrl-C, return the best so far."""
    check_options(out, overwrite, floors, max_batch)
    if out and any(s.path and Path(s.path).resolve() == Path(out).resolve() for s in subjects):
        raise UsageError(f"{out} is the model that is tuned; give --out another name")
    with tempfile.TemporaryDirectory(prefix="optap-tune-") as folder:
        search = _Search([Judge(subject, floors) for subject in subjects], Path(folder), max_batch, progress)
        try:
            search.run()
        except KeyboardInterrupt:
            search.is_interrupted = True
        finally:
            search.close()
        return search.result(Path(out) if out else None, overwrite)


def check_options(out: StrPath | None, overwrite: bool, floors: Floors, max_batch: int) -> None:
    """Refuse what would otherwise fail only after the work."""
    for name, value in (("cosine", floors.cosine), ("share of same answers", floors.same_answers)):
        if not 0 <= value <= 1:
            raise UsageError(f"the least {name} must be from 0 to 1, not {value:g}")
    if not math.isfinite(floors.sqnr_db or 0):
        raise UsageError(f"the least SQNR must be a number of decibels, not {floors.sqnr_db}")
    if max_batch < 1:
        raise UsageError(f"the largest batch must be 1 or more, not {max_batch}")
    if out:
        refuse_existing(out, overwrite)


class _Search:
    def __init__(self, judges: Sequence[Judge], folder: Path, max_batch: int, progress: OnProgress) -> None:
        self._judges, self._folder, self._max_batch, self._progress = judges, folder, max_batch, progress
        self._original = _Tried(tuple(Variant(judge.subject) for judge in judges), Trial("original"), True)
        self._is_fresh = not any(judge.subject.runner.is_slow_to_start for judge in judges)
        """Whether each variant gets a new process."""
        self._reference, self._leader, self._trying = Child(), Child(), Child()
        self._led_by: _Tried | None = None
        """What the leader's process holds."""
        self._counts: list[int] = []
        self._latency_ns: float | None = None
        self._made: dict[object, Path | TrialError] = {}
        self._tried: list[_Tried] = []
        self._steps: list[_Tried] = []
        """Each clearly faster than the one before."""
        self._confirmed: list[_Tried] = []
        self._planned = 0
        self.is_interrupted = False

    def run(self) -> None:
        self._progress(0, 0, "Running the original")
        self._start_original()
        offers = self._offers(self._original)
        self._planned = 2 * len(offers) + 1
        alone = {name: self._try(self._original, offer) for name, offer in offers.items()}
        self._combine(alone)
        self._confirm()

    def close(self) -> None:
        for child in (self._reference, self._leader, self._trying):
            child.close()

    def _start_original(self) -> None:
        child, samples = self._reference, [judge.held_out for judge in self._judges]
        child.set_patience(_LONG_PATIENCE_S)
        try:
            child.load(self._original.variants, is_fresh=True)
            answers = child.answers(samples, may_stop=True)
            child.load(self._original.variants, is_fresh=False)
            again = child.answers([own[:_QUICK_SAMPLES] for own in samples])
            self._counts = child.choose_calls([None] * len(samples))
            self._latency_ns = min(child.turn(number).wall_ns for number in range(2))
        except TrialError as error:
            names = ", ".join(judge.subject.name for judge in self._judges)
            raise InferenceError(f"{names} cannot be run as it is, so it cannot be tuned: {error}") from error
        for judge, first, second in zip(self._judges, answers, again, strict=True):
            judge.expect(first, second)

    def _offers(self, base: _Tried) -> dict[str, _Offer]:
        """Return the changes that could be added, by name. A lossy one is made to one model at a time."""
        offers: dict[str, _Offer] = {}
        input_ns = base.trial.latency_ns or self._latency_ns or 0
        for at, (variant, judge) in enumerate(zip(base.variants, self._judges, strict=True)):
            subject, names = variant.subject, [change.name for change in variant.changes]
            for change in (*calling_changes(subject, self._max_batch), *subject.runner.changes(subject)):
                is_too_long = change.kind == BATCH and change.settings["size"] * input_ns > _LONGEST_BATCH_NS
                is_undoing = (
                    change.settings
                    and subject.runner is judge.subject.runner
                    and all(
                        judge.subject.settings.get(key) == value for key, value in change.settings.items()
                    )
                )
                if change.name in names or is_too_long or (is_undoing and not change.make):
                    continue
                if not change.is_lossy:
                    offers.setdefault(change.name, {})[at] = change
                elif not judge.why_no_loss():
                    offers[self._named(change, at)] = {at: change}
        return offers

    def _combine(self, alone: dict[str, _Tried]) -> None:
        """Add to the best so far whatever makes it clearly faster: lossless changes first, and lossy last.

        A change that gained nothing alone is tried too, since batches, say, pay only once padding is gone.
        """
        best, other_engines = self._original, []

        def attempt(base: _Tried, name: str, offer: _Offer) -> None:
            nonlocal best
            earlier = alone.get(name) if self._has_own_engines(base) else None
            if earlier and base is self._original:
                tried, is_gain = earlier, earlier.trial.accepted
                if is_gain and best is not base:
                    is_gain = (tried.trial.latency_ratio or 1) < (best.trial.latency_ratio or 1)
            elif earlier and not _is_promising(earlier, offer):
                return
            else:
                tried = self._try(base, offer, rival=best)
                is_gain = tried.trial.accepted
            if is_gain:
                best = tried
                self._steps.append(tried)
            elif tried.is_sound and any(change.runner for change in offer.values()):
                other_engines.append(tried)

        def stage_of(name: str, offer: _Offer) -> tuple[int, float]:
            change, trial = next(iter(offer.values())), alone[name].trial if name in alone else Trial(name)
            stage = (
                3 if change.is_lossy or trial.is_lossy else 2 if change.runner else int(change.kind == BATCH)
            )
            return stage, change.settings["size"] if change.kind == BATCH else trial.latency_ratio or 1

        offers, done = self._offers(best), set[object]()
        while waiting := [name for name in offers if name not in done]:
            name = min(waiting, key=lambda name: stage_of(name, offers[name]))
            before, offer = best, offers[name]
            done.add(name)
            # Two quantizations of one model are rivals, so each starts from the model without the other.
            attempt(self._without_loss(best, offer), name, offer)
            if best is not before and not any(change.is_lossy for change in offer.values()):
                offers = self._offers(best)
                if any(change.kind == BATCH or change.runner for change in offer.values()):
                    done -= {n for n in offers if any(c.kind == "threads" for c in offers[n].values())}
        for base in other_engines:  # an export that gains nothing may still quantize better
            for name, offer in self._offers(base).items():
                if any(change.is_lossy for change in offer.values()):
                    attempt(base, name, offer)

    def _without_loss(self, best: _Tried, offer: _Offer) -> _Tried:
        """Return the last step in which the offer's models have no lossy change."""
        steps = [self._original, *self._steps]
        return next(
            step
            for step in reversed(steps)
            if not any(c.is_lossy for at in offer for c in step.variants[at].changes)
        )

    def _has_own_engines(self, tried: _Tried) -> bool:
        return not any(change.runner for variant in tried.variants for change in variant.changes)

    def _try(self, base: _Tried, offer: _Offer, rival: _Tried | None = None) -> _Tried:
        """Measure the base with one more change. It is accepted if it beats the original, and the rival."""
        variants = tuple(v.changed(offer[at]) if at in offer else v for at, v in enumerate(base.variants))
        name = self._name(variants)
        self._progress(len(self._tried), max(self._planned, len(self._tried) + 2), f"Trying {name}")
        children = [self._reference, self._trying]
        try:
            variants = tuple(
                v.changed(offer[at], self._file(at, v, offer[at])) if at in offer else v
                for at, v in enumerate(base.variants)
            )
            verdict = self._load(self._trying, variants, is_thorough=False)
            if rival and rival is not self._original and not verdict.objection:
                if self._led_by is not rival:
                    self._led_by = None
                    self._load(self._leader, rival.variants, is_thorough=False)
                    self._led_by = rival
                children.append(self._leader)
            rounds, over = Rounds([child.turn for child in children]), 2 * (len(children) > 2)
            is_batching_alone = not over and any(change.kind == BATCH for change in offer.values())
            least = _CLEAR_BATCH_GAIN if is_batching_alone else _CLEAR_GAIN
            while rounds.count < MIN_ROUNDS or (
                rounds.count < _MOST_ROUNDS
                and not verdict.objection
                and _is_open(rounds.ratio("wall_ns", 1, over), least)
            ):
                rounds.play()
            gain = rounds.ratio("wall_ns", 1, over)
            trial = _measured(name, variants, verdict, rounds, 1, gain.median <= least and gain.high < 1)
            if over and not trial.accepted:
                trial = replace(trial, verdict="no clear gain over the best before it")
            tried = _Tried(variants, trial, not verdict.objection)
        except TrialError as error:
            self._led_by = None
            tried = _Tried(variants, Trial(name, verdict=f"failed: {error}"))
        if tried.trial.accepted and rival:
            self._leader, self._trying, self._led_by = self._trying, self._leader, tried
        self._tried.append(tried)
        return tried

    def _file(self, at: int, variant: Variant, change: Change) -> Path | None:
        """Return the model file that the change makes, which is made only once."""
        if not change.make:
            return None
        precisions = tuple(earlier.name for earlier in variant.changes if earlier.kind == "precision")
        key = at, variant.subject.model, change.name, precisions
        if key not in self._made:
            path = self._folder / f"{len(self._made)}{change.suffix or variant.subject.model.suffix}"
            trimmed = Variant(variant.subject, tuple(c for c in variant.changes if c.kind == PADDING))
            samples = [call.feeds for call in trimmed.calls(variant.subject.samples)]
            self._trying.set_patience(_LONG_PATIENCE_S)
            try:
                self._trying.make(change, replace(variant.subject, samples=samples), path)
                self._made[key] = path
            except TrialError as error:
                self._made[key] = error
        if isinstance(made := self._made[key], TrialError):
            raise made
        return made

    def _load(self, child: Child, variants: Sequence[Variant], *, is_thorough: bool) -> Verdict:
        """Load the variants, check their answers, and get them ready for turns.

        A few samples are enough to see that a change leaves the answers alone. The best gets all later.
        """
        child.set_patience(max(_LEAST_PATIENCE_S, _PATIENCE_OVER_ORIGINAL * self._reference.longest_s))
        child.load(variants, is_fresh=self._is_fresh)
        is_thorough |= any(change.is_lossy for variant in variants for change in variant.changes)
        pairs = list(zip(self._judges, variants, strict=True))
        samples = [
            judge.held_out
            if is_thorough and variant.changes
            else judge.held_out[: max(_QUICK_SAMPLES, variant.batch)]
            for judge, variant in pairs
        ]
        answers = child.answers(samples)
        verdict = Verdict.worst_of(
            [j.verdict(v, own) for (j, v), own in zip(pairs, answers, strict=True) if v.changes]
        )
        if verdict.is_lossy and not is_thorough:
            return self._load(child, variants, is_thorough=True)
        child.choose_calls(self._counts)
        return verdict

    def _confirm(self) -> None:
        """Measure the best, and the best without loss, again: the luckiest of many trials flatters itself."""
        steps = list(self._steps)
        while steps and not self._confirmed:
            chosen = [steps.pop()]
            if chosen[0].trial.is_lossy and (lossless := [s for s in steps if not s.trial.is_lossy]):
                chosen.append(lossless[-1])
            self._progress(len(self._tried), len(self._tried) + 1, f"Confirming {chosen[0].trial.change}")
            try:
                trials = list(self._measure_afresh(chosen))
            except TrialError as error:
                trials = [Trial(chosen[0].trial.change, verdict=f"failed: {error}")]
            for step, trial in zip(chosen, trials, strict=False):
                again = replace(step, trial=trial)
                self._tried = [again if tried is step else tried for tried in self._tried]
                self._steps = [other for other in self._steps if other is not step or trial.accepted]
                steps = [other for other in steps if other is not step]
                self._confirmed += [again] * trial.accepted

    def _measure_afresh(self, chosen: Sequence[_Tried]) -> Iterator[Trial]:
        children = [self._trying, self._leader][: len(chosen)]
        verdicts = [
            self._load(c, s.variants, is_thorough=True) for c, s in zip(children, chosen, strict=True)
        ]
        self._reference.load(self._original.variants, is_fresh=self._is_fresh)
        self._reference.choose_calls(self._counts)
        rounds = Rounds([child.turn for child in (self._reference, *children)])
        while rounds.count < _CONFIRMING_ROUNDS:
            rounds.play()
        self._latency_ns = rounds.median("wall_ns", 0)
        for side, (step, verdict) in enumerate(zip(chosen, verdicts, strict=True), 1):
            gain = rounds.ratio("wall_ns", side)
            is_gain = gain.median <= _CLEAR_GAIN and gain.high < _CONFIRMED_BELOW
            yield _measured(step.trial.change, step.variants, verdict, rounds, side, is_gain)

    def _named(self, change: Change, at: int) -> str:
        is_one_of_several = change.is_lossy and len(self._judges) > 1
        return change.name + f" of {self._judges[at].subject.name}" * is_one_of_several

    def _name(self, variants: Sequence[Variant]) -> str:
        names = (self._named(change, at) for at, variant in enumerate(variants) for change in variant.changes)
        return " + ".join(dict.fromkeys(names))

    def result(self, out: Path | None, overwrite: bool) -> Tuning:
        accepted = self._confirmed
        if self.is_interrupted and not accepted:
            accepted = [tried for tried in self._tried if tried.trial.accepted]
        accepted = sorted(accepted, key=lambda tried: tried.trial.latency_ratio or 1)
        best = next(iter(accepted), None)
        lossless = next((tried for tried in accepted if not tried.trial.is_lossy), None)
        originals = [judge.subject for judge in self._judges]
        outs: list[Path | None] = [None] * len(originals)
        notes = list(self._notes(best))
        if best and out:
            outs = _write(best.variants, out, overwrite)
        if out and not any(outs):
            notes.append(f"{out} was not written, because no better model file was found.")

        def finished(tried: _Tried) -> Trial:
            if not accepted and tried.trial.accepted:
                return replace(tried.trial, accepted=False, verdict="not confirmed")
            own_outs = outs if tried is best else [None] * len(originals)
            lines = lines_to_paste(originals, tried.variants, own_outs) if tried.trial.accepted else ()
            return replace(tried.trial, lines=lines)

        if best and not out and any(c.make and not c.lines for v in best.variants for c in v.changes):
            notes.append("The best needs a changed model file; run this again with --out FILE to get it.")
        return Tuning(
            tuple(subject.name for subject in originals),
            self._latency_ns,
            tuple(map(finished, self._tried)),
            finished(best) if best else None,
            finished(lossless) if lossless else None,
            tuple(str(path) for path in outs if path),
            self.is_interrupted,
            tuple(notes),
        )

    def _notes(self, best: _Tried | None) -> Iterator[str]:
        if self.is_interrupted:
            yield "Tuning was interrupted, so some changes were not tried" + (
                ", and the best was not measured a second time." if best and not self._confirmed else "."
            )
        for judge in self._judges:
            name = judge.subject.name
            yield from judge.subject.runner.notes(judge.subject)
            if reason := judge.why_no_loss():
                yield f"Changes that alter the answers of {name}, such as int8, were left out: {reason}."
            if judge.own_noise_db < Change.rounding_db:
                yield (
                    f"{name} differs from itself from run to run ({judge.own_noise_db:.0f} dB),"
                    " so the check of its answers is only that fine."
                )
            if (
                len(judge.subject.samples) == 1
                and judge.held_out[:1]
                and judge.held_out[0] is judge.subject.samples[0]
            ):
                yield f"{name} had only one input, so its answers were checked on the one that was timed."
        for trial in (tried.trial for tried in self._tried if tried.is_sound and not best):
            if (trial.cpu_ratio_high or 1) < _CPU_SAVING and (trial.latency_ratio or 1) < 1 / _CLEAR_GAIN:
                yield f"To save CPU time only: {trial.change} takes {trial.cpu_ratio:.2f} times as much."


def _is_promising(alone: _Tried, offer: _Offer) -> bool:
    """Tell whether a change may yet gain beside others. What threads and batches give depends on the rest."""
    depends = any(change.kind in (BATCH, "threads") or change.runner for change in offer.values())
    return alone.is_sound and (depends or (alone.trial.latency_ratio or 1) < _HOPELESS)


def _is_open(gain: Ratio, least: float) -> bool:
    """Tell whether more rounds could still show a clear gain, or take one back."""
    return gain.low < least and gain.high >= (1 if gain.median <= least else least) and gain.median < 1


def _measured(
    name: str, variants: Sequence[Variant], verdict: Verdict, rounds: Rounds, side: int, is_gain: bool
) -> Trial:
    figures: dict[str, Any] = verdict._asdict()
    objection = figures.pop("objection")
    for key, figure in (("latency", "wall_ns"), ("cpu", "cpu_ns"), ("memory", "memory_bytes")):
        names = f"{key}_ratio", f"{key}_ratio_low", f"{key}_ratio_high"
        figures.update(zip(names, rounds.ratio(figure, side), strict=True))
    speed = "faster" if is_gain else "slower" if figures["latency_ratio_low"] > 1 else "no clear gain"
    return Trial(
        name,
        accepted=is_gain and not objection,
        verdict=objection or speed,
        throughput_ratio=1 / figures["latency_ratio"],
        batch=max(variant.batch for variant in variants),
        call_latency_ratio=rounds.ratio("call_ns", side).median,
        latency_ns=rounds.median("wall_ns", side),
        call_latency_ns=rounds.median("call_ns", side),
        **figures,
    )


def _write(variants: Sequence[Variant], out: Path, overwrite: bool) -> list[Path | None]:
    """Write each model that has a new file. Several get their numbers after the name that was given."""
    made = [at for at, variant in enumerate(variants) if any(change.make for change in variant.changes)]
    outs: list[Path | None] = [None] * len(variants)
    for number, at in enumerate(made, 1):
        outs[at] = path = out if len(made) == 1 else out.with_stem(f"{out.stem}-{number}")
        with written_atomically(path, overwrite=overwrite) as draft:
            shutil.copyfile(variants[at].subject.model, draft)
    return outs
