"""What observing adds to a call, from pairs of an observed call and a control call that ran close to it.

Both calls of a pair meet the same load and the same kind of input, so neither drift nor a change of traffic
looks like a cost. The result is the median of the pairs' ratios, which stalls do not move.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from typing import Generic, TypeVar

import numpy as np

from sinks.analysis.runs import Numbers, scrambled
from sinks.arrow.catalog import Row

_Key = TypeVar("_Key")

_STEPS_PER_E = 2000  # ratios are counted in steps of 0.05%
_NEIGHBOURS = 16
_MAX_DISTANCE_CALLS = 64
_MAX_PAIRS_AT_ONCE = 500
_MIN_PAIRS = 10
_Z_95 = 1.96


class CostPairs(Generic[_Key]):
    """For each key, how often each ratio occurred."""

    def __init__(self) -> None:
        self._ratios: dict[_Key, Counter[int]] = defaultdict(Counter)

    def add(self, key: _Key, start_ns: Numbers, duration_ns: Numbers, is_observed: Numbers) -> None:
        """Take in like calls of one process, in the order that they ran. No call is in two pairs."""
        rare, common = sorted((np.flatnonzero(is_observed), np.flatnonzero(~is_observed)), key=len)
        if not rare.size:
            return
        # In the order of their lots, so that of two calls that draw one partner the earlier is not preferred.
        lots = scrambled(start_ns[rare])
        drawn = np.argsort(lots)[:_MAX_PAIRS_AT_ONCE]
        # The very next call would not do, since the first one after a change is slower than the rest.
        rare, offsets = rare[drawn], lots[drawn] % (2 * _NEIGHBOURS) - _NEIGHBOURS
        partners = common[np.clip(np.searchsorted(common, rare) + offsets, 0, len(common) - 1)]
        is_near = np.abs(partners - rare) <= _MAX_DISTANCE_CALLS
        partners, firsts = np.unique(partners[is_near], return_index=True)
        own_ns, partner_ns = (np.maximum(duration_ns[rows], 1) for rows in (rare[is_near][firsts], partners))
        ratios = own_ns / partner_ns if is_observed[rare[0]] else partner_ns / own_ns
        self._ratios[key].update(np.rint(np.log(ratios) * _STEPS_PER_E).astype(np.int64).tolist())

    def merge(self, other: CostPairs[_Key]) -> None:
        for key, ratios in other._ratios.items():
            self._ratios[key].update(ratios)

    def columns(self, key: _Key, model: Row) -> Row:
        """Return the cost, its 95% interval and a sentence. `model` has the counts of the model's calls."""
        name, ratios = model["name"], self._ratios[key]
        if not model["observed_calls"]:
            return {"cost_text": f"No call of {name} was observed in detail."}
        if not model["control_calls"]:
            return {"cost_text": f"There are no control calls of {name} to tell what observing cost."}
        if (pairs := ratios.total()) < _MIN_PAIRS:
            return {"cost_text": f"The log cannot tell what observing {name} cost: too few calls compare."}
        steps = sorted(ratios)
        margin = math.ceil(_Z_95 * math.sqrt(pairs) / 2)  # in ranks, as for the median of any distribution
        ranks = (pairs - 1) // 2 - margin, pairs // 2, pairs // 2 + margin
        places = np.searchsorted(np.cumsum([ratios[step] for step in steps]), ranks, side="right")
        low, cost, high = (math.expm1(steps[at] / _STEPS_PER_E) for at in places)
        interval = f"{low:+.1%} to {high:+.1%}"
        if low > 0:
            share = model["observed_calls"] / model["calls"]
            text = (
                f"Observing adds {cost:.1%} ({interval}) to an observed call of {name}, and {share:.1%} "
                f"were observed: about {cost * share:.1%} in all, beside each call's row."
            )
        else:
            text = f"The log cannot tell the cost of observing {name} from chance ({interval} of a call)."
        return {"cost": cost, "cost_low": low, "cost_high": high, "cost_text": text}
