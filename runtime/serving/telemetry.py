"""What a session reports about itself: its settings, and how preparing went."""

from __future__ import annotations

from typing import Any

from instrument import Bus, EventType, Publisher, Status, TelemetrySource
from runtime.serving.preparation import Prepared

_INTERPRETER = TelemetrySource.INTERPRETER


def report_failed_prepare(bus: Bus, publisher: Publisher) -> None:
    with publisher.announcing():
        bus.add_event("Prepare", EventType.TELEMETRY_EVENT, _INTERPRETER.metric(Status.ERROR), -1)


def report_prepared(bus: Bus, publisher: Publisher, prepared: Prepared) -> None:
    models = [{"name": model.name, "hash": model.hash, **model.facts} for model in prepared.descriptions]
    data: dict[str, Any] = {"source": _INTERPRETER, **prepared.runner.info.properties, "models": models}
    settings = [("Prepare", EventType.TELEMETRY_REPORT_SETTINGS, data)]
    with publisher.announcing():
        for name, properties, _, source, _ in prepared.backends:
            operators = sum(op.backend == name for model in prepared.descriptions for op in model.operators)
            data = {"source": source, "backend": name, "operators": operators, **properties}
            settings.append((name, EventType.TELEMETRY_DELEGATE_REPORT_SETTINGS, data))
            metric = source.metric(Status.OK)
            bus.add_event("ModifyGraphWithDelegate", EventType.TELEMETRY_DELEGATE_EVENT, metric, -1)
        bus.add_event("Prepare", EventType.TELEMETRY_EVENT, _INTERPRETER.metric(Status.OK), -1)
    publisher.announce(settings)
