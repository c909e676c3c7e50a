"""Lays buffers out in one allocation."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runtime.model.graph import Array

# A cache line. It also keeps vectorised loops from rounding differently according to where a buffer lies.
ALIGNMENT_BYTES = 64
_STEPS_PER_SPAN = 16


@dataclass(frozen=True)
class Block:
    """Memory that is needed from one step to another, both included."""

    size_bytes: int
    first_step: int
    last_step: int


def aligned_bytes(size_bytes: int) -> Array:
    """Return uninitialised memory that starts on an alignment boundary."""
    memory = np.empty(size_bytes + ALIGNMENT_BYTES, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT_BYTES
    return memory[start : start + size_bytes]


def allocate(blocks: Sequence[Block], memory_planner: str) -> tuple[list[Array], int]:
    """Return each block's memory, and the size in bytes of the arena that holds them all."""
    offsets = _bump(blocks) if memory_planner == "bump" else _first_fit(blocks)
    ends = [offset + block.size_bytes for offset, block in zip(offsets, blocks, strict=True)]
    arena = aligned_bytes(_round_up(max(ends, default=0)))
    return [arena[offset:end] for offset, end in zip(offsets, ends, strict=True)], arena.size


def _round_up(size_bytes: int) -> int:
    return size_bytes + -size_bytes % ALIGNMENT_BYTES


def _bump(blocks: Sequence[Block]) -> list[int]:
    offsets = [0]
    for block in blocks:
        offsets.append(offsets[-1] + _round_up(block.size_bytes))
    return offsets[:-1]


def _first_fit(blocks: Sequence[Block]) -> list[int]:
    """Place the blocks largest first, each in the lowest gap among those live at the same time."""
    offsets: dict[int, int] = {}
    placed_in: dict[int, list[int]] = defaultdict(list)  # by span of steps, so that the search stays local
    for index, block in sorted(enumerate(blocks), key=lambda entry: -entry[1].size_bytes):
        spans = range(block.first_step // _STEPS_PER_SPAN, block.last_step // _STEPS_PER_SPAN + 1)
        taken = {
            (offsets[i], blocks[i].size_bytes)
            for span in spans
            for i in placed_in[span]
            if blocks[i].first_step <= block.last_step and block.first_step <= blocks[i].last_step
        }
        offset = 0
        for start, size_bytes in sorted(taken):
            if offset + block.size_bytes <= start:
                break
            offset = max(offset, start + _round_up(size_bytes))
        offsets[index] = offset
        for span in spans:
            placed_in[span].append(index)
    return [offsets[index] for index in range(len(blocks))]
