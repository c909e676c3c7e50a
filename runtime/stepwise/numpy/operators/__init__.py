"""The operators that the backend runs, by family."""

from collections.abc import Mapping
from types import MappingProxyType

from runtime.stepwise.numpy.node import Implementation
from runtime.stepwise.numpy.operators import convolution, dense, elementwise, layout, reduction

IMPLEMENTATIONS: Mapping[str, Implementation] = MappingProxyType(
    {
        **convolution.IMPLEMENTATIONS,
        **dense.IMPLEMENTATIONS,
        **elementwise.IMPLEMENTATIONS,
        **layout.IMPLEMENTATIONS,
        **reduction.IMPLEMENTATIONS,
    }
)
