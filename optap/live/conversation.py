"""Answers one client's requests, in the process that is observed."""

from __future__ import annotations

import importlib.util
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optap.live.forks import forks_held_back
from optap.live.protocol import VERSION, Channel, RequestError
from optap.live.recipe import TIMES, TOP, Recipe

if TYPE_CHECKING:
    from instrument import Bus
    from optap.live.stay import Stay

_PACKAGES = "instrument", "sinks", "runtime"
_MODEL_LIBRARIES = "instrument", "onnxruntime", "ai_edge_litert", "tflite_runtime", "tensorflow", "torch"
_ISOLATED = "_optap"  # under `optap run`, the packages are loaded inside this one and clash with nothing
_SEARCH_PERIOD_S = 2


class Conversation:
    """Whatever a client attaches stays only as long as its connection."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._recipe: Recipe | None = None
        self._stay: Stay | None = None
        self._search_due_s = 0.0

    def hold(self) -> None:
        """Answer until the client goes, which raises OSError, or sends something that is not a message."""
        try:
            while True:
                self._channel.send(self._answer(self._channel.receive()))
        except RequestError as error:
            self._channel.send({"error": str(error)})
        finally:
            if self._stay:
                self._stay.leave()

    def _answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            if request.get("version") != VERSION:
                raise RequestError(f"it speaks version {VERSION} of the protocol; use the optap that it uses")
            match request.get("ask"):
                case "describe":
                    with forks_held_back():
                        return {"pid": os.getpid(), "models": _models()}
                case "attach":
                    return self._attach(Recipe.from_json(request.get("recipe")))
                case "progress":
                    return self._progress()
                case "leave":
                    return self._leave()
            raise RequestError("ask must be describe, attach, progress or leave")
        except Exception as error:
            return {"error": str(error) or repr(error)}

    def _attach(self, recipe: Recipe) -> dict[str, Any]:
        if self._recipe:
            raise RequestError("this connection has attached already; leave first")
        self._recipe, self._search_due_s = recipe, 0
        try:
            return self._progress()
        except Exception:
            self._leave()
            raise

    @forks_held_back()
    def _progress(self) -> dict[str, Any]:
        if self._recipe is None:
            raise RequestError("nothing is attached; attach first")
        buses = []
        # Finding the buses may walk the whole heap, so that stops once there is traffic to disturb.
        if not (self._stay and self._stay.runs) and time.monotonic() >= self._search_due_s:
            buses = _buses()
            self._search_due_s = time.monotonic() + _SEARCH_PERIOD_S * bool(buses)
        if buses and not self._stay:
            from optap.live.loading import load_engines
            from optap.live.stay import Stay

            load_engines(times_operators=self._recipe.kind in (TIMES, TOP))
            self._stay = Stay(self._recipe)
        if not self._stay:
            return {"runs": 0}
        self._stay.spread(buses)
        return self._stay.progress()

    def _leave(self) -> dict[str, Any]:
        stay, self._stay, self._recipe = self._stay, None, None
        if not stay:
            return {"runs": 0}
        stay.leave()
        return stay.progress()


def _models() -> list[dict[str, str]]:
    if not (buses := _buses()):
        return []
    from optap.live.stay import publishers

    models = [publisher.model for bus in buses for publisher in publishers(bus)]
    return [{"name": model.name, "hash": model.hash} for model in models if model]


def _buses() -> list[Bus]:
    """A process that can have no model yet, such as a server's master, is not made to load anything."""
    if _ISOLATED not in sys.modules:
        _refuse_namesakes()
    if not any(name in sys.modules for name in (*_MODEL_LIBRARIES, f"{_ISOLATED}.instrument")):
        return []
    from optap.live.agent import agent

    return agent().buses()


def _refuse_namesakes() -> None:
    """Find out, without running them, whether the program has modules with the names of optap's packages."""
    root = Path(__file__).resolve().parents[2]
    for name in _PACKAGES:
        module = sys.modules.get(name)
        origin = getattr(module, "__file__", None) or getattr(
            None if module else importlib.util.find_spec(name), "origin", None
        )
        if not origin or Path(origin).resolve().parent != root / name:
            raise RequestError(
                f"the program's own module {name!r} hides optap's package of that name;"
                " rename it, or move it into a package"
            )
