"""Routes submodule calls to the calling thread's recording, for as long as an observed run lasts."""

from __future__ import annotations

import threading
from typing import Any

from torch.compiler import is_dynamo_compiling

from instrument import call_after_fork
from runtime.engines.torch.door import COMPILED_CALL, Call, Uncopied
from runtime.engines.torch.tree import Node, Tree


class Caller(threading.local):
    """What one thread is doing in the tapped module."""

    is_inside = False
    recording: Any = None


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
        call_after_fork(self._after_fork)

    def connect(self, root: Any) -> None:
        """Wire the submodules, unless another thread has. Call `disconnect` afterwards even if it raises."""
        with self._lock:
            self._threads.add(threading.get_ident())
            if self._wires:
                return
            for node, module in self._tree.walk(root):
                state = module.__dict__
                compiled = state.get(COMPILED_CALL)
                if type(compiled) is not Uncopied:  # or else the tap of a module around this one has it
                    wire = Uncopied(_relay, self._caller, node, compiled or module._call_impl)
                    self._wires.append((state, wire, compiled))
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


def _relay(caller: Caller, node: Node, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling() or (recording := caller.recording) is None:
        return call(*args, **kwargs)
    return recording.call(node, call, args, kwargs)
