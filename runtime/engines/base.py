"""The Engine seam: what optap needs from anything that runs models."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Self

from runtime.config.settings import Config
from runtime.engines.adoption import Adoption
from runtime.engines.backend_registry import BackendRegistry
from runtime.engines.description import ModelDescription
from runtime.inputs.signature import Signature
from runtime.model.loading import ModelFile
from runtime.plans import FUSED, Plan
from runtime.stepwise.backend import Backend, Meter
from runtime.stepwise.function_sequence import FunctionSequence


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

    adopts: ClassVar[str] = ""
    """What `adopt` accepts, in words that fit into a list, such as "a torch.nn.Module"."""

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
        """Take hold of an application's own object for `tap`, or return None if it is not this engine's.

        It must not import a library that the application has not: an object of that library cannot exist.
        """
        return None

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
