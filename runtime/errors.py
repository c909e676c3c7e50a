"""What can go wrong between a model file and an answer."""

from instrument import OptapError, UsageError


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


class SessionClosedError(UsageError):
    def __init__(self, message: str = "this session is closed; open a new one") -> None:
        super().__init__(message)
