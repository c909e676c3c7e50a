"""The part of the Engine seam that `tap` uses: optap's hold on an object that the application made."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from instrument import Publisher
from runtime.engines.description import ModelDescription


class Adoption(ABC):
    """Makes one object's calls publish runs, without changing what they take, return or raise.

    It must hold the object only weakly. Whatever `install` leaves on the object must hold the adoption, so
    that the two live equally long.
    """

    properties: Mapping[str, str] = {}
    """The settings that bear on the model's speed, such as "threads" and "backends", for the log."""

    has_cheap_kernels = False
    """Whether its kernels lie inside its operators and cost little more, so that `optap run` records both."""

    skipped_runs = 0
    """How many runs the tensor observers missed because their twin was behind."""

    model_key: Hashable | None = None
    """Equal for the instances of one model, so that a model which is loaded again is still the same one.

    It must be cheap, for a program may load its model for each request: a file's path, inode, size and times,
    or a checksum of its bytes, with any setting that `properties` leaves out. It must hold neither the object
    nor its weights. None keeps the object apart from all others.
    """

    is_key_exact = True
    """False if different models may have the same key. Then those that are alive together stay apart."""

    arguments: tuple[Sequence[Any], Mapping[str, Any]] = (), {}
    """What the object was constructed with, if optap saw that. It is there only while `model_key` is read."""

    shared: dict[str, Any]
    """One dictionary for all the instances of a model, which is set before any method is called.

    Keep in it what is costly to find out, such as the hash, the parsed graph and layouts. It outlives the
    instances, so it must refer to none of them. While none is alive, all but its publishers may go.
    """

    @abstractmethod
    def identify(self) -> tuple[str, str]:
        """Return the model's name and, if it came from a file or from bytes, their SHA-256 in hex.

        A hash that is costly may be left empty at first. It is asked for again after `ready_for`.
        """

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

    def drain(self) -> None:  # noqa: B027
        """Wait until the runs that are queued for a twin have ended."""

    @abstractmethod
    def remove(self) -> None:
        """Leave the object, if it is still alive, as it was. Calls in flight must be able to finish."""
