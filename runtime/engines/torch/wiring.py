"""Routes submodule calls to the calling thread's recording, for as long as an observed run lasts."""

from __future__ import annotations

import threading
import weakref
from itertools import chain
from typing import Any

from torch import nn

from instrument import call_after_fork
from runtime.engines.torch.door import COMPILED_CALL, Call, Uncopied
from runtime.engines.torch.recording import Caller, relay
from runtime.engines.torch.tree import Tree


class _Survey:
    """One walk of the tree, held weakly. To check that it still holds is far quicker than to walk again."""

    def __init__(self, tree: Tree, root: nn.Module, caller: Caller) -> None:
        found = tree.walk(root)
        self.wires = [Uncopied(relay, caller, node, weakref.ref(module), None) for node, module in found]
        self._modules = [weakref.ref(module) for module in (root, *(module for _, module in found))]
        self._outline = _outline([vars(root), *(vars(module) for _, module in found)])

    def states(self) -> list[dict[str, Any]] | None:
        """Return each wire's `__dict__`, or None if a module was added, removed, replaced or compiled."""
        try:
            states = [vars(module()) for module in self._modules]
        except TypeError:  # one has been freed
            return None
        return states[1:] if _outline(states) == self._outline else None


def _outline(states: list[Any]) -> object:
    children = [inside for state in states if (inside := state.get("_modules")) and isinstance(inside, dict)]
    compiled = [id(state) for state in states if COMPILED_CALL in state]
    return list(chain(*children)), list(map(id, chain(*map(dict.values, children)))), compiled


class Wiring:
    """Between observed runs the submodules carry nothing, so a run that a sampler skips pays nothing.

    It uses the attribute that `Module.compile` uses. Unlike a hook, that turns no fast path off, is left out
    of copies, and is ignored by the compiler.
    """

    def __init__(self, tree: Tree, caller: Caller) -> None:
        self._tree, self._caller = tree, caller
        self._lock = threading.RLock()
        self._threads: set[int] = set()
        self._wires: list[tuple[dict[str, Any], Uncopied, Call | None]] = []
        self._survey: _Survey | None = None
        call_after_fork(self._after_fork)

    def connect(self, root: Any) -> None:
        """Wire the submodules, unless another thread has. Call `disconnect` afterwards even if it raises."""
        with self._lock:
            self._threads.add(threading.get_ident())
            if self._wires:
                return
            survey, wires = self._survey, self._wires
            states = survey.states() if survey else None
            if not survey or states is None:
                survey = self._survey = _Survey(self._tree, root, self._caller)
                states = survey.states() or []
            for state, wire in zip(states, survey.wires, strict=False):
                compiled = state.get(COMPILED_CALL)
                if compiled is not None:
                    if type(compiled) is Uncopied:  # the tap of a module around this one has it
                        continue
                    wire = Uncopied(relay, *wire.args[:-1], compiled)
                wires.append((state, wire, compiled))
                state[COMPILED_CALL] = wire

    def disconnect(self) -> None:
        """Take the wires off, if no other thread needs them."""
        with self._lock:
            self._threads.discard(threading.get_ident())
            if not self._threads:
                self._unwire()

    def _unwire(self) -> None:
        for state, wire, compiled in self._wires:
            if state.get(COMPILED_CALL) is wire:
                if compiled is None:
                    del state[COMPILED_CALL]
                else:
                    state[COMPILED_CALL] = compiled
        self._wires = []

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._threads &= {threading.get_ident()}
        if not self._threads:
            self._unwire()
