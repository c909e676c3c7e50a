"""What can go wrong between a model file and an answer, and an engine's words for it in one sentence."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from instrument import OptapError, UsageError

_ONNXRUNTIME_STATUS = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : ")
_FAILED_NODE = re.compile(
    r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message: ?"
)
_CPP_PLACE = re.compile(
    r"(?<!\S)\S*onnxruntime\S*\.(?:h|cc|cpp|cu):\d+ "
    r"(?:[^()]*::[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])? )?"
    r"(?:.{1,200}? was false\. (?=\S))?"
)
"""A source file, and with it the function and the condition that failed, if an explanation follows."""
# LiteRT puts nothing between two reports.
_BETWEEN_REPORTS = re.compile(r"(?=Node number \d)|(?:(?<=failed to prepare\.)|(?<=failed to invoke\.))")


class ModelError(OptapError, ValueError):
    """The model cannot be read, or holds something that no backend runs."""


class ModelSourceError(UsageError, TypeError):
    """What was given as a model is neither a path nor bytes."""


class InputError(OptapError, ValueError):
    """The inputs do not fit the model."""


class InferenceError(OptapError, RuntimeError):
    """A run failed. The session stays usable."""


class PlanError(OptapError, RuntimeError):
    """The model cannot be run in the way an observer needs. It is still served."""


class AccuracyError(OptapError):
    """A model was made, but its answers are too poor, so the output that was asked for is as it was."""

    def __init__(self, message: str, attempt: Path, outcome: Any = None) -> None:
        super().__init__(message)
        self.attempt = attempt
        """The file in which the best attempt is kept."""
        self.outcome = outcome
        """All that is known of that attempt."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.attempt, self.outcome)


class SessionClosedError(UsageError):
    def __init__(self, message: str = "this session is closed; open a new one") -> None:
        super().__init__(message)


def engine_message(error: BaseException) -> str:
    """Return the error's text on one line, with each report once and without C++ source locations."""
    text = _ONNXRUNTIME_STATUS.sub("", " ".join(str(error).split()))
    text = _FAILED_NODE.sub(lambda m: f"{m[1]} node {m[2]!r}: " if m[2] else f"{m[1]} node: ", text)
    reports = (report.strip(" .") for report in _BETWEEN_REPORTS.split(_CPP_PLACE.sub("", text)))
    return "; ".join(dict.fromkeys(filter(None, reports))) or type(error).__name__
