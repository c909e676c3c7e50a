"""A call's operators, for the sinks that show where its time went and not its every event."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from instrument import EventType, Step, Steps, own_times_ns

__all__ = ["operators_of"]

_OPERATOR, _KERNEL = EventType.OPERATOR_INVOKE_EVENT, EventType.DELEGATE_OPERATOR_INVOKE_EVENT


class Operators(NamedTuple):
    """The operators among some steps or, if there are none, the kernels. Each list has an item for each."""

    steps: Sequence[Step]
    positions: list[int]
    """Its position among all the steps."""
    layers: list[tuple[str, ...]]
    """Its layers from the outermost, less those that hold the whole model."""

    def durations_ns(self, times_ns: Sequence[int] | NDArray[Any]) -> NDArray[Any]:
        """Pick their durations from the starts and ends of all the steps, of one run or of a row for each."""
        times = np.asarray(times_ns, np.int64)
        return (times[..., 1::2] - times[..., ::2])[..., self.positions]

    def own_ns(self, durations_ns: NDArray[Any]) -> NDArray[Any]:
        """Return each one's time without that of the operators inside it."""
        return own_times_ns(durations_ns, [step.parent for step in self.steps])


def operators_of(steps: Steps) -> Operators:
    if Operators not in steps.cache:
        kept, positions = steps.filtered(int(_OPERATOR if steps.types & _OPERATOR else _KERNEL))
        layers = [step.operator.layer if step.operator else () for step in kept]
        shared = _shared_depth([layer for layer in layers if layer])
        steps.cache[Operators] = Operators(kept, positions, [layer[shared:] for layer in layers])
    operators: Operators = steps.cache[Operators]
    return operators


def _shared_depth(paths: list[tuple[str, ...]]) -> int:
    """Count the outer layers that all the paths lie in. If they are all alike, the innermost is spared."""
    depth = 0
    while len({path[depth] for path in paths if len(path) > depth}) == 1 and any(
        len(path) > depth + 1 for path in paths
    ):
        depth += 1
    return depth
