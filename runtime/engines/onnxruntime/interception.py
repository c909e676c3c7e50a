"""The class that an InferenceSession has while it is tapped.

Wrappers in the object's own dictionary would have to hold it, in a cycle that keeps its weights in memory
until a collection. A class of its own needs no such reference, and its methods bind as usual.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from instrument import Publisher
from runtime.engines.onnxruntime.recorder import SessionRecorder

SESSION_MODULE = "onnxruntime.capi.onnxruntime_inference_collection"

set_class = vars(object)["__class__"].__set__
"""Assigns an object's class, whatever that class does about attributes."""

_FEEDS = {
    "run": (1, "input_feed"),
    "run_with_ort_values": (1, "input_dict_ort_values"),
    "run_with_iobinding": (0, "iobinding"),
    "run_async": (1, "input_feed"),
}
"""The methods that run the model, each with the position and the keyword of its inputs."""
_CALLBACK_POSITION = 2
_USUAL_ARGUMENTS = 3
_CREATE = "_create_inference_session"
"""`set_providers` and the fallback of a failed run both make their new session through this method."""


_CALLED_SESSION: ContextVar[int] = ContextVar("optap called session", default=0)
"""The id of the session whose call is being observed. A patch may turn one call into others."""


def session_class() -> Any:
    """Return InferenceSession if the application has imported it, and otherwise None."""
    return getattr(sys.modules.get(SESSION_MODULE), "InferenceSession", None)


class Interceptor:
    """Sends the calls of one session through the publisher, each once and with its arguments as they came."""

    def __init__(self, session: Any, publisher: Publisher, recorder: SessionRecorder) -> None:
        self._session_id, self._publisher, self._recorder = id(session), publisher, recorder

    def tapped_class(self, session: Any, on_replaced: Callable[[Any], object]) -> type:
        """Derive from the session's class, which is InferenceSession or a subclass of it.

        As a rule the new methods come first, so that the application's patches run inside them. If a subclass
        goes on to the base through `super`, they lie between the two, so its own may take any arguments.
        `on_replaced(session)` is called when onnxruntime has put a new native session behind the object.
        """
        own: Any = type(session)
        base = session_class()
        identity = {"__slots__": (), "__module__": own.__module__, "__qualname__": own.__qualname__}
        outer = {
            **identity,
            "__doc__": own.__doc__,
            "__class__": property(lambda self: own, set_class),
            "__reduce_ex__": _reduce_as(own),
            _CREATE: self._noting_replacement(_binder(own.__mro__, _CREATE), on_replaced),
        }
        inner: dict[str, Any] = {}
        base_place = own.__mro__.index(base)
        for name in _FEEDS:
            if name in vars(session):
                outer[name] = self._instance_attribute(name, _binder(own.__mro__, name))
            elif _calls_super(own.__mro__[:base_place], name):
                inner[name] = self._short_method(name, own.__mro__[base_place:])
            else:
                outer[name] = self._short_method(name, own.__mro__)
        bases = (own, type(base)(own.__name__, (base,), identity | inner)) if inner else (own,)
        tapped: type = type(own)(own.__name__, bases, outer)
        return tapped

    def _short_method(self, name: str, classes: Sequence[type]) -> Callable[..., Any]:
        """Return the method, with a short way for the usual calls for as long as nobody patches it."""
        general = self._method(name, _binder(classes, name))
        first, function = classes[0], next((vars(kind)[name] for kind in classes if name in vars(kind)), None)
        if type(function) is not FunctionType:
            return general
        bus: Any = self._publisher.bus
        recorder, count, session_id = self._recorder, bus.counters.count_inference, self._session_id
        begin, end, called_session = self._publisher.begin, self._publisher.end, _CALLED_SESSION.get
        # onnxruntime's own `run` turns into no other call, so it need not say that it is being observed.
        is_stock_run = name == "run" and _is_stock(function)

        def method(*args: Any, **kwargs: Any) -> Any:
            if kwargs or len(args) != _USUAL_ARGUMENTS:
                if not bus.idle or recorder.is_off or getattr(first, name) is not function:
                    return general(*args, **kwargs)
                count()
                recorder.is_cold = False
                return function(*args, **kwargs)
            session, outputs, feeds = args  # Python makes a call without a star much quicker
            if recorder.is_off or getattr(first, name) is not function:
                return general(session, outputs, feeds)
            if bus.idle:
                count()
                recorder.is_cold = False
                return function(session, outputs, feeds)
            if not is_stock_run or id(session) != session_id or called_session():
                return general(session, outputs, feeds)
            call = begin(recorder, (session, name, feeds, True))
            try:
                result = function(session, outputs, feeds)
                end(call, result, None)
            except BaseException as error:
                end(call, None, error)
                raise
            return result

        method.__name__ = name
        return method

    def _method(self, name: str, bind: Callable[[Any], Any]) -> Callable[..., Any]:
        """Return a method that observes the function which `bind(session)` gives."""
        publisher, recorder, session_id = self._publisher, self._recorder, self._session_id
        bus: Any = publisher.bus
        count, (position, keyword) = bus.counters.count_inference, _FEEDS[name]

        def method(session: Any, /, *args: Any, **kwargs: Any) -> Any:
            function, around = bind(session), _CALLED_SESSION.get()
            if recorder.is_off or id(session) != session_id or around == session_id:
                return function(*args, **kwargs)
            if bus.idle:
                count()
                recorder.is_cold = False
                return function(*args, **kwargs)
            feeds = args[position] if len(args) > position else kwargs.get(keyword)
            inputs = session, name, feeds, type(function) is MethodType and _is_stock(function.__func__)
            try:
                _CALLED_SESSION.set(session_id)
                if name == "run_async":
                    return self._observe_async(inputs, function, list(args), kwargs)
                return publisher.observe(
                    recorder, inputs, partial(function, **kwargs) if kwargs else function, *args
                )
            finally:
                _CALLED_SESSION.set(around)

        method.__name__ = name
        return method

    def _instance_attribute(self, name: str, bind: Callable[[Any], Any]) -> property:
        """A patch in the object's own dictionary would hide a method, but does not hide a property."""

        def get(session: Any) -> Any:
            function = vars(session)[name] if name in vars(session) else bind(session)
            observed = _Observed(self._method(name, lambda _: function), session)
            observed.__wrapped__ = function
            return observed

        def put(session: Any, function: Any) -> None:
            vars(session)[name] = function.__wrapped__ if type(function) is _Observed else function

        def delete(session: Any) -> None:
            if name not in vars(session):
                raise AttributeError(name)
            del vars(session)[name]

        return property(get, put, delete)

    def _observe_async(self, inputs: Any, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The run ends on onnxruntime's thread, just before the application's callback is called."""
        is_positional = len(args) > _CALLBACK_POSITION
        callback = args[_CALLBACK_POSITION] if is_positional else kwargs.get("callback")
        if not callable(callback):
            return function(*args, **kwargs)
        publisher = self._publisher

        def done(outputs: Any, user_data: Any, message: str) -> Any:
            with suppress(Exception):  # from a strict bus; in this thread it would end the process
                publisher.end(call, outputs, RuntimeError(message) if message else None)
            return callback(outputs, user_data, message)

        if is_positional:
            args[_CALLBACK_POSITION] = done
        else:
            kwargs["callback"] = done
        call = publisher.begin(self._recorder, inputs)
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            publisher.end(call, None, error)
            raise

    def _noting_replacement(self, bind: Callable[[Any], Any], on_replaced: Callable[[Any], object]) -> Any:
        def create(session: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = bind(session)(*args, **kwargs)
            if id(session) == self._session_id and not self._recorder.is_off:
                on_replaced(session)
            return result

        return create


class _Observed(partial[Any]):
    """The application's own function, as it is handed out. Its attributes show through, such as a mock's."""

    __wrapped__: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)


def _is_stock(function: object) -> bool:
    return type(function) is FunctionType and function.__globals__.get("__name__") == SESSION_MODULE


def _binder(classes: Sequence[type], name: str) -> Callable[[Any], Any]:
    """Return a function that looks a method up in these classes, as they are at that time, and binds it.

    `super` would do the same, but fails once the tap has closed and the object has its own class again.
    """
    namespaces = [vars(kind) for kind in classes]

    def bind(session: Any) -> Any:
        for namespace in namespaces:
            if name in namespace:
                member = namespace[name]
                if type(member) is FunctionType:
                    return MethodType(member, session)
                get = getattr(type(member), "__get__", None)
                return get(member, session, session.__class__) if get else member
        raise AttributeError(name)

    return bind


def _calls_super(subclasses: Sequence[type], name: str) -> bool:
    """Return whether some of these classes have a method of this name, and all of those use `super`."""
    methods = [vars(kind)[name] for kind in subclasses if name in vars(kind)]
    codes = [getattr(inspect.unwrap(method), "__code__", None) for method in methods]
    return bool(codes) and all(isinstance(code, CodeType) and "super" in code.co_names for code in codes)


def _reduce_as(own: Any) -> Callable[[Any, int], Any]:
    def reduce(self: Any, protocol: int) -> Any:
        """Copies and pickles are of the application's class, and are not tapped."""
        recipe, tapped = own.__reduce_ex__(self, protocol), type(self)
        if isinstance(recipe, str):
            return recipe
        make, arguments, *rest = recipe
        return own if make is tapped else make, tuple(own if a is tapped else a for a in arguments), *rest

    return reduce
