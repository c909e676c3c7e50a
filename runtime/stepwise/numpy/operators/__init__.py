"""The operators that the backend runs, by family."""

from runtime.stepwise.numpy.node import Implementation
from runtime.stepwise.numpy.operators import convolution, dense, elementwise, layout, reduction

IMPLEMENTATIONS: dict[str, Implementation] = {
    type: implementation
    for family in (convolution, dense, elementwise, layout, reduction)
    for type, implementation in family.IMPLEMENTATIONS.items()
}
