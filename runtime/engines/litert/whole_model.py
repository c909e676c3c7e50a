"""A whole model in one LiteRT interpreter."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from runtime.engines.litert.interpreter import ENGINE_ERRORS, Interpreter, SubgraphRunner
from runtime.engines.litert.resources import ExposedResources, expose_resources
from runtime.model.graph import Array, MappedFile, Model, Subgraph
from runtime.model.state import State, VariableKey, resource_variables, why_state_is_fixed
from runtime.model.tflite_writer import write_tflite
from runtime.stepwise.backend import WholeModel


class LiteRtModel(WholeModel):
    def __init__(
        self, model: Model, *, threads: int, use_xnnpack: bool, delegates: Sequence[tuple[str, Any]] = ()
    ) -> None:
        """`delegates` are loaded ones, each with its name. They come before XNNPACK."""
        can_move_resources = resource_variables(model) and not why_state_is_fixed(model)
        resources = expose_resources(model) if can_move_resources else ExposedResources(model, [], {})
        self.model = model = resources.model
        self.content = engine_content(model)
        self.interpreter = interpreter = Interpreter(
            self.content, threads=threads, use_xnnpack=use_xnnpack, timed=model
        )
        for name, delegate in delegates:
            interpreter.apply(name, delegate)
        self.clock = interpreter.clock
        self.runners = [SubgraphRunner(interpreter, s, _variables(s)) for s in model.subgraphs]
        self._entries = [self.runners[index] for index in model.entry_subgraphs]
        self._accessors = resources.accessors
        for runner in self._entries:
            runner.allocate()
        for index in resources.initializers:
            self.runners[index].run(())

    def run(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]:
        return self.runners[subgraph].run(inputs)

    def run_borrowed(self, subgraph: int, inputs: Sequence[Array]) -> list[Array]:
        return self.runners[subgraph].run(inputs, borrows=True)

    def read_state(self) -> State:
        state = {key: value for runner in self._entries for key, value in runner.read_state().items()}
        for key, (reader, _) in self._accessors.items():
            with suppress(*ENGINE_ERRORS):  # a variable has no value until the model assigns one
                (state[key],) = self.runners[reader].run(())
        return state

    def write_state(self, state: State) -> None:
        for runner in self._entries:
            runner.write_state(state)
        for key, (_, writer) in self._accessors.items():
            if key in state:
                self.runners[writer].run([state[key]])


def engine_content(model: Model) -> bytes | Path:
    if isinstance(model.content, MappedFile):
        return model.content.path if model.content.is_unchanged() else write_tflite(model)
    return model.content or write_tflite(model)


def _variables(subgraph: Subgraph) -> dict[Hashable, int]:
    """The variable tensors in use; LiteRT may give the others no memory."""
    return {
        VariableKey(subgraph.index, index): index
        for index, tensor in enumerate(subgraph.tensors)
        if tensor.is_variable and index in subgraph.consumers
    }
