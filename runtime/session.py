"""The façade: open a model, run it, attach observers."""

from __future__ import annotations

import copy
import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from operator import attrgetter
from pathlib import Path
from time import perf_counter_ns
from typing import Any, Self

from instrument import (
    Bus,
    EndReason,
    Load,
    Observer,
    Probe,
    Sampler,
    StopRule,
    Subscription,
    UsageError,
    call_after_fork,
)
from runtime.config.keys import parse_flag
from runtime.config.settings import PACKAGE, Config, parse_keys
from runtime.engines.backend_registry import BackendRegistry
from runtime.engines.base import ModelDescription, Setup
from runtime.engines.registry import EngineRegistry
from runtime.errors import InputError, ModelSourceError, SessionClosedError
from runtime.inputs.signature import Signature, TensorSpec
from runtime.model.graph import Array
from runtime.model.loading import FORMATS, ModelFiles, ModelSource
from runtime.plans import Inputs
from runtime.serving.dispatcher import Runner
from runtime.serving.dumps import Dumps, PrepareConfig, RunConfig, configured_dumps, dump_graphs
from runtime.serving.package import Package, Prepared
from runtime.serving.served_model import BackgroundRuns, ServedModel
from runtime.stepwise.function_sequence import FunctionSequence

_NO_DUMPS = RunConfig(0)
_SHAPE = attrgetter("shape")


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
        engines: EngineRegistry | None = None,
    ) -> None:
        if config and not isinstance(config, Config):
            raise UsageError(f"config must be a Config, such as Config(threads=2), not {config!r}")
        self._engines = engines or EngineRegistry()
        if not isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
            live = self._engines.adoptable() or "no object here"
            raise ModelSourceError(
                f"Session takes the path or the bytes of a {FORMATS} model, not {type(model).__name__!r}. "
                f"To observe an object that your program runs itself, use optap.tap, which takes {live}"
            )
        start_ns, files = perf_counter_ns(), ModelFiles(model)
        self.config = (config or Config()).over(files.settings, PACKAGE)
        self.bus = bus or Bus()
        self.registry = registry or BackendRegistry()
        package = Package.open(files, self._engines, use_mmap=self.config.use_mmap)
        self.foreign_settings = package.foreign_settings
        """The fields of Config that are for another engine, and so are refused."""
        self.config.refuse(self.foreign_settings)
        self._signatures = package.signatures
        self._unprepared: tuple[ModelFiles, Package] | None = files, package
        self._served = ServedModel(self.bus, self._engines)
        self._publisher = self._served.publisher
        self._count_inference = self.bus.counters.count_inference
        self._lock = threading.RLock()
        self._profiles = False
        self._visit_sequence: Callable[[FunctionSequence], object] | None = None
        self.owns_bus = bus is None
        """Whether it made its bus itself."""
        self._is_closed = False
        self._dumps = Dumps(partial(self.bus.attach, publisher=self._publisher))
        self._due_dumps = _NO_DUMPS
        """The dumps that start with the next run."""
        self._background = BackgroundRuns(self._publisher)
        self._path = Path(model).absolute() if isinstance(model, str | os.PathLike) else None
        self._unheard_loads: list[Load] = []
        """They wait for the first observer, which can only come after the constructor."""
        self._note_load("open", start_ns)
        call_after_fork(self._after_fork)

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
        """Before prepare: one of the keys of docs/sessions.md."""
        self._configure("set_config", parse_keys({key: value}, is_strict=True))

    def set_workspace(self, folder: str | os.PathLike[str]) -> None:
        """Set the folder of the dumps that have not started yet."""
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

    def visit_sequences(self, visit: Callable[[FunctionSequence], object]) -> None:
        """Before prepare: serve operator by operator, and call `visit` on each one's FunctionSequence.

        It may iterate, append to or wrap the sequence. It is called again for each instance that is built.
        """
        self._configure("visit_sequences", {"disable_compile": True})
        self._visit_sequence = visit

    def prepare(self) -> None:
        """Build the engine now, which the first run would otherwise do."""
        self._ready().current()

    def describe(self) -> list[ModelDescription]:
        """Describe each model. Where its operators run is known once `prepare` has been tried."""
        with self._lock:
            package = self._unprepared[1] if self._unprepared else self._served.current().package
        return [engine.explain() for engine in package.engines]

    def set_execution_config(self, key: RunConfig, value: Any = None) -> None:
        """Start the dumps in `key` with the next run or, with a false `value`, stop them."""
        if not isinstance(key, RunConfig):
            raise UsageError(f"set_execution_config takes a RunConfig, not {key!r}")
        with self._lock:
            self._require_open()
            if value is not None and not parse_flag("value", value):
                self._due_dumps &= ~key
                self._dumps.stop(key)
                return
            if RunConfig.PROFILE in key and not (self._profiles or self.config.profiling_mode):
                warnings.warn("RunConfig.PROFILE is ignored without PrepareConfig.PROFILE", stacklevel=2)
                key &= ~RunConfig.PROFILE
            self._due_dumps |= key

    def reset_execution_config(self) -> None:
        """Stop every dump. Its file is up to date when this returns."""
        self.set_execution_config(~RunConfig(0), False)

    def run(self, *inputs: Any, signature: str | None = None) -> list[Array]:
        """Run on arrays by position, or on one mapping by name. The caller owns the outputs."""
        runner = self._served.runner
        if runner is None or self._due_dumps is not _NO_DUMPS:
            runner = self._ready_to_run().runner
        entry = self._signatures.get(signature) or self.signature(signature)
        arrays = entry.check(inputs)
        if self.bus.idle:
            self._count_inference()
            return runner.run((entry.subgraph, arrays))  # type: ignore[no-any-return]
        # These are the steps of `Publisher.observe`, but the runner gets the probe of a call that is taken.
        request, publisher = (entry.subgraph, arrays), self._publisher
        call = publisher.begin(
            runner, entry.input_shapes if arrays is inputs else map(_SHAPE, arrays), request
        )
        try:
            if type(call) is not Probe:
                outputs = runner.run(request)
            elif call.model is runner.info:
                call.subgraph = entry.subgraph
                outputs = runner.run(request, call)
            else:  # another model has taken over just now
                outputs = _run_on(runner, request, call)
            publisher.end(call, outputs, None)
        except BaseException as error:
            publisher.end(call, None, error)
            raise
        return outputs  # type: ignore[no-any-return]

    def run_async(self, *inputs: Any, signature: str | None = None) -> Future[list[Array]]:
        """`run` on another thread. Inputs are checked and copied now; with state, runs keep their order."""
        prepared, entry = self._ready_to_run(), self.signature(signature)
        run = partial(self._run_queued, prepared.runner, (entry.subgraph, copy.deepcopy(entry.check(inputs))))
        return self._background.submit(run, in_order=prepared.is_stateful)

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
        self._require_open()
        subscription = self.bus.attach(observer, sample=sample, until=until, publisher=self._publisher)
        if self._is_closed:  # meanwhile
            subscription.detach(EndReason.CLOSED)
        self._report_loads()
        return subscription

    def reset_state(self) -> None:
        """Return the model's variables to their first values."""
        self._ready().current().runner.reset_state()

    def close(self) -> None:
        """Detach this session's observers and free the model. Runs in flight finish. Safe to repeat."""
        with self._lock:
            self._is_closed, self._unprepared = True, None
        self._background.close()
        self._served.close()
        if self.owns_bus:
            self.bus.counters.capture()  # the last counts
            self.bus.counters.select(())
        self._publisher.close()
        self._dumps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _run_queued(self, runner: Runner, request: Inputs) -> Any:
        """Serve a request on the model that it was queued for. No signal's exception comes to this thread."""
        call = self._publisher.begin(runner, map(_SHAPE, request[1]), request)
        try:
            outputs = _run_on(runner, request, call) if type(call) is Probe else runner.run(request)
        except BaseException as error:
            self._publisher.end(call, None, error)
            raise
        self._publisher.end(call, outputs, None)
        return outputs

    def _note_load(self, step: str, start_ns: int) -> None:
        name, path = (self._path.stem, str(self._path)) if self._path else ("model", "")
        self._unheard_loads.append(Load.of_now(name, path, step, start_ns, perf_counter_ns()))
        self._report_loads()

    def _report_loads(self) -> None:
        """An observer that comes once the model has served has no use for them."""
        runner = self._served.runner
        if runner and not runner.is_cold:
            self._unheard_loads = []
        elif any(subscription.hooks.loads for subscription in self.bus.routing.listeners(self._publisher)):
            loads, self._unheard_loads = self._unheard_loads, []
            for load in loads:
                load._replace(source=self.bus.state.source).report()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()

    def _require_open(self) -> None:
        if self._is_closed:
            raise SessionClosedError

    def _configure(self, call: str, values: Mapping[str, Any]) -> None:
        with self._lock:
            self._require_open()
            if self._unprepared is None:
                raise UsageError(f"{call} must come before prepare and the first run")
            config = self.config.updated(values)
            config.refuse(self.foreign_settings & values.keys())
            self.registry.check(config)
            if config.use_mmap != self.config.use_mmap:
                files, _ = self._unprepared
                self._unprepared = files, Package.open(files, self._engines, use_mmap=config.use_mmap)
            self.config = config

    def _ready_to_run(self) -> Prepared:
        with self._lock:
            prepared = self._ready().current()
            self._dumps.start(self._due_dumps, self.config)
            self._due_dumps = _NO_DUMPS
            return prepared

    def _ready(self) -> ServedModel:
        with self._lock:
            self._require_open()
            if self._unprepared:
                config, package, served = self.config, self._unprepared[1], self._served
                tries_rivals = self._profiles or config.profiling_mode
                served.setup = Setup(config, self.registry, tries_rivals, self._visit_sequence)
                start_ns, prepared = perf_counter_ns(), served.prepare(package)
                self._note_load("prepare", start_ns)
                dump_graphs(config, package.engines)
                self._dumps.start(configured_dumps(config), config)
                served.serve(prepared)
                self._unprepared = None
            return self._served


def _run_on(runner: Runner, request: Inputs, probe: Probe) -> Any:
    """Run a request whose probe may have been opened for another model than the runner's."""
    probe.model, probe.subgraph = runner.info, request[0]
    return runner.run_in_own_name(request, probe)


def served_model(session: Session) -> ServedModel:
    """Prepare the session and return what serves it, for the parts of optap above it, such as training."""
    return session._ready()
