"""Reads the text of one run's profile."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from runtime.graph.model import Shape

# Parsing all the JSON takes several times as long as these do, and a node's name may make it invalid.
# Each starts with a letter that is rare in the text, which makes the search quick.
_HEAD = re.compile(rb'dur" :(\d+),"ts" :(\d+),"ph" : "X","name" :"([^"]*)')
_SHAPES = re.compile(rb'hape" : (?:(?<=input_type_shape" : )((?:.\{[^}]*\})*)|((?:.\{[^}]*\})*))')
_IDENTITIES = re.compile(rb'op_name" : ("[^"]*)'), re.compile(rb'x" : ("\d+)')
_EVENT = re.compile(
    rb'"cat" : "(\w+)","pid" :\d+,"tid" :(\d+),"dur" :\d+,"ts" :(\d+),"ph" : "X",'
    rb'"name" :"((?s:.*?))","args" : (\{.*\})\}'
)
_SIZED_PARTS = "activation", "parameter", "output"
_KERNEL_SUFFIX = b"_kernel_time"
_GRAPH_RUN = b"SequentialExecutor::Execute"


class Kernel(NamedTuple):
    """A node of the graph that onnxruntime has optimised."""

    name: str
    type: str
    node_index: int
    """Counts the file's nodes of its graph, without the constants, and then those that onnxruntime made."""
    provider: str


class Call(NamedTuple):
    """One execution of a kernel."""

    kernel: Kernel
    position: int
    """The place of its times in the profile."""
    input_shapes: tuple[Shape, ...]
    output_shapes: tuple[Shape, ...]
    size_bytes: int
    weights_bytes: int
    """The part of `size_bytes` that is constant inputs."""
    output_bytes: int
    element_types: tuple[list[str], list[str]]
    """Those of its inputs and of its outputs, by onnxruntime's names."""
    bodies: list[list[Call]]
    """For If, Loop and Scan, the calls of each run of a graph inside it."""


class Profile:
    """Making one reads only the times and the `layout`. It raises ValueError if the text is cut short."""

    def __init__(self, content: bytes) -> None:
        if not content[-8:].rstrip().endswith(b"\n]"):
            raise ValueError("the profile is incomplete")
        self._content = content
        durations_us, starts_us, names = zip(*_HEAD.findall(content), strict=True)
        self.starts_us, self.durations_us = list(map(int, starts_us)), list(map(int, durations_us))
        # An event lists its inputs and its outputs in either order, so they go into separate columns.
        shapes = map(b"".join, zip(*_SHAPES.findall(content), strict=True))
        self.layout: Hashable = b"\0".join(names), *shapes
        """It is equal for two runs of a session whose kernels have the same names and shapes."""

    def identities(self) -> Hashable:
        """Return what is equal for two runs whose kernels also have the same types and numbers."""
        return tuple(b"".join(pattern.findall(self._content)) for pattern in _IDENTITIES)

    def calls(self) -> list[Call]:
        """Return the calls of the outermost graph, in the order that they began."""
        # An event is written when it ends, so what it encloses is just before it among those of its thread.
        calls: dict[bytes, list[Call]] = defaultdict(list)
        bodies: dict[bytes, list[list[Call]]] = defaultdict(list)
        body_starts_us: dict[bytes, list[int]] = defaultdict(list)
        for position, event in enumerate(_EVENT.finditer(self._content)):
            category, thread, start, name, arguments = event.groups()
            start_us, inside = int(start), list[Any]()
            if name == _GRAPH_RUN:
                while calls[thread] and self.starts_us[calls[thread][-1].position] >= start_us:
                    inside.append(calls[thread].pop())
                bodies[thread].append(inside[::-1])
                body_starts_us[thread].append(start_us)
            elif category == b"Node" and name.endswith(_KERNEL_SUFFIX):
                while bodies[thread] and body_starts_us[thread][-1] >= start_us:
                    inside.append(bodies[thread].pop())
                    body_starts_us[thread].pop()
                calls[thread].append(_call(name, json.loads(arguments), position, inside[::-1]))
        groups = [*calls.values(), *(body for unclaimed in bodies.values() for body in unclaimed)]
        return sorted((call for group in groups for call in group), key=lambda c: self.starts_us[c.position])


def _call(raw_name: bytes, arguments: dict[str, Any], position: int, bodies: list[list[Call]]) -> Call:
    name = raw_name.removesuffix(_KERNEL_SUFFIX).decode(errors="replace")
    if "\\" in name:
        with suppress(ValueError):
            name = json.loads(f'"{name}"')
    sides = [arguments.get(key, ()) for key in ("input_type_shape", "output_type_shape")]
    inputs, outputs = (tuple(tuple(shape) for typed in side for shape in typed.values()) for side in sides)
    input_types, output_types = ([name for typed in side for name in typed] for side in sides)
    activations, weights, results = (int(arguments.get(f"{part}_size", 0)) for part in _SIZED_PARTS)
    kernel = Kernel(name, arguments["op_name"], int(arguments["node_index"]), arguments["provider"])
    sizes_bytes = activations + weights + results, weights, results
    return Call(kernel, position, inputs, outputs, *sizes_bytes, (input_types, output_types), bodies)
