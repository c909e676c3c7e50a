"""Shortens long names so that they can still be told apart."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import zip_longest

__all__ = ["shortened"]

_GAP = "…"
_WORD = re.compile(r"\d{1,20}[\W_]?|[^\W\d_]{1,12}[\W_]?|.", re.DOTALL)
_MAX_ROUNDS = 8


def shortened(names: Iterable[str], width: int) -> dict[str, str]:
    """Map each name to at most `width` characters, with "…" where words are left out.

    A name keeps the words in which it differs from names that would look the same, and then as much of its
    end as fits. Numbers are kept or left out whole.
    """
    short = {name: name for name in names}
    words = {name: _WORD.findall(name) for name in short if len(name) > width}
    needed: dict[str, list[int]] = {name: [] for name in words}
    unsettled = list(words)
    for _ in range(_MAX_ROUNDS):
        short |= {name: _fitted(words[name], needed[name], width) for name in unsettled}
        alike = defaultdict(list)
        for name in words:
            alike[short[name]].append(name)
        unsettled = []
        for group in (group for group in alike.values() if len(group) > 1):
            columns = zip_longest(*(words[name] for name in group))
            first_difference = next(at for at, found in enumerate(columns) if len(set(found)) > 1)
            for name in group:
                needed[name].append(min(first_difference, len(words[name]) - 1))
            unsettled += group
    return short


def _fitted(words: list[str], needed: list[int], width: int) -> str:
    kept: set[int] = set()

    def keep(at: int) -> bool:
        if fits := len(_joined(words, kept | {at})) <= width:
            kept.add(at)
        return fits

    for at in needed:
        keep(at)
    keep(len(words) - 1)
    for at in needed:
        if at and words[at][0].isdigit():  # a number means little without the word before it
            keep(at - 1)
    essential, start = set(kept), len(words)
    while start and keep(start - 1):
        start -= 1
    # The end reads best from the start of a part of the path, unless that gives up much of the room.
    for at in range(start, len(words)) if start else ():
        if len("".join(words[start:at])) > width // 2:
            break
        if words[at - 1].endswith(("/", ";")):
            kept.difference_update(set(range(start, at)) - essential)
            break
    return _joined(words, kept)


def _joined(words: list[str], kept: set[int]) -> str:
    text, following = "", 0
    for at in sorted(kept):
        text += _GAP * (at > following) + words[at]
        following = at + 1
    return text + _GAP * (following < len(words))
