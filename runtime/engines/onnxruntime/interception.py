"""The class that an InferenceSession has while it is tapped.

Wrappers in the object's own dictionary would have to hold it, in a cycle that keeps its weights in memory
until a collection. A class of its own needs no such reference, and its methods bind as usual.
"""

from __future__ import annotations

from typing import Any

from runtime.engines.onnxruntime.calls import Calls

set_class = vars(object)["__class__"].__set__
"""Assigns an object's class, whatever that class does about attributes."""


def tapped_class(own: Any, base: Any, calls: Calls) -> type:
    """Derive from `own`, which is `base` (InferenceSession) or a subclass of it.

    The new methods lie directly above `base`, so a subclass's `run` may take any arguments that it likes.
    """
    bus, serve = calls.bus, calls.serve

    class Hooks(base):  # type: ignore[misc]
        __slots__ = ()

        def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
            calls.count()
            if bus.idle:
                return base.run(self, output_names, input_feed, run_options)
            return serve(base.run, (self, output_names, input_feed), input_feed, run_options)

        def run_with_ort_values(
            self, output_names: Any, input_dict_ort_values: Any, run_options: Any = None
        ) -> Any:
            calls.count()
            feeds = input_dict_ort_values
            if bus.idle:
                return base.run_with_ort_values(self, output_names, feeds, run_options)
            return serve(base.run_with_ort_values, (self, output_names, feeds), feeds, run_options)

        def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> Any:
            calls.count()
            if bus.idle:
                return base.run_with_iobinding(self, iobinding, run_options)
            return serve(base.run_with_iobinding, (self, iobinding), None, run_options)

        def run_async(
            self, output_names: Any, input_feed: Any, callback: Any, user_data: Any, run_options: Any = None
        ) -> Any:
            calls.count()
            arguments = self, output_names, input_feed, callback, user_data, run_options
            if bus.idle or not callable(callback):
                return base.run_async(*arguments)
            return calls.serve_async(base.run_async, *arguments)

    def reduce(self: Any, protocol: int) -> Any:
        """Copies and pickles are of the application's class, and are not tapped."""
        recipe = own.__reduce_ex__(self, protocol)
        if isinstance(recipe, str):
            return recipe
        make, arguments, *rest = recipe
        return own if make is tapped else make, tuple(own if a is tapped else a for a in arguments), *rest

    members = {
        "__slots__": (),
        "__module__": own.__module__,
        "__qualname__": own.__qualname__,
        "__doc__": own.__doc__,
        "__class__": property(lambda self: own, set_class),
        "__reduce_ex__": reduce,
    }
    tapped: type = type(own)(own.__name__, (Hooks,) if own is base else (own, Hooks), members)
    return tapped
