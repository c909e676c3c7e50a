"""The façade: open a model, run it, attach observers."""

from __future__ import annotations

import copy
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self

from instrument import Bus, Observer, Sampler, Subscription
from instrument.core.publisher import Publisher
from instrument.core.subscription import EndReason
from instrument.errors import UsageError
from instrument.forking import renew_after_fork
from instrument.sampling.samplers import StopRule
from runtime.backends.registry import BackendRegistry
from runtime.config.keys import parse_flag, parse_keys
from runtime.config.settings import PACKAGE, Config
from runtime.errors import InputError, SessionClosedError
from runtime.formats.loading import ModelFiles, ModelSource
from runtime.graph.model import Array
from runtime.graph.package import Package
from runtime.inputs.signature import Signature, TensorSpec, signatures_of
from runtime.serving.background_runs import BackgroundRuns
from runtime.serving.dumps import Dumps, PrepareConfig, RunConfig, configured_dumps, dump_graphs
from runtime.serving.preparation import prepare
from runtime.serving.served_model import ServedModel, build_plan_for


class Session:
    """A model, from a path or from bytes, ready to serve any number of threads.

    Sessions that are given the same `bus` share its observers. As a context manager it closes on exit.
    """

    def __init__(
        self,
        model: ModelSource,
        config: Config | None = None,
        *,
        bus: Bus | None = None,
        registry: BackendRegistry | None = None,
    ) -> None:
        if config and not isinstance(config, Config):
            raise UsageError(f"config must be a Config, such as Config(threads=2), not {config!r}")
        files = ModelFiles(model)
        self.config = (config or Config()).over(files.settings, PACKAGE)
        self.bus = bus or Bus()
        self.registry = registry or BackendRegistry()
        package = files.load(use_mmap=self.config.use_mmap)
        self._signatures = signatures_of(package)
        self._unprepared: tuple[ModelFiles, Package] | None = files, package
        self._served: ServedModel | None = None
        """After `close`, both are None."""
        self._lock = threading.RLock()
        self._profiles = False
        self._publisher = Publisher(self.bus)
        self._owns_bus = bus is None
        self._count_inference = self._publisher.count_inference
        self._dumps: Dumps | None = None
        self._background = BackgroundRuns(self._publisher)
        renew_after_fork(self)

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

    def set_available_backends(self, backends: str | Sequence[str]) -> None:
        """Before prepare: names in order of preference, or one string with `;` between them."""
        self._configure("set_available_backends", {"backends": backends})

    def set_config(self, key: str, value: Any) -> None:
        """Before prepare: one of the keys of docs/configuration.md."""
        self._configure("set_config", parse_keys({key: value}, is_strict=True))

    def set_workspace(self, folder: str | os.PathLike[str]) -> None:
        """Where the dumps that start from now on go."""
        with self._lock:
            self._require_open()
            self.config = self.config.updated({"workspace": folder})

    def set_prepare_config(self, key: PrepareConfig, value: Any = None) -> None:
        """Before prepare. PROFILE lets RunConfig.PROFILE try every backend that supports an operator."""
        self._configure("set_prepare_config", {})
        if not isinstance(key, PrepareConfig):
            raise UsageError(f"set_prepare_config takes a PrepareConfig, not {key!r}")
        self._profiles = value is None or parse_flag(key.name, value)

    def reset_prepare_config(self) -> None:
        self._configure("reset_prepare_config", {})
        self._profiles = False

    def prepare(self) -> None:
        """Build the engine now, which the first run would otherwise do."""
        self._ready().current()

    def set_execution_config(self, key: RunConfig, value: Any = None) -> None:
        """Start the dumps in `key` with the next run or, with a false `value`, stop them."""
        if not isinstance(key, RunConfig):
            raise UsageError(f"set_execution_config takes a RunConfig, not {key!r}")
        with self._lock:
            self._ready()
            if value is not None and not parse_flag("value", value):
                self._own_dumps().stop(key)
                return
            if RunConfig.PROFILE in key and not (self._profiles or self.config.profiling_mode):
                warnings.warn("RunConfig.PROFILE is ignored without PrepareConfig.PROFILE", stacklevel=2)
                key &= ~RunConfig.PROFILE
            self._own_dumps().start(key, self.config)

    def reset_execution_config(self) -> None:
        """Stop every dump. Its file is up to date when this returns."""
        self.set_execution_config(~RunConfig(0), False)

    def run(self, *inputs: Any, signature: str | None = None) -> list[Array]:
        """Run on arrays by position, or on one mapping by name. The caller owns the outputs."""
        served = self._served or self._ready()
        runner = served.runner or served.current().runner
        entry = self._signatures.get(signature) or self.signature(signature)
        arrays = entry.check(inputs)
        self._count_inference()
        if self.bus.idle:
            return runner.run(entry.subgraph, arrays)
        return self._publisher.serve(runner.info, runner.run, entry.subgraph, arrays)

    def run_async(self, *inputs: Any, signature: str | None = None) -> Future[list[Array]]:
        """`run` on another thread. Inputs are checked and copied now; with state, runs keep their order."""
        prepared, entry = self._ready().current(), self.signature(signature)
        arrays = copy.deepcopy(entry.check(inputs))
        return self._background.submit(prepared.runner, entry.subgraph, arrays, in_order=prepared.is_stateful)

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
            self._require_open()
            runner = self._served.runner if self._served else None
        error = build_plan_for(runner, observer) if runner and isinstance(observer, Observer) else None
        subscription = self.bus.attach(observer, sample=sample, until=until, publisher=self._publisher)
        if error:
            subscription.fail(error)
        elif not (self._unprepared or self._served):  # closed meanwhile
            subscription.detach(EndReason.CLOSED)
        return subscription

    def reset_state(self) -> None:
        """Return the model's variables to their first values."""
        self._ready().current().runner.reset_state()

    def close(self) -> None:
        """Detach this session's observers and free the model. Runs in flight finish. Safe to repeat."""
        with self._lock:
            served, dumps = self._served, self._dumps
            self._unprepared = self._served = self._dumps = None
        self._background.close()
        if served:
            served.close()
        if self._owns_bus:
            self.bus.counters.capture()  # the last counts
            self.bus.counters.select(())
        self._publisher.close()
        if dumps:
            dumps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()

    def _require_open(self) -> None:
        with self._lock:
            if not (self._unprepared or self._served):
                raise SessionClosedError

    def _own_dumps(self) -> Dumps:
        self._dumps = self._dumps or Dumps(self.attach)
        return self._dumps

    def _configure(self, call: str, values: Mapping[str, Any]) -> None:
        with self._lock:
            self._require_open()
            if self._unprepared is None:
                raise UsageError(f"{call} must come before prepare and the first run")
            config = self.config.updated(values)
            self.registry.check(config)
            if config.use_mmap != self.config.use_mmap:
                files, _ = self._unprepared
                self._unprepared = files, files.load(use_mmap=config.use_mmap)
            self.config = config

    def _ready(self) -> ServedModel:
        with self._lock:
            if self._unprepared:
                config, profiles = self.config, self._profiles or self.config.profiling_mode
                served = ServedModel(
                    self._publisher,
                    partial(prepare, config=config, registry=self.registry, bus=self.bus, profiles=profiles),
                )
                prepared = served.prepare(self._unprepared[1])
                dump_graphs(config, prepared.planners)
                if dumps := configured_dumps(config):
                    self._own_dumps().start(dumps, config)
                served.serve(prepared)
                self._served, self._unprepared = served, None
            if self._served is None:
                raise SessionClosedError
            return self._served


def served_model(session: Session) -> ServedModel:
    """Prepares the session. For the parts of optap that stand above it, such as training."""
    return session._ready()
