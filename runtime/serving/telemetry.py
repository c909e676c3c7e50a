"""What a session reports about itself: its settings, and how preparing went."""

from __future__ import annotations

from typing import Any

from instrument import EventType, Status
from instrument.core.publisher import Publisher
from instrument.telemetry import TelemetrySource, telemetry_metric
from runtime.serving.preparation import Prepared

_STATUS = EventType.TELEMETRY_EVENT
_SUCCESS, _FAILURE = (telemetry_metric(TelemetrySource.INTERPRETER, status) for status in Status)
_SOURCES = {"xnnpack": TelemetrySource.XNNPACK, "litert": TelemetrySource.INTERPRETER}


def report_failed_prepare(publisher: Publisher) -> None:
    with publisher.announcing(None):
        publisher.bus.add_event("Prepare", _STATUS, _FAILURE, -1)


def report_prepared(publisher: Publisher, prepared: Prepared) -> None:
    bus, info = publisher.bus, prepared.runner.info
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
    with publisher.announcing(info):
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
    publisher.post_settings(info, settings)
