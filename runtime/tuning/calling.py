"""The changes that suit every engine, because they lie in how it is called: padding, batches and strides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runtime.engines.inspection import kept_positions
from runtime.model.graph import Array
from runtime.tuning.subject import Change, Feeds, Subject

PADDING, BATCH, COPY = "padding", "batch", "copy"

_MOST_FILLED = 0.9
_SMALL_BATCH = 8


class Call(NamedTuple):
    feeds: Feeds
    positions: list[int]
    """Those of the samples that it holds, in the order of its rows."""


@dataclass(frozen=True)
class Variant:
    """A subject with some changes made."""

    subject: Subject
    changes: tuple[Change, ...] = ()

    @property
    def batch(self) -> int:
        return next((int(change.settings["size"]) for change in self.changes if change.kind == BATCH), 1)

    @property
    def is_exported(self) -> bool:
        """Whether another engine than the subject's own runs it."""
        return any(change.runner for change in self.changes)

    def has(self, kind: str) -> bool:
        return any(change.kind == kind for change in self.changes)

    def changed(self, change: Change, made: Path | None = None) -> Variant:
        """Add a change, in place of any other of its kind. `made` is the file that its `make` wrote."""
        subject = replace(self.subject, model=made or self.subject.model)
        if change.runner:
            subject = replace(subject, runner=change.runner, settings=change.settings)
        elif change.kind not in (PADDING, BATCH, COPY):
            subject = replace(subject, settings={**subject.settings, **change.settings})
        kept = (old for old in self.changes if old.kind != change.kind or old.make)
        return Variant(subject, (*kept, change))

    def calls(self, samples: Sequence[Feeds]) -> list[Call]:
        """Return the calls that answer these samples."""
        mask = mask_name(self.subject.samples) if self.has(PADDING) or self.batch > 1 else None
        if mask and self.has(PADDING):
            samples = [_resized(sample, mask, _length(sample[mask])) for sample in samples]
        calls = _batched(samples, self.batch, mask)
        if self.has(COPY):
            return calls
        orders = self.subject.axis_orders
        return [
            Call({name: _view(x, orders[name]) if name in orders else x for name, x in feeds.items()}, at)
            for feeds, at in calls
        ]


def calling_changes(subject: Subject, max_batch: int) -> Iterator[Change]:
    """Yield those that apply to the subject's inputs."""
    samples, mask = subject.samples, mask_name(subject.samples)
    if mask and subject.runner.is_resizable(subject, 1):
        used = sum(_length(sample[mask]) for sample in samples)
        if used < _MOST_FILLED * sum(sample[mask].shape[1] for sample in samples):
            yield Change("trimmed padding", PADDING)
    if all(map(_rows, samples)) and subject.runner.is_resizable(subject, 0):
        for size in sorted({min(_SMALL_BATCH, max_batch), max_batch} - {1}):
            yield Change(f"batches of {size}", BATCH, {"size": size})
    if subject.axis_orders:
        yield Change("contiguous inputs", COPY)


def calling_lines(original: Subject, change: Change) -> tuple[str, ...]:
    """Return the lines for one of these changes. The program's inputs keep their type after an export."""
    mask = mask_name(original.samples)
    if change.kind == BATCH:
        return _batching_lines(original, change.settings["size"], mask)
    if change.kind == PADDING and mask:
        return _trimming_lines(original.samples[0], mask)
    return (
        "# Do this once, where the data is stored. A copy before each call costs what it saves.",
        *(
            f"feeds[{name!r}] = {original.runner.contiguous.format(f'feeds[{name!r}]')}"
            for name in original.axis_orders
        ),
    )


def mask_name(samples: Sequence[Feeds]) -> str | None:
    """Return the input whose name says that it is a mask, and whose zeros are the padding in every sample."""
    for name in samples[0]:
        is_named = "mask" in name.lower() and "padding_mask" not in name.lower()
        if is_named and all(kept_positions(name, sample[name]) is not None for sample in samples):
            return name
    return None


def answers_by_sample(call: Call, outputs: Sequence[Array], samples: Sequence[Feeds]) -> list[list[Array]]:
    """Split a call's outputs into those of each sample in it."""
    if len(call.positions) == 1:
        return [list(outputs)]
    ends = np.cumsum([_rows(samples[position]) for position in call.positions])
    if any(output.shape[:1] != (ends[-1],) for output in outputs):
        raise ValueError("an output has no row for each input")
    return [list(parts) for parts in zip(*(np.split(x, ends[:-1]) for x in outputs), strict=True)]


def _rows(sample: Feeds) -> int:
    """Return the size of the first axis, or 0 if the inputs do not share one."""
    sizes = {len(x) if x.ndim else 0 for x in sample.values()}
    return sizes.pop() if len(sizes) == 1 else 0


def _length(mask: Array) -> int:
    return int(np.flatnonzero(mask.any(0))[-1]) + 1


def _padded_names(sample: Feeds, mask: str) -> list[str]:
    return [name for name, x in sample.items() if x.shape[:2] == sample[mask].shape]


def _resized(sample: Feeds, mask: str, length: int) -> Feeds:
    """Cut the inputs that lie along the mask to this length, or pad them to it with zeros."""
    resized = dict(sample)
    for name in _padded_names(sample, mask):
        x = sample[name][:, :length]
        resized[name] = np.zeros((len(x), length, *x.shape[2:]), x.dtype)
        resized[name][:, : x.shape[1]] = x
    return resized


def _batched(samples: Sequence[Feeds], size: int, mask: str | None) -> list[Call]:
    """With a mask, join samples of like length and pad them. Without one, join those of one shape."""
    if size == 1:
        return [Call(sample, [position]) for position, sample in enumerate(samples)]
    groups: dict[object, list[int]] = {}
    for position, sample in enumerate(samples):
        padded = _padded_names(sample, mask) if mask else ()
        shapes = tuple((name, x.shape[2 if name in padded else 1 :]) for name, x in sample.items())
        groups.setdefault(shapes, []).append(position)
    calls = []
    for group in groups.values():
        if mask:
            group.sort(key=lambda position: _length(samples[position][mask]))
        for start in range(0, len(group), size):
            positions = group[start : start + size]
            parts = [samples[position] for position in positions]
            if mask:
                width = max(part[mask].shape[1] for part in parts)
                parts = [_resized(part, mask, width) for part in parts]
            feeds = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            calls.append(Call(feeds, positions))
    return calls


def _view(x: Array, order: Sequence[int]) -> Array:
    """Return the values as a view with its axes in this order in memory, or with gaps if that is C's."""
    if len(order) != x.ndim:
        return x
    view = np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))
    return np.concatenate([x, x], -1)[..., : x.shape[-1]] if view.flags.c_contiguous else view


def _trimming_lines(sample: Feeds, mask: str) -> tuple[str, ...]:
    return (
        "# Before each call, cut the padding off. A tokenizer does the same with padding='longest'.",
        "def trimmed(feeds):",
        f"    length = 1 + max(at for at, used in enumerate(feeds[{mask!r}].any(0).tolist()) if used)",
        f"    padded = {_padded_names(sample, mask)!r}",
        "    return {name: x[:, :length] if name in padded else x for name, x in feeds.items()}",
    )


def _batching_lines(subject: Subject, size: int, mask: str | None) -> tuple[str, ...]:
    shapes = {tuple(x.shape[1:] for x in sample.values()) for sample in subject.samples}
    alike = "Pad them to one length first." if mask else "Give it inputs of one shape at a time."
    by_length = f"sorted(range(len(waiting)), key=lambda at: int(waiting[at][{mask!r}].sum()))"
    joined = f"{subject.runner.concatenate}([waiting[at][name] for at in chosen])"
    return (
        "# Make one call for each batch of the feeds that are waiting." + f" {alike}" * (len(shapes) > 1),
        *subject.runner.before_batch,
        "def batches(waiting):",
        f"    order = {by_length if mask else 'range(len(waiting))'}",
        f"    for start in range(0, len(order), {size}):",
        f"        chosen = order[start : start + {size}]",
        f"        yield chosen, {{name: {joined} for name in waiting[0]}}",
    )
