"""From loaded models and settings to something that runs."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from instrument import Bus, EventType, ProfileObserver
from instrument.errors import UsageError
from runtime.backends.base import Backend
from runtime.backends.registry import BackendRegistry
from runtime.config.settings import Config
from runtime.engines.litert.engine import GraphPlanner, Planner
from runtime.engines.onnxruntime.engine import OnnxPlanner
from runtime.engines.onnxruntime.opener import NAME as ONNXRUNTIME
from runtime.errors import InferenceError, PlanError
from runtime.graph.model import Model
from runtime.graph.package import Package
from runtime.graph.random_inputs import random_inputs, takes_random_inputs
from runtime.planning.placement import Candidates, check_pins, find_candidates
from runtime.planning.plans import PROFILING
from runtime.serving.dispatcher import Dispatcher
from runtime.serving.dumps import exec_time_sink, stored_times
from runtime.serving.package import PackageExecutor, Runner
from runtime.serving.stateful_dispatcher import StatefulDispatcher
from sinks.exec_time import ExecTimes
from sinks.text import printable

_REHEARSED_RUNS = 9


@dataclass(frozen=True)
class Prepared:
    package: Package
    runner: Runner
    planners: Sequence[Planner]
    backends: Sequence[Backend]

    @property
    def is_stateful(self) -> bool:
        return any(planner.is_stateful for planner in self.planners)

    def close(self) -> None:
        for planner in self.planners:
            planner.close()


def prepare(
    package: Package, config: Config, registry: BackendRegistry, bus: Bus, *, profiles: bool
) -> Prepared:
    """With `profiles`, a ProfileObserver's runs try every backend."""
    check_pins(config, package.models)
    times = stored_times(config)
    names = registry.preferred_names(config)
    pins = {config.op_backend_all, *config.op_backend_types.values(), *config.op_backend_map.values()}
    if ONNXRUNTIME in pins and not all(model.onnx for model in package.models):
        raise UsageError(f"{ONNXRUNTIME} runs only ONNX models; pin operators to another backend")
    pinned = sorted(name for name in pins if name and name != ONNXRUNTIME)
    by_name = {name: registry.create(name, config) for name in dict.fromkeys([*names, *pinned])}
    preferred = [*registry.create_custom(config), *(by_name[name] for name in names)]
    planners: list[Planner] = []
    for model in package.models:
        if model.onnx:
            onnx_planner = OnnxPlanner(model, config, bus)
            by_name[ONNXRUNTIME] = onnx_planner.backend
            planners.append(onnx_planner)
            continue
        candidates = find_candidates(model, preferred, by_name, config, all=profiles or config.use_scheduler)
        planner = GraphPlanner(model, config, bus, candidates, tries_rivals=profiles)
        if config.use_scheduler:
            planner.schedule(times or _rehearsed_times(model, config, candidates))
        planners.append(planner)
    in_use = {name.lower() for planner in planners for name in planner.backend_names().values()}
    backends = [backend for name, backend in by_name.items() if name in in_use]
    if config.fp16 and (without := [backend.name for backend in backends if not backend.has_fp16]):
        warnings.warn(f"FP16_ENABLE has no effect on {', '.join(without)}", stacklevel=3)
    runners = [_runner(planner, position, backends) for position, planner in enumerate(planners)]
    if config.log:
        _log_placement(planners)
    return Prepared(
        package, runners[0] if package.is_plain else PackageExecutor(package, runners), planners, backends
    )


def _runner(planner: Planner, position: int, backends: Sequence[Backend]) -> Runner:
    config, model = planner.config, planner.model
    properties = {"threads": str(config.threads), "executor": config.executor, "position": str(position)}
    properties["backends"] = ";".join(backend.name for backend in backends)
    for backend in backends:
        properties.update(backend.properties())
    info = planner.bus.describe_model(model.name, model.hash, properties)
    return StatefulDispatcher(planner, info) if planner.is_stateful else Dispatcher(planner, info)


def _rehearsed_times(model: Model, config: Config, candidates: Candidates) -> ExecTimes:
    """With no times on file, measure them now on random inputs, out of every observer's hearing."""
    bus, sink = Bus(), exec_time_sink(None)
    planner = GraphPlanner(model, config, bus, candidates, tries_rivals=True)
    if takes_random_inputs(model):
        generator = np.random.default_rng(0)
        with suppress(InferenceError, PlanError), bus.attach(ProfileObserver(sink)):
            plan = planner.build(PROFILING)
            for index in model.entry_subgraphs * _REHEARSED_RUNS:
                with bus.run():
                    plan.run(index, random_inputs(model.subgraphs[index], generator), EventType.TRIAL_EVENT)
    planner.close()
    if not sink.times:
        warnings.warn(
            f"the scheduler has no times for {model.name}; run it with PROFILING_MODE first", stacklevel=4
        )
    return sink.times


def _log_placement(planners: Sequence[Planner]) -> None:
    for planner in planners:
        names = planner.backend_names()
        for subgraph, operator in planner.model.operators():
            where = names.get((subgraph.index, operator.index), "the runtime")
            line = f"{planner.model.name} {subgraph.index}:{operator.index} {operator.type} runs on {where}"
            print(f"optap: {printable(line)}", file=sys.stderr)
