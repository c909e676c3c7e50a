"""The adoption of one of the application's modules."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from instrument import Publisher, raise_if_interruption
from runtime.engines.base import Adoption, BackendDescription, ModelDescription, OperatorDescription, Warnings
from runtime.engines.torch.clock import proved_clock
from runtime.engines.torch.generation import watch_generation
from runtime.engines.torch.interception import intercept, release
from runtime.engines.torch.recorder import KERNELS, Layouts, ModuleRecorder, device_of
from runtime.engines.torch.tensors import CPU
from runtime.engines.torch.tree import Tree, origin_of, outline_of, path_of, type_name, why_whole


class ModuleAdoption(Adoption):
    """Publishes the calls of a module, and those of its submodules that are made outside its own."""

    is_key_exact = False
    has_cheap_kernels = True

    def __init__(self, module: Any) -> None:
        self._module, self._name = weakref.ref(module), type_name(module)
        self._parts: dict[int, ModuleRecorder] = {}
        self.model_key = outline_of(module), origin_of(module)
        self.properties = {
            "torch": str(torch.__version__),
            "threads": str(torch.get_num_threads()),
            "backends": device_of(module),
        }

    def identify(self) -> tuple[str, str]:
        return self._name, ""

    def path(self) -> str:
        return path_of(self._module())

    def describe(self) -> ModelDescription:
        root, tree = self._module(), self._recorder.tree
        if root is None:
            return ModelDescription(self._name)
        tree.walk()
        device = device_of(root)
        found = [(member.node, member.module()) for member in tree.members.values() if member.node]
        operators = [OperatorDescription(0, node.index, node.type, node.path, device) for node, _ in found]
        whole = dict.fromkeys((node.type, why_whole(module)) for node, module in [(tree.root, root), *found])
        notes = [f"{type} is observed as a whole, because {why}." for type, why in whole if why]
        if device != CPU:
            notes.append(f"Times on {device} are launch times: the device may do the work later.")
        weights_bytes = sum(p.nbytes for p in root.parameters() if not torch.nn.parameter.is_lazy(p))
        backend = BackendDescription(device, weights_bytes=weights_bytes)
        return ModelDescription(self._name, "", operators, [backend], notes=notes)

    def install(self, publisher: Publisher) -> None:
        self._recorder = self._make_recorder(None, self._module(), publisher)
        intercept(self._recorder, self._recorder_of_part)
        for kind in {type(member.module()) for member in self._recorder.tree.members.values()}:
            if hasattr(kind, "generate"):
                watch_generation(kind)

    def ready_for(self, wants: int, wants_live: int) -> None:
        if wants & KERNELS:
            proved_clock()

    def remove(self) -> None:
        release(self._recorder, self._recorder_of_part)

    def _recorder_of_part(self, module: Any) -> ModuleRecorder | None:
        """Make a submodule a model of its own, which the observers of the whole hear too."""
        member, whole = self._recorder.tree.members.get(id(module)), self._recorder.publisher
        if member is None or member.node is None or member.module() is not module:
            return None
        node = member.node
        recorder = self._parts.get(node.index)
        if recorder is not None and recorder.tree.module() is module:
            return recorder
        try:
            if (key := f"publisher {node.index}") not in self.shared:
                model = whole.bus.describe_model(node.type, "", self.properties)
                self.shared.setdefault(key, type(whole)(whole.bus, model, part_of=whole))
            recorder = self._parts[node.index] = self._make_recorder(node.index, module, self.shared[key])
        except Exception as error:  # this is inside the application's call
            raise_if_interruption(error)
            warnings = self.shared.setdefault("warnings", Warnings(f"{self._name}: "))
            warnings.say_once(
                "a part that is called alone is not observed, after a fault in optap: %r", error
            )
            return None
        return recorder

    def _make_recorder(self, part: int | None, module: Any, publisher: Publisher) -> ModuleRecorder:
        nodes, layouts = self.shared.setdefault(f"layouts {part}", ({}, Layouts()))
        return ModuleRecorder(Tree(module, nodes), publisher, layouts)
