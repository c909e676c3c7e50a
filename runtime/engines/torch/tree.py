"""Names and numbers a module's submodules, and says which are observed as a whole."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import jit, nn

from runtime.engines.torch.door import COMPILED_CALL, Uncopied
from runtime.engines.torch.work import Work, work_of
from sinks.layer_names import Layer, layer_of_module

_FUSED = nn.TransformerEncoderLayer, nn.MultiheadAttention
_WHOLE = *_FUSED, jit.ScriptModule, nn.DataParallel


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One submodule's place in the model. The root has index 0 and an empty path."""

    index: int
    type: str
    path: str
    layer: Layer
    work: Work


def why_leaf(module: Any) -> str:
    """Say why the modules inside this one get no events, or return "" if they do."""
    if isinstance(module, _WHOLE):
        if isinstance(module, _FUSED):
            return "PyTorch may run it as one fused kernel"
        return "it is TorchScript" if isinstance(module, jit.ScriptModule) else "it runs replicas"
    call = vars(module).get(COMPILED_CALL)
    if call is not None and not isinstance(call, Uncopied):
        return "it is compiled"
    is_compiled = "_orig_mod" in module._modules or hasattr(module.forward, "_torchdynamo_orig_callable")
    return "it is compiled" if is_compiled else ""


class Tree:
    """Holds no module. An index is a position in `named_modules()`; a later addition gets the next one."""

    def __init__(self, root: Any) -> None:
        self._nodes = {
            (path, type(module)): _node(index, path, module)
            for index, (path, module) in enumerate(root.named_modules())
        }
        self.root = next(iter(self._nodes.values()))

    def walk(self, root: Any) -> list[tuple[Node, Any]]:
        """List the submodules that get events now. One that has several paths is listed under the first."""
        found: list[tuple[Node, Any]] = []
        if not why_leaf(root):
            self._visit(root._modules, "", {id(root), id(None)}, found)
        return found

    def _visit(self, children: Any, prefix: str, seen: set[int], found: list[tuple[Node, Any]]) -> None:
        nodes = self._nodes
        for name, module in tuple(children.items()):
            if id(module) in seen:
                continue
            seen.add(id(module))
            path = prefix + name
            node = nodes.get((path, type(module)))
            if node is None:
                node = nodes.setdefault((path, type(module)), _node(len(nodes), path, module))
            found.append((node, module))
            if module._modules and not why_leaf(module):
                self._visit(module._modules, path + ".", seen, found)


def _node(index: int, path: str, module: Any) -> Node:
    return Node(index, _type_name(module), path, layer_of_module(path), work_of(module))


def _type_name(module: Any) -> str:
    if isinstance(module, jit.ScriptModule):
        return str(getattr(module, "original_name", type(module).__name__))
    return type(module._modules.get("_orig_mod", module)).__name__
