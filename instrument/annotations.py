"""What the program says about the request that it is serving: its attributes, and its OpenTelemetry span."""

from __future__ import annotations

import functools
import logging
import math
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from instrument.errors import raise_if_interruption

MAX_ATTRIBUTES = 16
MAX_NAME_LENGTH = 64
MAX_TEXT_LENGTH = 256
TRACING_MODULE = "opentelemetry.trace"

Value = str | int | float | bool
Context = tuple[Mapping[str, Value], str, str, int, str, Any]
"""The attributes, and the span's trace id, own id, flags and state; and the `Request`, if there is one.

Calls share it, so never change it.
"""

NO_CONTEXT: Context = {}, "", "", 0, "", None

# Each open block is a list of its attributes as given, the block around it, its Context once a call has
# needed that, and its request. So a block that nobody observes converts nothing.
CURRENT_BLOCK: ContextVar[list[Any]] = ContextVar("optap annotations", default=[{}, None, NO_CONTEXT, None])  # noqa: B039


class annotate:
    """Put these attributes on every run that starts inside a `with` block, on any bus.

    It holds for the calling thread or asyncio task, and for the tasks that it starts. An inner block adds to
    the outer one, and wins where names are the same; the value None takes an attribute away.

    No value is refused. Booleans and finite numbers stay as they are, and anything else becomes text. A run
    keeps the first 16 attributes, with names cut to 64 characters and text to 256.
    """

    __slots__ = ("_attributes",)

    def __init__(self, /, **attributes: object) -> None:
        self._attributes = attributes

    def __enter__(self) -> None:
        outer = CURRENT_BLOCK.get()
        CURRENT_BLOCK.set([self._attributes, outer, None, outer[3]])

    def enter(self, request: object) -> list[Any]:
        """Begin the block, and return it. With a `request`, the calls inside it belong to that."""
        outer = CURRENT_BLOCK.get()
        block = [self._attributes, outer, None, request or outer[3]]
        CURRENT_BLOCK.set(block)
        return block

    def __exit__(self, *exc_info: object) -> None:
        block = CURRENT_BLOCK.get()
        if block[0] is self._attributes:
            CURRENT_BLOCK.set(block[1])
            return
        # Generators may leave their blocks in any order, and in a context that never entered them.
        blocks = _blocks_from(block)
        for depth, (attributes, outer, *_) in enumerate(blocks):
            if attributes is self._attributes:
                for inner in reversed(blocks[:depth]):
                    own_request = inner[3] if inner[3] is not inner[1][3] else None
                    outer = [inner[0], outer, None, own_request or outer[3]]
                CURRENT_BLOCK.set(outer)
                break


def current_context() -> Context:
    """Return what holds for the calling thread or task."""
    block = CURRENT_BLOCK.get()
    context: Context = block[2] or _convert(block)
    if TRACING_MODULE in sys.modules:
        try:
            span = sys.modules[TRACING_MODULE].get_current_span().get_span_context()
            if trace_id := span.trace_id:
                state = span.trace_state.to_header() if span.trace_state else ""
                ids = f"{trace_id:032x}", f"{span.span_id:016x}"
                return context[0], *ids, int(span.trace_flags), state, context[5]
        except Exception as error:  # another thread may be in the middle of importing it
            raise_if_interruption(error)
    return context


def merged(outer: Context, inner: Context) -> Context:
    """Return `outer`, with what it lacks taken from `inner`."""
    added = [item for item in inner[0].items() if item[0] not in outer[0]]
    attributes = dict([*outer[0].items(), *added][:MAX_ATTRIBUTES]) if added else outer[0]
    return attributes, *(outer if outer[1] else inner)[1:5], outer[5]


def leave_requests() -> None:
    """Take the caller's open blocks out of their requests, and leave them their attributes."""
    for block in _blocks_from(CURRENT_BLOCK.get()):
        block[2:] = None, None


def _blocks_from(block: list[Any]) -> list[list[Any]]:
    """List this block and those around it, from the innermost outwards."""
    blocks = []
    while block[1] is not None:
        blocks.append(block)
        block = block[1]
    return blocks


def _convert(block: list[Any]) -> Context:
    given = block[0]
    if not given and (outer := block[1][2]):  # as for most requests
        context: Context = outer[0], "", "", 0, "", block[3]
        block[2] = context
        return context
    if block[1][1] is not None:
        given = {name: value for each in reversed(_blocks_from(block)) for name, value in each[0].items()}
    attributes: dict[str, Value] = {}
    for name, value in given.items():
        if value is not None:
            if len(attributes) == MAX_ATTRIBUTES:
                _warn_of_too_many()
                break
            attributes[bounded(name, MAX_NAME_LENGTH)] = _plain(value)
    context = block[2] = attributes, "", "", 0, "", block[3]
    return context


def _plain(value: Any) -> Value:
    try:
        if type(value) is not str:
            is_numpys = isinstance(value, getattr(sys.modules.get("numpy"), "generic", ()))
            value = value.item() if is_numpys else value
            kind = type(value)
            if (
                kind is bool
                or (kind is int and abs(value) < 2**63)
                or (kind is float and math.isfinite(value))
            ):
                return value  # type: ignore[no-any-return]
            value = value[: 4 * MAX_TEXT_LENGTH + 4].decode(errors="replace") if kind is bytes else str(value)
        return bounded(value, MAX_TEXT_LENGTH)
    except Exception as error:
        raise_if_interruption(error)
        return bounded(f"<{type(value).__name__}>", MAX_TEXT_LENGTH)


def bounded(text: str, length: int) -> str:
    """Return valid Unicode of at most that length. Text that was cut ends with an ellipsis."""
    text = text if len(text) <= length else text[: length - 1] + "…"
    return text if text.isascii() else text.encode(errors="replace").decode()


@functools.cache
def _warn_of_too_many() -> None:
    logging.getLogger("optap").warning(
        "a run keeps only its first %d attributes; give optap.annotate fewer", MAX_ATTRIBUTES
    )
