"""The steps that make up one operator's work."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from runtime.model.graph import Operator


class Function(ABC):
    """One step of an operator's work."""

    @abstractmethod
    def run(self) -> None: ...

    def prepare(self) -> None:  # noqa: B027
        """Do any set-up. It is called once, before the first run."""


@dataclass(frozen=True)
class DynamicTensorContext:
    """An operator, and the function that sizes its tensors for the inputs that it is about to get."""

    operator: Operator
    shape_inferer: Callable[[Operator], None]


class FunctionSequence(Function):
    """Runs functions in order, after inferring shapes if that is enabled. Sequences nest."""

    def __init__(self, *functions: Function, context: DynamicTensorContext | None = None) -> None:
        self._functions = list(functions)
        self.context = context
        self.infers_shapes = False

    def run(self) -> None:
        if self.infers_shapes:
            self._infer_shapes()
        for function in self._functions:
            function.run()

    def prepare(self) -> None:
        for function in self._functions:
            function.prepare()

    def append(self, function: Function) -> None:
        self._functions.append(function)

    def iterate(self, visit: Callable[[Function], object]) -> None:
        for function in self._functions:
            visit(function)

    def wrap(self, wrapper: Callable[[Function], Function]) -> None:
        """Replace each function by `wrapper(function)`."""
        self._functions = [wrapper(function) for function in self._functions]

    def enable_dynamic_shape_inferer(self, enable: bool = True) -> None:
        """Turn shape inference on. Only `init_running` turns it off again."""
        self.infers_shapes = self.infers_shapes or enable

    def init_running(self) -> None:
        """Forget the previous run, in nested sequences too."""
        self.infers_shapes = False
        for function in self._functions:
            if isinstance(function, FunctionSequence):
                function.init_running()

    def _infer_shapes(self) -> None:
        if self.context is not None:
            self.context.shape_inferer(self.context.operator)
        for function in self._functions:
            if isinstance(function, FunctionSequence):
                function.enable_dynamic_shape_inferer()
