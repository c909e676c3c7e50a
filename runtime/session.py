"""The façade: open a model, run it, attach observers."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from time import perf_counter_ns
from typing import Any, Self

from instrument import Bus, Observer, Sampler, Subscription
from instrument.errors import UsageError
from instrument.events import ModelInfo
from instrument.sampling import StopRule
from instrument.subscription import EndReason
from runtime.backends.litert.backend import LiteRtBackend, XnnpackBackend
from runtime.config import Config
from runtime.errors import InputError, PlanError
from runtime.formats.loading import ModelSource, load_model
from runtime.graph.model import Array, Model
from runtime.planning.dispatcher import Dispatcher, StatefulDispatcher
from runtime.planning.planner import Planner
from runtime.signature import Signature, TensorSpec, signatures_of


class Session:
    """A model, from a path or from bytes, ready to serve any number of threads.

    Sessions that are given the same `bus` share its observers. As a context manager it closes on exit.
    """

    def __init__(self, model: ModelSource, config: Config | None = None, *, bus: Bus | None = None) -> None:
        self.config = config or Config()
        self.bus = bus or Bus()
        self._model: Model | None = load_model(model)
        self._signatures = signatures_of(self._model)
        self._lock = threading.RLock()
        self._dispatcher: Dispatcher | None = None
        self._info: ModelInfo | None = None
        self._publisher = object()  # not the session itself, which the bus would keep alive

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """What `run` takes by default, in order."""
        return self._signatures[None].inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """What `run` returns by default, in order."""
        return self._signatures[None].outputs

    @property
    def signatures(self) -> Mapping[str, Signature]:
        """The model's named entry points, each with its `inputs` and `outputs`."""
        return {key: signature for key, signature in self._signatures.items() if key is not None}

    def signature(self, key: str | None = None) -> Signature:
        """The entry point with this name, or the default one."""
        if key not in self._signatures:
            raise InputError(
                f"there is no signature {key!r}; the model has {list(self.signatures) or 'none'}"
            )
        return self._signatures[key]

    def prepare(self) -> None:
        """Build the engine now, which the first run would otherwise do."""
        self._prepared()

    def run(self, *inputs: Any, signature: str | None = None) -> list[Array]:
        """Run on arrays by position, or on one mapping by name. The caller owns the outputs."""
        dispatcher = self._dispatcher or self._prepared()
        entry = self._signatures.get(signature) or self.signature(signature)
        arrays = entry.check(inputs)
        if self.bus.idle:
            return dispatcher.run(entry.subgraph, arrays)
        if (latencies_ns := self.bus._skip(self._info, self._publisher)) is not None:
            start_ns = perf_counter_ns()
            outputs = dispatcher.run(entry.subgraph, arrays)
            latencies_ns.append(perf_counter_ns() - start_ns)
            return outputs
        if scope := self.bus._run_if_heard(self._info, self._publisher):
            with scope as frame:
                return dispatcher.run(entry.subgraph, arrays, frame)
        start_ns = perf_counter_ns()
        outputs = dispatcher.run(entry.subgraph, arrays)
        self.bus._passed(self._info, self._publisher, perf_counter_ns() - start_ns)
        return outputs

    def attach(
        self,
        observer: Observer,
        *,
        sample: Sampler | None = None,
        until: StopRule | Sequence[StopRule] | None = None,
    ) -> Subscription:
        """As `Bus.attach`, but deaf to other sessions on the bus, and ended by `close`.

        The plan that the observer needs is built here, off the serving path. If that cannot be done, the
        subscription comes back ended, with its `error`.
        """
        with self._lock:
            self._open_model()
            dispatcher = self._dispatcher
        error = (
            _build_plan_for(dispatcher, observer) if dispatcher and isinstance(observer, Observer) else None
        )
        subscription = self.bus.attach(observer, sample=sample, until=until, publisher=self._publisher)
        if error:
            subscription.fail(error)
        elif self._model is None:  # closed meanwhile
            subscription.detach(EndReason.CLOSED)
        return subscription

    def reset_state(self) -> None:
        """Return the model's variables to their first values."""
        self._prepared().reset_state()

    def close(self) -> None:
        """Detach this session's observers and free the model. Runs in flight finish. Safe to repeat."""
        with self._lock:
            self._model = self._dispatcher = None
        for subscription in self.bus.subscriptions:
            if subscription.publisher is self._publisher:
                subscription.detach(EndReason.CLOSED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _open_model(self) -> Model:
        if self._model is None:
            raise UsageError("this session is closed; open a new one")
        return self._model

    def _prepared(self) -> Dispatcher:
        with self._lock:
            model = self._open_model()
            if self._dispatcher is None:
                known = {backend.name: backend for backend in (XnnpackBackend, LiteRtBackend)}
                if unknown := [name for name in self.config.backends if name not in known]:
                    raise UsageError(f"there is no backend {unknown[0]!r}; choose from {', '.join(known)}")
                backends = [known[name](self.config) for name in self.config.backends]
                planner = Planner(model, backends, self.bus)
                dispatcher = StatefulDispatcher(planner) if planner.is_stateful else Dispatcher(planner)
                properties = {"threads": str(self.config.threads), "backends": ";".join(self.config.backends)}
                for backend in backends:
                    properties.update(backend.properties())
                self._info = self.bus.describe_model(model.name, model.hash, properties)
                for subscription in self.bus.subscriptions:
                    if subscription.publisher in (None, self._publisher) and (
                        error := _build_plan_for(dispatcher, subscription.observer)
                    ):
                        subscription.fail(error)
                self._dispatcher = dispatcher
            return self._dispatcher


def _build_plan_for(dispatcher: Dispatcher, observer: Observer) -> PlanError | None:
    try:
        dispatcher.ready_for(int(observer.mask))
    except PlanError as error:
        return error
    return None
