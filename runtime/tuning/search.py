"""Tries each change alone, then the winners together, and measures the best afresh."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from instrument import UsageError
from runtime.comparing.answers import Floors
from runtime.comparing.timing import OnProgress
from runtime.model.foreign import is_misnamed
from runtime.tuning.calling import BATCH, PADDING, Variant, calling_changes
from runtime.tuning.measuring import CLEAR_GAIN, Judge, Measurer, Variants
from runtime.tuning.results import Trial, Tuning, lines_to_paste
from runtime.tuning.subject import Change, Subject
from runtime.tuning.trials import TrialError, private_folder
from sinks.files import StrPath, refuse_existing, written_atomically

_HOPELESS = 1.5
_CPU_SAVING = 0.7
_LONGEST_BATCH_NS = 500_000_000
_MOST_CONFIRMATIONS = 4


@dataclass(frozen=True)
class _Offer:
    """One change, and the form that it takes for each model that it is made to."""

    name: str
    by_model: dict[int, Change]

    @property
    def change(self) -> Change:
        return next(iter(self.by_model.values()))


@dataclass(eq=False)
class _Tried:
    variants: Variants
    trial: Trial
    is_confirmed: bool = False


def tune_subjects(
    subjects: Sequence[Subject],
    *,
    out: StrPath | None,
    overwrite: bool,
    floors: Floors,
    max_batch: int,
    progress: OnProgress,
) -> Tuning:
    """Tune the models of one program together. After Ctrl-C, return the best so far."""
    check_options(out, overwrite, floors, max_batch)
    if out and any(s.path and Path(s.path).resolve() == Path(out).resolve() for s in subjects):
        raise UsageError(f"{out} is the model that is tuned; give --out another name")
    judges = [Judge(subject, floors) for subject in subjects]
    with private_folder() as folder:
        measurer = Measurer(judges, folder)
        search = _Search(judges, measurer, max_batch, progress)
        try:
            search.run()
        except KeyboardInterrupt:
            search.is_interrupted = True
        finally:
            measurer.close()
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
        folder = next(parent for parent in Path(out).absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UsageError(f"{out} cannot be written, because {folder} is not a folder open to writing")


class _Search:
    def __init__(
        self, judges: Sequence[Judge], measurer: Measurer, max_batch: int, progress: OnProgress
    ) -> None:
        self._judges, self._measurer, self._max_batch, self._progress = judges, measurer, max_batch, progress
        self._original = _Tried(measurer.original, Trial("original"))
        self._tried: list[_Tried] = []
        self._alone: dict[str, _Tried] = {}
        self._steps = [self._original]
        """Each is clearly faster than the one before."""
        self._planned = 0
        self.is_interrupted = False

    def run(self) -> None:
        self._progress(0, 0, "Running the original")
        self._measurer.start()
        offers = self._offers(self._original)
        self._planned = 2 * len(offers) + 1
        is_padded = False
        for offer in offers:
            # On padded inputs these are slow to try, and say little about what they give without the padding.
            if not (is_padded and (offer.change.kind == BATCH or offer.change.make)):
                self._alone[offer.name] = tried = self._try(self._original, offer)
                is_padded |= offer.change.kind == PADDING and tried.trial.accepted
        self._combine(offers)
        self._confirm()

    def _offers(self, base: _Tried) -> list[_Offer]:
        """Return the changes that could be added. A lossy one is made to one model at a time."""
        offers: dict[str, dict[int, Change]] = {}
        input_ns = base.trial.latency_ns or self._measurer.latency_ns or 0
        for at, (variant, judge) in enumerate(zip(base.variants, self._judges, strict=True)):
            subject, names = variant.subject, [change.name for change in variant.changes]
            for change in (*calling_changes(subject, self._max_batch), *subject.runner.changes(subject)):
                is_too_long = change.kind == BATCH and change.settings["size"] * input_ns > _LONGEST_BATCH_NS
                is_barred = change.is_lossy and judge.why_no_loss()
                if not (change.name in names or is_too_long or is_barred or _undoes(change, variant, judge)):
                    offers.setdefault(self._named(change, at), {})[at] = change
        return [_Offer(*item) for item in offers.items()]

    def _combine(self, offers: list[_Offer]) -> None:
        """Add to the best so far whatever makes it clearly faster: lossless changes first, and lossy last.

        A change that gained nothing alone is tried too, since batches, say, pay only once padding is gone.
        """
        done: set[str] = set()
        exports = []
        while waiting := [offer for offer in offers if offer.name not in done]:
            offer = min(waiting, key=self._place_in_line)
            done.add(offer.name)
            # Two quantizations of one model are rivals, so each starts from the model without the other.
            base = next(step for step in reversed(self._steps) if not _has_loss(step, offer))
            tried = self._add(base, offer)
            if tried is self._steps[-1] and not offer.change.is_lossy:
                offers = self._offers(tried)
                if offer.change.kind == BATCH or offer.change.runner:  # larger calls may use more threads
                    done -= {other.name for other in offers if _adds_threads(other, tried)}
            elif tried and offer.change.runner and not tried.trial.objection:
                exports.append(tried)
        for export in exports:  # one that gains nothing may still quantize better
            for offer in self._offers(export):
                if offer.change.is_lossy:
                    self._add(export, offer)

    def _place_in_line(self, offer: _Offer) -> tuple[bool, int, bool, float]:
        """Batching comes after all that costs nothing, so that it has to gain over that."""
        change, alone = offer.change, self._alone.get(offer.name, self._original).trial
        size = change.settings["size"] if change.kind == BATCH else 0
        return change.is_lossy or alone.is_lossy, size, bool(change.runner), alone.latency_ratio or 1

    def _add(self, base: _Tried, offer: _Offer) -> _Tried | None:
        """Try the offer on top of the base if it has a chance, and make that a step if it is the best yet."""
        is_exported = any(variant.is_exported for variant in base.variants)
        tried = None if is_exported else self._alone.get(offer.name)
        if tried and base is self._original:
            is_gain = (tried.trial.latency_ratio or 1) < (self._steps[-1].trial.latency_ratio or 1)
        elif tried and not _has_a_chance(tried.trial, offer.change):
            return None
        else:
            tried, is_gain = self._try(base, offer), True
        if is_gain and tried.trial.accepted:
            self._steps.append(tried)
        return tried

    def _try(self, base: _Tried, offer: _Offer) -> _Tried:
        changes = offer.by_model
        variants = tuple(v.changed(changes[at]) if at in changes else v for at, v in enumerate(base.variants))
        names = (self._named(change, at) for at, variant in enumerate(variants) for change in variant.changes)
        name = " + ".join(dict.fromkeys(names))
        self._progress(len(self._tried), max(self._planned, len(self._tried) + 2), f"Trying {name}")
        try:
            variants = tuple(
                self._measurer.changed(variant, changes[at]) if at in changes else variant
                for at, variant in enumerate(base.variants)
            )
            trial = self._measurer.trial(name, variants, rival=self._steps[-1].variants)
        except TrialError as error:
            trial = Trial(name, verdict="failed", objection=str(error))
        self._tried.append(_Tried(variants, trial))
        return self._tried[-1]

    def _named(self, change: Change, at: int) -> str:
        is_for_one_of_several = change.is_lossy and len(self._judges) > 1
        return change.name + f" of {self._judges[at].subject.name}" * is_for_one_of_several

    def _winners(self) -> list[_Tried]:
        """Return the accepted trials: the steps from the last one back, and then the others by speed."""
        by_speed = sorted(self._tried, key=lambda tried: tried.trial.latency_ratio or 1)
        return [tried for tried in dict.fromkeys([*reversed(self._steps), *by_speed]) if tried.trial.accepted]

    def _confirm(self) -> None:
        """Measure the best, and the best without loss, again: the luckiest of many trials flatters itself."""
        for _ in range(_MOST_CONFIRMATIONS):
            winners = self._winners()
            confirmed = [tried.trial.latency_ratio or 1 for tried in winners if tried.is_confirmed]
            to_beat = CLEAR_GAIN * min(confirmed, default=math.inf)
            winners = [t for t in winners if not t.is_confirmed and (t.trial.latency_ratio or 1) < to_beat]
            if not winners:
                return
            lossless = [tried for tried in winners if not tried.trial.is_lossy]
            chosen = list(dict.fromkeys([winners[0], *lossless[:1]]))
            self._progress(len(self._tried), len(self._tried) + 1, f"Confirming {chosen[0].trial.change}")
            try:
                trials = self._measurer.afresh([(tried.trial.change, tried.variants) for tried in chosen])
            except TrialError as error:
                trials = [Trial(chosen[0].trial.change, verdict="failed", objection=str(error))]
            for tried, trial in zip(chosen, trials, strict=False):
                tried.trial, tried.is_confirmed = trial, trial.accepted

    def result(self, out: Path | None, overwrite: bool) -> Tuning:
        winners = [tried for tried in self._winners() if tried.is_confirmed or self.is_interrupted]
        winners.sort(key=lambda tried: tried.trial.latency_ratio or 1)
        best = next(iter(winners), None)
        lossless = next((tried for tried in winners if not tried.trial.is_lossy), None)
        originals, notes = [judge.subject for judge in self._judges], list(self._notes(best))
        outs: dict[int, Path] = {}
        try:
            outs = _write(best.variants, out, overwrite) if best and out else {}
            if out and not outs:
                notes.append(f"{out} was not written, because no better model file was found.")
        except OSError as error:  # the figures took long to get, and still hold
            notes.append(f"{out} could not be written: {error}")
        if best and not out and any(c.make and not c.lines for v in best.variants for c in v.changes):
            notes.append("The best needs a changed model file; run this again with --out FILE to get it.")

        def finished(tried: _Tried) -> Trial:
            if not tried.trial.accepted:
                return tried.trial
            if not best:
                return replace(tried.trial, accepted=False, verdict="not confirmed")
            return replace(
                tried.trial, lines=lines_to_paste(originals, tried.variants, outs if tried is best else {})
            )

        return Tuning(
            tuple(subject.name for subject in originals),
            self._measurer.latency_ns,
            tuple(map(finished, self._tried)),
            finished(best) if best else None,
            finished(lossless) if lossless else None,
            tuple(map(str, outs.values())),
            self.is_interrupted,
            tuple(notes),
        )

    def _notes(self, best: _Tried | None) -> Iterator[str]:
        if self.is_interrupted:
            yield "Tuning was interrupted, so some changes were not tried."
        if best and not best.is_confirmed:
            yield "The best was not measured a second time."
        for judge in self._judges:
            yield from judge.subject.runner.notes(judge.subject)
            yield from judge.notes()
        for trial in (tried.trial for tried in self._tried if not (best or tried.trial.objection)):
            if (trial.cpu_ratio_high or 1) < _CPU_SAVING and (trial.call_latency_ratio or 1) < 1 / CLEAR_GAIN:
                yield f"To save CPU time only: {trial.change} takes {trial.cpu_ratio:.2f} times as much."


def _undoes(change: Change, variant: Variant, judge: Judge) -> bool:
    """Tell whether the change goes back to the original's settings, or reopens a choice that is made."""
    if variant.has(change.kind) and change.kind not in (BATCH, "threads") and not change.make:
        return True
    if change.make or not change.settings or variant.subject.runner is not judge.subject.runner:
        return False
    if change.kind == "threads":  # the original's count may be the engine's default, which no setting names
        return all(other.name != change.name for other in judge.subject.runner.changes(judge.subject))
    return all(judge.subject.settings.get(key) == value for key, value in change.settings.items())


def _has_loss(step: _Tried, offer: _Offer) -> bool:
    return any(change.is_lossy for at in offer.by_model for change in step.variants[at].changes)


def _adds_threads(offer: _Offer, base: _Tried) -> bool:
    return offer.change.kind == "threads" and any(
        change.settings["threads"] > (base.variants[at].subject.settings.get("threads") or 1)
        for at, change in offer.by_model.items()
    )


def _has_a_chance(alone: Trial, change: Change) -> bool:
    """Tell whether a change may yet gain beside others. What threads and batches give depends on the rest."""
    depends = change.kind in (BATCH, "threads") or change.runner is not None
    return not alone.objection and (depends or (alone.latency_ratio or 1) < _HOPELESS)


def _write(variants: Variants, out: Path, overwrite: bool) -> dict[int, Path]:
    """Write each model that has a new file. Several get their numbers after the name that was given.

    Which format wins is known only now, so a suffix that promises another one is corrected.
    """
    made = [at for at, variant in enumerate(variants) if any(change.make for change in variant.changes)]
    outs = {at: out.with_stem(f"{out.stem}-{n}") if made[1:] else out for n, at in enumerate(made, 1)}
    for at, path in outs.items():
        if is_misnamed(path, suffix := variants[at].subject.model.suffix):
            path = outs[at] = path.with_suffix(suffix)
        with written_atomically(path, overwrite=overwrite and path is out) as draft:
            shutil.copyfile(variants[at].subject.model, draft)
    return outs
