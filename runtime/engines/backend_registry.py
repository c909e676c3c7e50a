"""The backends that a session may choose from."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from instrument import UsageError
from runtime.config.keys import DEFAULT_BACKENDS, ONNXRUNTIME, suggestion
from runtime.config.settings import Config
from runtime.stepwise.backend import Backend, CustomBackend, CustomKernel

BackendFactory = Callable[[Config], Backend]

_BUILT_IN = {
    "xnnpack": (".litert.backend", "XnnpackBackend"),
    "litert": (".litert.backend", "LiteRtBackend"),
    "numpy": ("..stepwise.numpy.backend", "NumpyBackend"),
}
"""The module and the class of each. It is imported when a session first uses it."""


class BackendRegistry:
    """Starts with the built-in backends. Give it to any number of sessions; each reads it at prepare."""

    def __init__(self) -> None:
        self._factories: dict[str, BackendFactory] = {name: partial(_create, name) for name in _BUILT_IN}
        self._kernels: dict[str, CustomKernel] = {}

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._factories)

    def register(self, backend: type[Backend]) -> None:
        """Make it available under its `name`, for `Config.backends` to choose."""
        if not (isinstance(backend, type) and issubclass(backend, Backend) and hasattr(backend, "name")):
            raise UsageError(f"register takes a subclass of Backend that has a name, not {backend!r}")
        if backend.name.lower() in self._factories:
            raise UsageError(f"there is already a backend {backend.name!r}; deregister it first")
        self._factories[backend.name.lower()] = backend

    def deregister(self, name: str) -> None:
        """Sessions that are prepared keep using it."""
        del self._factories[self._known(name)]

    @contextmanager
    def scoped(self, backend: type[Backend]) -> Iterator[None]:
        self.register(backend)
        try:
            yield
        finally:
            self.deregister(backend.name)

    def register_kernel(self, operator_type: str, kernel: CustomKernel) -> None:
        """Run the custom operator of this name as `kernel(inputs, options)`, which returns its outputs.

        `inputs` are read-only arrays, and `options` the operator's raw bytes.
        """
        self._kernels[operator_type] = kernel

    def check(self, config: Config) -> None:
        """Refuse a backend's name that is not known here."""
        for name in self.preferred_names(config):
            self._known(name)

    def preferred_names(self, config: Config) -> list[str]:
        """The backends that operators may be placed on, best first. onnxruntime takes only whole files."""
        is_default = config.backends == DEFAULT_BACKENDS  # of which some may have been deregistered
        return [n for n in config.backends if n != ONNXRUNTIME and (n in self._factories or not is_default)]

    def create(self, name: str, config: Config) -> Backend:
        return self._factories[self._known(name)](config)

    def create_custom(self, config: Config) -> list[Backend]:
        """The backend of the registered kernels, if there are any."""
        return [CustomBackend(config, dict(self._kernels))] if self._kernels else []

    def _known(self, name: str) -> str:
        if name.lower() not in self._factories:
            raise UsageError(f"there is no backend {name!r}; {suggestion(name, self.names)}")
        return name.lower()


def _create(name: str, config: Config) -> Backend:
    module, class_name = _BUILT_IN[name]
    backend: Backend = getattr(importlib.import_module(module, __package__), class_name)(config)
    return backend
