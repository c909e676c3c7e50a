"""The façade: open a model, run it, attach observers."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from time import perf_counter_ns
from typing import Any, Self

from instrument import Bus, Observer, Sampler, Subscription
from instrument.counters import BuiltinCounter
from instrument.errors import UsageError
from instrument.forking import renew_after_fork
from instrument.sampling import StopRule
from instrument.subscription import EndReason
from runtime.backends.registry import BackendRegistry
from runtime.background_runs import BackgroundRuns
from runtime.config import PACKAGE, Config
from runtime.config_keys import parse_flag, parse_keys
from runtime.counters import LoadedCounters
from runtime.errors import InputError, PlanError
from runtime.executors.package import Runner
from runtime.formats.loading import ModelFiles, ModelSource, load_model
from runtime.graph.model import Array
from runtime.graph.package import Package
from runtime.preparation import Prepared, prepare
from runtime.signature import Signature, TensorSpec, signatures_of
from runtime.telemetry import report_failed_prepare, report_prepared, run_and_report
from runtime.workspace import Dumps, PrepareConfig, RunConfig, configured_dumps, dump_graphs, stored_times


class _Publisher:
    """Stands for a session on its bus, which would otherwise keep the session alive."""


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
        files = ModelFiles(model)
        self.config = (config or Config()).over(files.settings, PACKAGE)
        self.bus = bus or Bus()
        self.registry = registry or BackendRegistry()
        self._files: ModelFiles | None = files
        self._package: Package | None = files.load(use_mmap=self.config.use_mmap)
        self._signatures = signatures_of(self._package)
        self._lock = threading.RLock()
        self._prepared: Prepared | None = None
        self._runner: Runner | None = None
        self._renewal: Callable[[], bytes] | None = None
        self._profiles = False
        self._publisher = _Publisher()
        self._owns_bus = bus is None
        self._counted: LoadedCounters | None = None
        self._count_inference = self.bus.counters._counts[BuiltinCounter.INFERENCES_RUN].add
        self._dumps: Dumps | None = None
        self._background = BackgroundRuns(self.bus, self._publisher)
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
            self._open_package()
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
        self._ready()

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
        runner = self._runner or self._ready().runner
        entry = self._signatures.get(signature) or self.signature(signature)
        arrays = entry.check(inputs)
        bus = self.bus
        self._count_inference()
        if bus.idle:
            return runner.run(entry.subgraph, arrays)
        latencies_ns = bus._skip(runner.info, self._publisher)
        if latencies_ns is None and (scope := bus._run_if_heard(runner.info, self._publisher)):
            with scope as frame:
                return run_and_report(runner, entry.subgraph, arrays, frame)
        start_ns = perf_counter_ns()
        outputs = runner.run(entry.subgraph, arrays)
        if latencies_ns is None:
            bus._passed(runner.info, self._publisher, perf_counter_ns() - start_ns)
        else:
            latencies_ns.append(perf_counter_ns() - start_ns)
        return outputs

    def run_async(self, *inputs: Any, signature: str | None = None) -> Future[list[Array]]:
        """`run` on another thread. Inputs are checked and copied now; with state, runs keep their order."""
        prepared, entry = self._ready(), self.signature(signature)
        arrays = [array.copy() for array in entry.check(inputs)]
        in_order = any(planner.is_stateful for planner in prepared.planners)
        return self._background.submit(prepared.runner, entry.subgraph, arrays, in_order=in_order)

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
            self._open_package()
            runner = self._runner
        error = _build_plan_for(runner, observer) if runner and isinstance(observer, Observer) else None
        subscription = self.bus.attach(observer, sample=sample, until=until, publisher=self._publisher)
        if error:
            subscription.fail(error)
        elif self._package is None:  # closed meanwhile
            subscription.detach(EndReason.CLOSED)
        return subscription

    def reset_state(self) -> None:
        """Return the model's variables to their first values."""
        self._ready().runner.reset_state()

    def close(self) -> None:
        """Detach this session's observers and free the model. Runs in flight finish. Safe to repeat."""
        with self._lock:
            prepared, dumps, counted, self._counted = self._prepared, self._dumps, self._counted, None
            self._files = self._package = self._prepared = self._runner = self._dumps = None
        self._background.close()
        self.bus._settings.pop(self._publisher, None)
        if counted:
            counted.unload()
        if self._owns_bus:
            self.bus.counters.capture()  # the last counts
            self.bus.counters.select(())
        for subscription in self.bus.subscriptions:
            if subscription.publisher is self._publisher:
                subscription.detach(EndReason.CLOSED)
        for part in (dumps, prepared):
            if part:
                part.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()

    def _open_package(self) -> Package:
        if self._package is None:
            raise UsageError("this session is closed; open a new one")
        return self._package

    def _own_dumps(self) -> Dumps:
        self._dumps = self._dumps or Dumps(self.attach)
        return self._dumps

    def _configure(self, call: str, values: Mapping[str, Any]) -> None:
        with self._lock:
            self._open_package()
            if self._prepared or not self._files:
                raise UsageError(f"{call} must come before prepare and the first run")
            config = self.config.updated(values)
            self.registry.check(config)
            if config.use_mmap != self.config.use_mmap:
                self._package = self._files.load(use_mmap=config.use_mmap)
            self.config = config

    def _ready(self) -> Prepared:
        with self._lock:
            package = self._open_package()
            if self._prepared is None:
                prepared = self._prepare(package)
                dump_graphs(self.config, prepared.planners)
                if dumps := configured_dumps(self.config):
                    self._own_dumps().start(dumps, self.config)
                self._serve(prepared)
                return prepared
            if self._renewal:
                retired = self._prepared
                prepared = self._prepare(_package_of(self._renewal(), package.models[0].name))
                self._renewal = None
                self._serve(prepared)
                retired.close()
            return self._prepared

    def _renew_from(self, content: Callable[[], bytes]) -> None:
        """The model has new weights. They are compiled only when a run needs them."""
        with self._lock:
            self._renewal, self._runner = content, None

    def _prepare(self, package: Package) -> Prepared:
        config, profiles = self.config, self._profiles or self.config.profiling_mode
        try:
            return prepare(package, config, self.registry, self.bus, stored_times(config), profiles=profiles)
        except Exception:
            report_failed_prepare(self.bus, self._publisher)
            raise

    def _swap_in(self, content: bytes, name: str) -> None:
        """Serve another model with the same inputs and outputs from the next run on. Observers stay."""
        if any(planner.is_stateful for planner in self._ready().planners):
            raise UsageError(
                "a model with state cannot be swapped while it serves, since the state would be lost"
            )
        package = _package_of(content, name)
        signatures = signatures_of(package)
        for key, old in self._signatures.items():
            if key not in signatures or not old.matches(signatures[key]):
                raise UsageError(f"{name} does not have the inputs and outputs of the model that is serving")
        prepared = self._prepare(package)
        with self._lock:
            retired = self._ready()
            self._serve(prepared)
        retired.close()

    def _serve(self, prepared: Prepared) -> None:
        for subscription in self.bus.subscriptions:
            is_ours = subscription.publisher in (None, self._publisher)
            if is_ours and (error := _build_plan_for(prepared.runner, subscription.observer)):
                subscription.fail(error)
        self._files, self._package = None, prepared.package
        retired, self._counted = self._counted, LoadedCounters(self.bus.counters, prepared)
        self._prepared, self._runner = prepared, prepared.runner
        if retired:
            retired.unload()
        report_prepared(self.bus, self._publisher, prepared)


def _package_of(content: bytes, name: str) -> Package:
    return Package((replace(load_model(content), name=name),))


def _build_plan_for(runner: Runner, observer: Observer) -> PlanError | None:
    try:
        runner.ready_for(int(observer.mask))
    except PlanError as error:
        return error
    return None
