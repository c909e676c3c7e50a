"""A generation's span and metrics, under the `gen_ai` names of OpenTelemetry's semantic conventions."""

from __future__ import annotations

from typing import Any

from opentelemetry import metrics

from instrument import Request, Status

_OPERATION = "text_completion"
# The buckets are those that the conventions advise.
_DURATION_BUCKETS_S = [0.01 * 2**power for power in range(14)]
_TOKEN_BUCKETS_S = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5]
_FIRST_TOKEN_BUCKETS_S = [
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0,
]  # fmt: skip
_USAGE_BUCKETS = [4.0**power for power in range(14)]


class GenerationMetrics:
    """Without a meter provider of the application's, its histograms do nothing. One may be set later."""

    def __init__(self, provider: metrics.MeterProvider | None) -> None:
        meter = metrics.get_meter("optap", meter_provider=provider)

        def histogram(name: str, unit: str, about: str, buckets: list[float]) -> metrics.Histogram:
            try:
                return meter.create_histogram(name, unit, about, explicit_bucket_boundaries_advisory=buckets)
            except TypeError:  # before version 1.30, only the application can choose buckets
                return meter.create_histogram(name, unit, about)

        self._duration = histogram(
            "gen_ai.server.request.duration", "s", "The time of a whole generation", _DURATION_BUCKETS_S
        )
        self._first_token = histogram(
            "gen_ai.server.time_to_first_token", "s", "The time to the first token", _FIRST_TOKEN_BUCKETS_S
        )
        self._token = histogram(
            "gen_ai.server.time_per_output_token", "s", "The time of each later token", _TOKEN_BUCKETS_S
        )
        self._usage = histogram("gen_ai.client.token.usage", "{token}", "The tokens used", _USAGE_BUCKETS)

    def record(self, request: Request) -> None:
        labels = _labels(request)
        self._duration.record(request.duration_ns / 1e9, labels)
        if request.status == Status.OK:
            for kind, tokens in _usage(request).items():
                self._usage.record(tokens, labels | {"gen_ai.token.type": kind})
            if request.first_token_ns is not None:
                self._first_token.record(request.first_token_ns / 1e9, labels)
            if request.decode_ns and request.output_tokens and request.output_tokens > 1:
                self._token.record(request.decode_ns / 1e9 / (request.output_tokens - 1), labels)


def span_name(request: Request) -> str:
    return f"{_OPERATION} {request.model_name}"


def span_attributes(request: Request) -> dict[str, Any]:
    """Return all that is known of a generation so far."""
    own = {f"optap.{name}": getattr(request, name) for name in ("first_token_ns", "decode_ns", "batch_size")}
    known = {name: value for name, value in own.items() if value is not None}
    usage = {f"gen_ai.usage.{kind}_tokens": tokens for kind, tokens in _usage(request).items()}
    return {**request.attributes, **_labels(request), **usage, **known}


def _labels(request: Request) -> dict[str, str]:
    labels = {
        "gen_ai.operation.name": _OPERATION,
        "gen_ai.provider.name": "transformers",
        "gen_ai.request.model": str(request.model_name),
    }
    return labels | ({"error.type": "_OTHER"} if request.status == Status.ERROR else {})


def _usage(request: Request) -> dict[str, int]:
    """Count the tokens of the whole batch."""
    lengths = {"input": request.prompt_tokens, "output": request.output_tokens}
    return {kind: each * (request.batch_size or 1) for kind, each in lengths.items() if each is not None}
