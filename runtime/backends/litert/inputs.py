"""Where a kernel's interpreter reads its inputs."""

from __future__ import annotations

from collections.abc import Sequence

from runtime.backends.litert.context import Context
from runtime.graph.model import Array


class InputMemory:
    """The interpreter's own, which takes a copy, or that of the kernel before, which needs none."""

    def __init__(self, tensors: Sequence[int], views: Sequence[Array], context: Context | None) -> None:
        """`views` show the input `tensors` as allocated. Without a `context`, nothing can be borrowed."""
        self._tensors = tensors
        self._own = views
        self._in_use = list(views)
        self._context = context

    def load(self, inputs: Sequence[Array]) -> None:
        for position, own in enumerate(self._own):
            if inputs[position] is not self._in_use[position]:
                self._point(position, own)
                own[...] = inputs[position]

    def borrow(self, position: int, array: Array) -> bool:
        own = self._own[position]
        # Only LiteRT's own memory is aligned and padded as its kernels expect.
        is_litert = type(array.base) is type(own.base) and array.flags.c_contiguous
        is_alike = (array.shape, array.dtype) == (own.shape, own.dtype)
        return is_litert and is_alike and own.size > 0 and self._point(position, array)

    def give_back(self) -> None:
        """Call it before the interpreter allocates again."""
        for position, own in enumerate(self._own):
            self._point(position, own)

    def _point(self, position: int, array: Array) -> bool:
        old, context = self._in_use[position], self._context
        if old is not array and context and context.move_tensor(self._tensors[position], old, array):
            self._in_use[position] = array
        return self._in_use[position] is array
