"""The Engine seam: what optap needs from anything that runs models.

An `Engine` opens a file for a `Session`. For `tap`, it makes an `Adoption` of the application's own object.
"""

from __future__ import annotations

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

from instrument import Publisher, TelemetrySource, raise_if_interruption
from instrument.counters import BackendProfilingContext
from runtime.config.settings import Config
from runtime.engines.backend_registry import BackendRegistry
from runtime.engines.twins import Twin
from runtime.inputs.signature import Signature, signatures_of
from runtime.model.describing import as_dot
from runtime.model.graph import Model
from runtime.model.loading import ModelFile
from runtime.plans import FUSED, Plan
from runtime.stepwise.backend import Backend, Meter
from runtime.stepwise.function_sequence import FunctionSequence
from runtime.stepwise.planning import OperatorKey

_log = logging.getLogger("optap")


class OperatorDescription(NamedTuple):
    """One operator of a model, as `optap inspect` lists it."""

    subgraph: int
    index: int  # type: ignore[assignment]
    type: str
    name: str = ""
    backend: str = ""
    output_shapes: Sequence[tuple[int, ...]] = ()
    note: str = ""
    """Why it runs where it does, if that is not the first choice."""


class BackendDescription(NamedTuple):
    """Something that does a model's arithmetic. Each gets telemetry events and counters under its name."""

    name: str
    properties: Mapping[str, str] = {}
    weights_bytes: int = 0
    source: TelemetrySource = TelemetrySource.CUSTOM_DELEGATE
    counters: BackendProfilingContext | None = None


@dataclass(frozen=True)
class ModelDescription:
    """What an engine says of its model, for logs, telemetry and `optap inspect`."""

    name: str
    hash: str = ""
    operators: Sequence[OperatorDescription] = ()
    backends: Sequence[BackendDescription] = ()
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Anything more for the settings event, such as the number of subgraphs."""
    notes: Sequence[str] = ()
    """Sentences that tell a user what cannot be observed in this model, and why."""


class Warnings:
    """Gives each warning about one model only once."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix
        self._said: set[str] = set()

    def say_once(self, message: str, *details: object) -> None:
        """Log `message % details`, unless this message has been given before, with any details."""
        if message not in self._said:
            self._said.add(message)
            # Logging fills in `%` only if there are details, and a model's name may hold that sign.
            _log.warning((self.prefix.replace("%", "%%") if details else self.prefix) + message, *details)


def file_key(path: str | Path) -> Hashable | None:
    """Return what stays the same for as long as the file does, or None if it is gone."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError as error:
        raise_if_interruption(error)
        return None
    times_ns = status.st_mtime_ns, status.st_ctime_ns
    return os.path.basename(path), status.st_dev, status.st_ino, status.st_size, times_ns  # noqa: PTH119


def library_path(path: str) -> str:
    """Return what to load a shared library by. The loader never looks for a bare name in this folder."""
    return str(Path(path).absolute()) if Path(path).exists() else path


class Adoption(ABC):
    """Makes one object's calls publish runs, without changing what they take, return or raise.

    It must hold the object only weakly. Whatever `install` leaves on the object must hold the adoption, so
    that the two live equally long.
    """

    properties: Mapping[str, str] = {}
    """The settings that bear on the model's speed, such as "threads" and "backends", for the log."""

    has_cheap_kernels = False
    """Whether its kernels lie inside its operators and cost little more, so that `optap run` records both."""

    twin: Twin | None = None
    """It is there from the first `ready_twin` on."""

    publisher: Publisher
    """That of its model, which the tap sets before `install`."""

    model_key: Hashable | None = None
    """Equal for the instances of one model, so that a model which is loaded again is still the same one.

    It must be cheap, for a program may load its model for each request: a file's path, inode, size and times,
    or a checksum of its bytes, with any setting that `properties` leaves out. It must hold neither the object
    nor its weights. None keeps the object apart from all others.
    """

    is_key_exact = True
    """False if different models may have the same key. Then those that are alive together stay apart."""

    arguments: tuple[Sequence[Any], Mapping[str, Any]] = (), {}
    """What the object was constructed with, if optap saw that. It is there until `install` has returned."""

    shared: dict[str, Any]
    """One dictionary for all the instances of a model, which is set before any method is called.

    Keep in it what is costly to find out, such as the hash, the parsed graph and layouts. It outlives the
    instances, so it must refer to none of them. While none is alive, only publishers and Warnings stay.
    """

    @abstractmethod
    def identify(self) -> tuple[str, str]:
        """Return the model's name and, if it came from a file or from bytes, their SHA-256 in hex.

        A hash that is costly may be left empty at first. It is asked for again after `ready_for`.
        """

    def path(self) -> str:
        """Return the absolute path of the model's file or folder, or "". It is asked once for each model."""
        return ""

    @abstractmethod
    def describe(self) -> ModelDescription:
        """Describe the model and its operators. This may take time."""

    @abstractmethod
    def install(self, publisher: Publisher) -> None:
        """Start to publish the object's calls. While `publisher.bus.idle`, they must cost next to nothing."""

    def ready_for(self, wants: int, wants_live: int) -> None:  # noqa: B027
        """Get ready, off the serving path, for an audience that wants these event types.

        Raise PlanError if that audience could get nothing of what it asks for.
        """

    def ready_twin(self, build: Callable[[], Plan]) -> Twin:
        """Return the twin, whose plan `build` makes whenever it has none. Raises PlanError."""
        self.twin = self.twin or Twin(self.publisher, build)
        self.twin.ready()
        return self.twin

    @abstractmethod
    def remove(self) -> None:
        """Leave the object, if it is still alive, as it was. Calls in flight must be able to finish."""


@dataclass
class Setup:
    """The settings with which a session prepares its engines."""

    config: Config
    registry: BackendRegistry
    tries_rivals: bool = False
    """Whether a ProfileObserver's runs should try every backend that supports an operator."""
    visit_sequence: Callable[[FunctionSequence], object] | None = None
    backends: dict[str, Backend] = field(default_factory=dict)
    """The backends made so far, by name, which the models of a package share."""


class Engine(ABC):
    """Runs one model, in one or more ways called plans.

    optap does the rest: it samples runs, picks a plan with `plan_for`, keeps instances for many threads,
    carries state between plans, and sees that observing never changes an answer.
    """

    signatures: Mapping[str | None, Signature]
    """The model's entry points by name and, under None, the default one."""

    settings: Mapping[str, Any] = {}
    """What an inspected call records of the serving instance, such as its "engine" and "threads"."""

    adopts: ClassVar[str] = ""
    """What `adopt` accepts, in words that fit into a list, such as "a torch.nn.Module"."""

    foreign_settings: ClassVar[frozenset[str]] = frozenset()
    """The fields of Config that are for other engines. A Session refuses them, rather than ignore them."""

    needs_early_clock: ClassVar[bool] = False
    """Whether only a new object can get a clock, so that even an idle `optap run` must call `warm_up`."""

    serving_plans: Sequence[str] = (FUSED,)
    """The names under which the serving instance runs. It is built from the first, for unobserved runs."""

    state: Literal["none", "movable", "hidden"] = "none"
    """What the model remembers between runs. With any, it gets one request at a time."""

    is_repeatable = True
    """Whether a request may run twice. If not, a twin without a `witness` always gives the answer too."""

    is_sealed = False
    """Whether its plans run none of the program's own code, which might open scopes. Runs then cost less."""

    has_threads = False
    """Whether its plans have worker threads, so that a forked child must build new ones."""

    @classmethod
    def open(cls, file: ModelFile) -> Self | None:
        """Read a model for a Session, or return None if it is not in this engine's format."""
        return None

    @classmethod
    def adopt(cls, target: object) -> Adoption | None:
        """Adopt an application's own object for `tap`, or return None if it is not this engine's.

        It must not import a library that the application has not: an object of that library cannot exist.
        """
        return None

    @classmethod  # noqa: B027
    def watch(cls, listener: Callable[[Any], object]) -> None:
        """If its entry `is_found_by_calls`, tell the listener of each model just before its first call."""

    @classmethod
    def models_among(cls, instances: Sequence[Any]) -> Sequence[Any]:
        """Return those of the instances of its watched classes that are models, and not parts of one."""
        return instances

    @classmethod  # noqa: B027
    def warm_up(cls) -> None:
        """Do now the slow things that timing a first model would need, such as imports and a clock's proof.

        It is called off the serving path, and changes nothing in the engine. It is safe to repeat.
        """

    def prepare(self, setup: Setup) -> None:  # noqa: B027
        """Take the session's final settings, before any plan is built. Raise ModelError if it cannot run."""

    @abstractmethod
    def describe(self) -> ModelDescription:
        """Describe the model. This must work before `prepare` too, and after that has failed."""

    def explain(self) -> ModelDescription:
        """Describe the model for a person. Unlike `describe`, this may take time to find things out."""
        return self.describe()

    def plan_for(self, wants: int, wants_live: int) -> str:
        """Name the cheapest plan that publishes these event types, or raise PlanError with the reason.

        It is first called at attach, off the serving path. Its answers are remembered.
        """
        return self.serving_plans[0]

    @abstractmethod
    def build(self, name: str) -> Plan:
        """Make a new instance of the plan with this name."""

    def use_meters(self, meters: Mapping[str, Meter]) -> None:  # noqa: B027
        """If it has several backends, count the calls into each on the meter of that name."""

    def as_dot(self, *, with_constants: bool) -> str | None:
        """Return the model as a Graphviz graph, if it can."""
        return None

    def close(self) -> None:  # noqa: B027
        """Let its threads go. Runs in flight must still be able to finish."""


def describe_graph(model: Model, backends: Mapping[OperatorKey, str], elsewhere: str) -> ModelDescription:
    """Describe a model's operators. Those that `backends` leaves out get the backend `elsewhere`."""
    operators = []
    for subgraph, op in model.operators():
        shapes = [subgraph.tensors[i].shape_signature or subgraph.tensors[i].shape for i in op.outputs]
        name, backend = subgraph.operator_name(op), backends.get((subgraph.index, op.index), elsewhere)
        operators.append(OperatorDescription(subgraph.index, op.index, op.type, name, backend, shapes))
    quantized = sum(bool(t.quantization) for subgraph in model.subgraphs for t in subgraph.tensors)
    facts = {"subgraphs": len(model.subgraphs), "operators": len(operators), "quantized_tensors": quantized}
    return ModelDescription(model.name, model.hash, operators, facts=facts)


class GraphEngine(Engine):
    """An engine whose model optap has read as a graph."""

    notes: Sequence[str] = ()

    def __init__(self, model: Model) -> None:
        self.model = model
        self.signatures = signatures_of(model)

    def describe(self) -> ModelDescription:
        description = describe_graph(self.model, self._backend_names(), "runtime")
        return replace(description, backends=self._describe_backends(), notes=self.notes)

    def as_dot(self, *, with_constants: bool) -> str:
        return as_dot(self.model, self._backend_names(), with_constants=with_constants)

    def _weights_bytes(self, backend: str) -> int:
        names = self._backend_names()
        weights = {
            subgraph.tensors[i]
            for subgraph, operator in self.model.operators()
            if names.get((subgraph.index, operator.index)) == backend
            for i in operator.inputs
            if i >= 0 and i not in subgraph.producers and i not in subgraph.inputs
        }
        return sum(tensor.size_bytes for tensor in weights)

    @abstractmethod
    def _backend_names(self) -> Mapping[OperatorKey, str]:
        """Say where each operator is placed. The runtime itself runs those that are left out."""

    @abstractmethod
    def _describe_backends(self) -> list[BackendDescription]: ...
