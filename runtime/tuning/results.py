"""What tuning found, and the lines that put it into a program."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from runtime.tuning.calling import BATCH, COPY, PADDING, Variant, calling_lines
from runtime.tuning.subject import Change, Subject
from sinks.text import printable

_IMPORTS = {
    r"\bnp\.": "import numpy as np",
    r"\bonnxruntime\.[A-Z]": "import onnxruntime",
    r"\boptap\.": "import optap",
    r"\btorch\.": "import torch",
    r"\bOpResolverType\.": "from ai_edge_litert.interpreter import OpResolverType",
}


@dataclass(frozen=True)
class Trial:
    """One change, or several together, against the original. A figure is None if it was not measured."""

    change: str
    accepted: bool = False
    """Whether it is clearly faster, and its answers hold."""
    verdict: str = ""
    """In a few words, why it was or was not accepted."""
    objection: str = ""
    """The error, if it failed, or the floor that its answers missed."""
    is_lossy: bool = False
    """Whether it alters the answers by more than rounding."""
    latency_ratio: float | None = None
    """The time for each input, new over old. Each `_low` and `_high` are a 95% interval."""
    latency_ratio_low: float | None = None
    latency_ratio_high: float | None = None
    cpu_ratio: float | None = None
    cpu_ratio_low: float | None = None
    cpu_ratio_high: float | None = None
    memory_ratio: float | None = None
    """The resident memory of a process that holds the models and the samples, new over old."""
    memory_ratio_low: float | None = None
    memory_ratio_high: float | None = None
    throughput_ratio: float | None = None
    batch: int = 1
    call_latency_ratio: float | None = None
    """The time of a whole call, new over old, which is what each input in a batch waits."""
    latency_ns: float | None = None
    call_latency_ns: float | None = None
    samples: int = 0
    """How many held-out samples its answers were checked on."""
    same_answers: float | None = None
    cosine: float | None = None
    sqnr_db: float | None = None
    lines: tuple[str, ...] = ()
    """What to paste. Only an accepted trial has them."""


@dataclass(frozen=True)
class Tuning:
    """The result of `tune`."""

    models: tuple[str, ...]
    latency_ns: float | None
    """The original's time for one call. That of several models is the mean over the program's calls."""
    trials: tuple[Trial, ...]
    best: Trial | None
    """The fastest that was accepted, measured afresh. It is None if nothing was gained."""
    best_lossless: Trial | None
    written: tuple[str, ...]
    """The model files that `out` asked for."""
    is_interrupted: bool
    notes: tuple[str, ...]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1, allow_nan=False)


def lines_to_paste(
    originals: Sequence[Subject], variants: Sequence[Variant], outs: Mapping[int, Path]
) -> tuple[str, ...]:
    """Return the lines for each model that is changed. `outs` say where each one's last file is written."""
    blocks = []
    for at, (original, variant) in enumerate(zip(originals, variants, strict=True)):
        lines = []
        if variant.changes and (original.place or len(originals) > 1):
            place = f", {original.runner.place_is} at {original.place}" if original.place else ""
            lines.append(printable(f"# {original.name}{place}"))
        blocks.append((*lines, *_model_lines(original, variant, outs.get(at))))
    lines = [line for block in dict.fromkeys(blocks) for line in block]  # one place may make several models
    code = "\n".join(line for line in lines if not line.startswith("#"))
    imports = [line for use, line in _IMPORTS.items() if re.search(use, code) and line not in lines]
    return (*imports, *lines)


def _model_lines(original: Subject, variant: Variant, out: Path | None) -> list[str]:
    calling = [change for change in variant.changes if change.kind in (PADDING, BATCH, COPY)]
    own = [change for change in variant.changes if change not in calling]
    last_made = next((change for change in reversed(own) if change.make), None)
    subject, pending, lines = original, [], []
    for change in own:
        source = path = subject.path
        if change.make:
            stem = re.sub(r"\W+", "-", f"{original.name} {change.name}")
            path = str(out) if out and change is last_made else stem + (change.suffix or subject.model.suffix)
            subject = replace(subject, model=Path(path))
        pending.append(_filled(change, source, path))
        subject = replace(subject, path=path, settings={**subject.settings, **change.settings})
        if change.runner:
            lines += subject.runner.lines(subject, pending)
            subject, pending = replace(subject, runner=change.runner), []
    if own:
        lines += subject.runner.lines(replace(subject, settings=variant.subject.settings), pending)
    return lines + [line for change in calling for line in calling_lines(original, change)]


def _filled(change: Change, source: str, path: str) -> Change:
    """Put the files' names in. In a comment they are words of a command, and elsewhere lie in a string."""

    def fill(line: str) -> str:
        for mark, name in (("{source}", source or "MODEL"), ("{model}", path)):
            escaped = name.encode("unicode_escape").decode().replace('"', r"\"").replace("'", r"\'")
            line = line.replace(mark, printable(shlex.quote(name)) if line.startswith("#") else escaped)
        return line

    return replace(change, lines=tuple(map(fill, change.lines)))
