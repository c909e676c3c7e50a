"""What a session reports about itself: its settings, and how preparing and each run went."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from instrument import Bus, EventType, Status
from instrument.events import SUBGRAPH_TAG, ModelInfo
from instrument.runs import Frame
from instrument.telemetry import TelemetrySource, telemetry_metric
from runtime.executors.package import Runner
from runtime.graph.model import Array
from runtime.preparation import Prepared

_STATUS = EventType.TELEMETRY_EVENT
_STATUS_BIT = int(_STATUS)
_SUCCESS, _FAILURE = (telemetry_metric(TelemetrySource.INTERPRETER, status) for status in Status)
_SOURCES = {"xnnpack": TelemetrySource.XNNPACK, "litert": TelemetrySource.INTERPRETER}


def run_and_report(runner: Runner, subgraph: int, inputs: Sequence[Array], frame: Frame) -> list[Array]:
    metric = _FAILURE
    try:
        outputs = runner.run(subgraph, inputs, frame)
        metric = _SUCCESS
        return outputs
    finally:
        if frame.mask & _STATUS_BIT:
            frame.bus.add_event(SUBGRAPH_TAG, _STATUS, metric, -1, subgraph)


def report_failed_prepare(bus: Bus, publisher: object) -> None:
    with bus._announcing(None, publisher):
        bus.add_event("Prepare", _STATUS, _FAILURE, -1)


def report_prepared(bus: Bus, publisher: object, prepared: Prepared) -> None:
    info: ModelInfo = prepared.runner.info
    models = [
        {
            "name": planner.model.name,
            "hash": planner.model.hash,
            "subgraphs": len(planner.model.subgraphs),
            "operators": sum(1 for _ in planner.model.operators()),
            "quantized_tensors": sum(
                bool(t.quantization) for s in planner.model.subgraphs for t in s.tensors
            ),
        }
        for planner in prepared.planners
    ]
    data: dict[str, Any] = {"source": TelemetrySource.INTERPRETER, **info.properties, "models": models}
    settings = [("Prepare", EventType.TELEMETRY_REPORT_SETTINGS, data)]
    placed = [name for planner in prepared.planners for name in planner.backend_names().values()]
    with bus._announcing(info, publisher):
        for backend in prepared.backends:
            source = _SOURCES.get(backend.name, TelemetrySource.CUSTOM_DELEGATE)
            data = {"source": source, "backend": backend.name, "operators": placed.count(backend.name)}
            settings.append(
                (
                    backend.name,
                    EventType.TELEMETRY_DELEGATE_REPORT_SETTINGS,
                    data | dict(backend.properties()),
                )
            )
            metric = telemetry_metric(source, Status.OK)
            bus.add_event("ModifyGraphWithDelegate", EventType.TELEMETRY_DELEGATE_EVENT, metric, -1)
        bus.add_event("Prepare", _STATUS, _SUCCESS, -1)
    bus._post_settings(info, publisher, settings)
