"""Turns the profile of a run into steps and times."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from instrument import Step, Steps
from runtime.engines.onnxruntime.dataflow import Dataflow
from runtime.engines.onnxruntime.mapping import KernelMap
from runtime.engines.onnxruntime.naming import steps_of
from runtime.engines.onnxruntime.profile import Call, Kernel, Profile
from runtime.engines.onnxruntime.work import Work
from runtime.graph.model import OnnxModel

_KEPT_LAYOUTS = 64
_KEPT_STEPS = 30_000
_KEPT_MAPS = 1024
_NO_STEPS = Steps(())


class _Layout(NamedTuple):
    steps: Steps
    picks: list[int]
    """For each step's start and end, its place among the profile's starts followed by its ends."""


class ProfileReader:
    """Reads the profiles of one session of this model. Any number of threads may use it."""

    def __init__(self, model: OnnxModel | None) -> None:
        """Without a model, every kernel stays unmapped."""
        self._flows = [Dataflow(model, subgraph) for subgraph in model.subgraphs] if model else []
        self._layouts: dict[Hashable, _Layout] = {}
        self._maps: dict[Hashable, list[list[Step]]] = {}

    def read(self, content: bytes, start_ns: int, *, is_whole: bool = True) -> tuple[Steps, list[int]]:
        """Return the steps and times of a run that was started at `start_ns`, or none if the text is damaged.

        Runs with the same kernels and shapes get the same Steps. Pass `is_whole=False` if the run failed.
        """
        try:
            profile = Profile(content)
            # Two branches of an If may give different nodes the same name.
            key = profile.layout, is_whole, len(self._flows) > 1 and profile.identities()
            layout = self._layouts.get(key) or self._keep(key, self._layout_of(profile, is_whole))
        except (ValueError, LookupError):
            return _NO_STEPS, []
        # The profile's clock starts inside the call, so these times are a little early and never late.
        starts_ns = [start_ns + 1000 * start_us for start_us in profile.starts_us]
        times_ns = starts_ns + [
            at + 1000 * us for at, us in zip(starts_ns, profile.durations_us, strict=True)
        ]
        return layout.steps, list(map(times_ns.__getitem__, layout.picks))

    def _keep(self, key: Hashable, layout: _Layout) -> _Layout:
        """Forget the oldest layouts to make room. Of two threads that bring the same one, the first wins."""
        kept = self._layouts.copy()
        count, steps = len(kept), len(layout.steps) + sum(len(old.steps) for old in kept.values())
        for old_key, old in kept.items():
            if old_key != key and (count >= _KEPT_LAYOUTS or steps > _KEPT_STEPS):
                self._layouts.pop(old_key, None)
                count, steps = count - 1, steps - len(old.steps)
        return self._layouts.setdefault(key, layout)

    def _layout_of(self, profile: Profile, is_whole: bool) -> _Layout:
        steps, picks, count = list[Step](), list[int](), len(profile.starts_us)
        shaped: dict[Hashable, Step] = {}  # the turns of a loop share their OperatorInfos

        def add(calls: Sequence[Call], graphs: tuple[int, ...], parent: int) -> None:
            named = self._named(tuple(call.kernel for call in calls), graphs, is_whole)
            for call, (step, *merged) in zip(calls, named, strict=True):
                key = step, call.input_shapes, call.output_shapes
                if key not in shaped:
                    shaped[key] = self._with_shapes(step, call)
                place, end = len(steps), count + call.position
                steps.append(shaped[key]._replace(parent=parent))
                picks.extend((call.position, end))
                for body in call.bodies:
                    add(body, self._graphs_inside(step), place)
                steps.extend(other._replace(parent=parent) for other in merged)
                picks.extend([end, end] * len(merged))

        add(profile.calls(), (0,) if self._flows else (), -1)
        return _Layout(Steps(steps), picks)

    def _graphs_inside(self, step: Step) -> tuple[int, ...]:
        return (
            tuple(self._flows[step.subgraph].operators[step.index].called_subgraphs)
            if step.index >= 0
            else ()
        )

    def _named(
        self, kernels: tuple[Kernel, ...], graphs: tuple[int, ...], is_whole: bool
    ) -> list[list[Step]]:
        """Return the steps of each kernel of one run of one of these graphs."""
        if (named := self._maps.get(key := (kernels, graphs, is_whole))) is None:
            maps = {graph: KernelMap(self._flows[graph], kernels, is_whole=is_whole) for graph in graphs}
            if (graph := self._graph_that_ran(maps, is_whole)) is None:
                named = steps_of(kernels, [None] * len(kernels), None)
            else:
                named = steps_of(kernels, maps[graph].roles, self._flows[graph].subgraph)
            if len(self._maps) >= _KEPT_MAPS:
                self._maps.clear()
            self._maps[key] = named
        return named

    def _graph_that_ran(self, maps: dict[int, KernelMap], is_whole: bool) -> int | None:
        """The profile does not name the branch of an If. Return the one that alone fits best, if any does."""
        if len(maps) == 1:
            return next(iter(maps))
        faults = {}
        for graph, found in maps.items():
            flow = self._flows[graph]
            served = {node for role in found.roles if role for node in (role.node, *role.merged)}
            idle = [
                i for i in flow.varying_inputs if i not in served and flow.operators[i].type != "Identity"
            ]
            if not found.is_contradicted:
                faults[graph] = found.roles.count(None), is_whole and bool(idle)
        best = [graph for graph, fault in faults.items() if fault == min(faults.values())]
        return best[0] if len(best) == 1 else None

    def _with_shapes(self, step: Step, call: Call) -> Step:
        """The profile leaves out weights that a kernel has packed for itself, so those come from the file."""
        assert step.operator is not None
        inputs, size_bytes = list(call.input_shapes), call.size_bytes
        for place, tensor in self._flows[step.subgraph].matrices(step.index) if step.index >= 0 else ():
            if tensor.size_bytes > call.weights_bytes and tensor.shape not in call.input_shapes[place:]:
                inputs.insert(place, tensor.shape)
                size_bytes += tensor.size_bytes
        subgraph = self._flows[step.subgraph].subgraph if step.index >= 0 else None
        work = Work(call.kernel.type, call.kernel.name, subgraph, step.index)
        info = replace(
            step.operator,
            input_shapes=tuple(inputs),
            output_shapes=call.output_shapes,
            size_bytes=size_bytes,
            dtype=work.dtype(*call.element_types),
            multiply_adds=work.multiply_adds(call.input_shapes, call.output_shapes),
            memory_bytes=call.output_bytes,
        )
        return step._replace(operator=info)
