"""The buckets in which latencies are counted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SIGNIFICANT_BITS = 8


def rounded_ns(durations_ns: Sequence[int] | NDArray[Any]) -> NDArray[np.int64]:
    """Return the middle of each duration's bucket, which is within 0.4% of it."""
    durations = np.asarray(durations_ns, np.int64)
    shifts = np.maximum(np.frexp(durations)[1].astype(np.int64) - _SIGNIFICANT_BITS, 0)
    return (durations >> shifts << shifts) + (1 << shifts >> 1)  # type: ignore[no-any-return]
