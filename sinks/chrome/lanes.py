"""Spreads one thread's spans over tracks, since Perfetto drops a span that partly overlaps another."""

from __future__ import annotations

import bisect

_MAX_SPANS_KEPT = 4096


class _Lane:
    """The outermost spans placed so far, in time order."""

    def __init__(self) -> None:
        self.starts_ns: list[int] = []
        self.ends_ns: list[int] = []

    def is_free_from(self, start_ns: int) -> bool:
        return not self.ends_ns or self.ends_ns[-1] <= start_ns

    def take(self, start_ns: int, end_ns: int) -> bool:
        """Place the span if it encloses or follows every span here, and return whether it was placed."""
        starts_ns, ends_ns = self.starts_ns, self.ends_ns
        first_inside = bisect.bisect_left(starts_ns, start_ns)
        if ends_ns and (ends_ns[-1] > end_ns or (first_inside and ends_ns[first_inside - 1] > start_ns)):
            return False
        starts_ns[first_inside:], ends_ns[first_inside:] = [start_ns], [end_ns]
        if len(starts_ns) > _MAX_SPANS_KEPT:  # the older half becomes one span
            del starts_ns[1 : _MAX_SPANS_KEPT // 2], ends_ns[: _MAX_SPANS_KEPT // 2 - 1]
        return True


class Lanes:
    """Places spans, given in order of ending. Only asyncio tasks and added events need a second lane."""

    def __init__(self) -> None:
        self.tids: dict[int, int] = {}
        """The number of each lane's track in the trace."""
        self._lanes: list[_Lane] = []

    def first_free(self, start_ns: int) -> int:
        free = (i for i, lane in enumerate(self._lanes) if lane.is_free_from(start_ns))
        return next(free, len(self._lanes))

    def place(self, start_ns: int, end_ns: int, first: int) -> int:
        for index in range(first, len(self._lanes)):
            if self._lanes[index].take(start_ns, end_ns):
                return index
        self._lanes.append(_Lane())
        self._lanes[-1].take(start_ns, end_ns)
        return len(self._lanes) - 1
