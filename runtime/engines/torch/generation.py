"""Makes each `generate` of transformers a request, and notes each `from_pretrained` as a load.

It changes classes of transformers, and only those that the program has imported. Nothing is stored on a
model, and no argument is added. Every way of decoding asks its stopping criteria once for each step, as soon
as the step's tokens are chosen, and that is where they are counted.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from time import perf_counter_ns
from types import FunctionType
from typing import Any

from torch import Tensor
from torch._C import DisableTorchFunction
from torch.compiler import is_dynamo_compiling

from instrument import DECODE, PREFILL, Load, Request, request
from runtime.engines.torch.interception import recorder_for, report_load
from runtime.engines.torch.recorder import ModuleRecorder
from runtime.engines.torch.tree import origin_of, path_of, type_name

_Function = Callable[..., Any]

_TOKEN_INPUTS = "inputs_embeds", "inputs", "input_ids"
_OTHER_INPUTS = "input_features", "input_values", "pixel_values"

_generation: ContextVar[_Generation | None] = ContextVar("optap generation", default=None)
_wrappers: weakref.WeakSet[_Function] = weakref.WeakSet()


def watch_generation(model_type: type = object) -> None:
    """Wrap the `generate` of all models, and any that this type of model has of its own. Safe to repeat."""
    utils = sys.modules.get("transformers.generation.utils")
    if mixin := getattr(utils, "GenerationMixin", None):
        _wrap(mixin, "generate", functools.partial(_requesting, is_loop=True))
        _wrap(getattr(utils, "StoppingCriteriaList", object), "__call__", _counting)
        # Whisper's, for one, runs the encoder to find the language, and then a loop for each piece of sound.
        for kind in model_type.__mro__:
            if kind.__module__.startswith("transformers.models."):
                _wrap(kind, "generate", functools.partial(_requesting, is_loop=False))


def watch_loads() -> None:
    """Wrap `from_pretrained`, which every way of loading a model of transformers ends in. Safe to repeat."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", object)
    _wrap(base, "from_pretrained", _loading)


class _Generation:
    """Keeps the generation's fields of one request up to date."""

    def __init__(self, opened: Request, recorder: ModuleRecorder, model: Any, name: str) -> None:
        self._request, self._recorder = opened, recorder
        self.is_in_loop = False
        """Whether a loop of decoding runs. A `generate` inside it is a new one, such as an assistant's."""
        self._length: int | None = None
        self._first_token_at_ns = 0
        opened.model_name, opened.model_origin = name, origin_of(model) or None
        opened.output_tokens, opened.phase = 0, PREFILL

    def note_prompt(self, given: dict[str, Tensor]) -> None:
        opened = self._request
        for name, prompt in given.items():
            opened.batch_size = prompt.shape[0]
            if name == "inputs_embeds" or (name in _TOKEN_INPUTS and not prompt.is_floating_point()):
                opened.prompt_tokens = prompt.shape[1]
            break

    def begin_loop(self, model: Any, given: dict[str, Tensor]) -> None:
        has_encoder = bool(getattr(vars(model).get("config"), "is_encoder_decoder", False))
        ids = given.get("input_ids", given.get("inputs"))
        is_continued = ids is not None and not has_encoder and not ids.is_floating_point()
        self._length = ids.shape[1] if ids is not None and is_continued else None
        self._request.phase, self.is_in_loop = PREFILL, True
        self._recorder.expect_prefill(calls=1 + has_encoder)

    def note_step(self, sequences: Tensor) -> None:
        """`sequences` end with the tokens that have just been chosen. A step may add several, or none."""
        now_ns, opened, length = perf_counter_ns(), self._request, sequences.shape[-1]
        added = 1 if self._length is None else max(0, length - self._length)
        self._length, self._first_token_at_ns = length, self._first_token_at_ns or now_ns
        opened.phase, opened.output_tokens = DECODE, (opened.output_tokens or 0) + added
        opened.batch_size = opened.batch_size or 1
        opened.first_token_ns = self._first_token_at_ns - opened.start_ns
        opened.decode_ns = now_ns - self._first_token_at_ns
        self._recorder.steps_since_prefill += 1


def _requesting(generate: _Function, *, is_loop: bool) -> _Function:
    def generate_as_request(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return generate(self, *args, **kwargs)
        outer = _generation.get()
        if outer and not outer.is_in_loop:
            return run(outer, self, args, kwargs)
        recorder = recorder_for(self)
        if recorder is None or recorder.is_off or recorder.publisher.bus.idle:
            return run(None, self, args, kwargs) if outer else generate(self, *args, **kwargs)
        described = recorder.publisher.model
        name = described.name if described and recorder.tree.module() is self else type_name(self)
        with request(f"generate {name}") as opened:
            generation = _Generation(opened, recorder, self, name)
            with DisableTorchFunction():
                generation.note_prompt(_prompts_among(args, kwargs))
            return run(generation, self, args, kwargs)

    def run(generation: _Generation | None, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer = _generation.get()
        try:
            _generation.set(generation)
            if generation and is_loop:
                with DisableTorchFunction():
                    generation.begin_loop(model, _prompts_among(args, kwargs))
            return generate(model, *args, **kwargs)
        finally:
            _generation.set(outer)
            if generation:
                generation.is_in_loop = False

    return generate_as_request


def _prompts_among(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    """Return the batches that `generate` was given, by name. The one that the model reads comes first."""
    given = {**kwargs, "inputs": args[0]} if args else kwargs
    found = {name: given.get(name) for name in (*_TOKEN_INPUTS, *_OTHER_INPUTS)}
    return {
        name: value
        for name, value in found.items()
        if isinstance(value, Tensor) and value.dim() > 1 and not value.is_nested
    }


def _counting(is_done: _Function) -> _Function:
    def ask_and_count(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        answer = is_done(self, *args, **kwargs)
        generation = None if is_dynamo_compiling() else _generation.get()
        if generation and args and isinstance(args[0], Tensor) and args[0].dim() > 1:
            generation.note_step(args[0])
        return answer

    return ask_and_count


def _loading(from_pretrained: _Function) -> _Function:
    def load_and_report(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        # It aims warnings at its caller, so it is called from a frame that has the file and line of ours.
        caller = sys._getframe(1)
        place = {"co_filename": caller.f_code.co_filename, "co_name": caller.f_code.co_name}
        code = _relay.__code__.replace(co_firstlineno=caller.f_lineno or 1, **place)  # type: ignore[arg-type]
        start_ns = perf_counter_ns()
        loaded = FunctionType(code, caller.f_globals)(from_pretrained, cls, *args, **kwargs)
        model = loaded[0] if type(loaded) is tuple else loaded  # with `output_loading_info`
        if isinstance(model, cls):
            origin = path_of(model) or origin_of(model)
            report_load(Load.of_now(type_name(model), origin, "open", start_ns, perf_counter_ns()))
            watch_generation(type(model))
        return loaded

    return load_and_report


_relay = lambda function, /, *args, **kwargs: function(*args, **kwargs)  # noqa: E731  # it must be one line


def _wrap(owner: type, name: str, wrapping: Callable[[_Function], _Function]) -> None:
    """Wrap a class's own method, beneath its decorators if it has any.

    There the wrapper also gets the calls of bound methods that the program has kept, and the decorators'
    warnings still name the program's line.
    """
    member = vars(owner).get(name)
    function = getattr(member, "__func__", member)
    if not isinstance(function, FunctionType) or isinstance(member, staticmethod):
        return
    holder = None
    while inner := vars(function).get("__wrapped__"):
        if function in _wrappers:
            return
        cells = [cell for cell in function.__closure__ or () if _holds(cell, inner)]
        if len(cells) != 1 or not isinstance(inner, FunctionType):
            break
        holder, decorator, function = cells[0], function, inner
    wrapper = functools.wraps(function)(wrapping(function))
    _wrappers.add(wrapper)
    if holder:
        holder.cell_contents = vars(decorator)["__wrapped__"] = wrapper
    else:
        setattr(owner, name, classmethod(wrapper) if isinstance(member, classmethod) else wrapper)


def _holds(cell: Any, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # it is empty
        return False
