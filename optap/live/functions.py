"""`optap run --request`: makes each call of a function a request, by changing its code before it is defined.

The function is compiled again with its body inside a `with` block. So it is a request wherever the program
stores it, and it keeps its frame, its lines and its place in its module.
"""

from __future__ import annotations

import ast
import atexit
import functools
import inspect
import os
import sys
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from operator import attrgetter
from types import CodeType, FrameType, ModuleType
from typing import Any, Self

from instrument import are_requests_followed, request
from optap.live.hooks import call_after_import, change_before_import
from optap.live.protocol import private_folder
from optap.live.safeguards import contained, ignored, leave_out_this_frame, say
from optap.live.settings import outermost_pid

_MAIN = "__main__"
_MAX_EVENTS_BEFORE_SCRIPT = 20_000  # an embedded Python runs none
_CALL = "_optap_call"
_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef


class Call:
    """The `with` block around a function's body. A generator is inside its request only while it runs."""

    def __init__(self, name: str) -> None:
        self._request = request(name) if are_requests_followed() else None

    def __enter__(self) -> Self:
        if self._request:
            self._request.__enter__()
        return self

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: object) -> None:
        if self._request:
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            self._request.__exit__(None if is_clean_exit else error_type)

    def pause(self, value: Any) -> Any:
        if self._request:
            self._request.pause()
        return value

    def resume(self, value: Any) -> Any:
        if self._request:
            self._request.pause()  # after a `yield from` it is inside already
            self._request.resume()
        return value

    def delegate(self, iterable: Any) -> Any:
        return _Delegate(self, iterable) if self._request else iterable


class _Delegate:
    """What a `yield from` yields from, so that the call pauses at each of its values too."""

    def __init__(self, call: Call, iterable: Any) -> None:
        self._call, self._inner = call, iterable if inspect.iscoroutine(iterable) else iter(iterable)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._step(next, self._inner)

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._step, getattr(self._inner, name))  # send, throw or close

    def _step(self, function: Any, *args: Any) -> Any:
        self._call.resume(None)
        return self._call.pause(function(*args))


class WantedFunctions:
    """Finds the functions as their modules are about to run, and says once which of them it cannot find."""

    def __init__(self, wanted: Sequence[str]) -> None:
        self._pairs = [(module, name) for module, _, name in (each.partition(":") for each in wanted)]
        self._outermost_pid = outermost_pid()
        self._found: set[tuple[str, str]] = set()
        self._main_names = [_MAIN]
        self._events_left = _MAX_EVENTS_BEFORE_SCRIPT

    def watch(self) -> None:
        self._remove_marks()  # those of an earlier process with this id
        for module in {module for module, _ in self._pairs} - {_MAIN}:
            change_before_import(module, functools.partial(self._changed, [module]))
            call_after_import([module], self._change_what_is_left)
        call_after_import(["runpy"], self._watch_runpy)
        if sys.argv[0] != "-m" and sys.getprofile() is None:
            sys.setprofile(self._await_script)
        atexit.register(self.say_what_is_missing)

    def say_what_is_missing(self) -> None:
        """The outermost process does this as it ends."""
        for module, name in self._pairs if os.getpid() == self._outermost_pid else ():
            not_in_main = f"the main script has no `def` of {name}; give the module that has"
            never_run = f"the program never imported {module}"
            self._settle((module, name), not_in_main if module in self._main_names else never_run)
        self._remove_marks()
        self._pairs = []

    def _remove_marks(self) -> None:
        for pair in self._pairs if os.getpid() == self._outermost_pid else ():
            with ignored(OSError):
                os.unlink(self._mark(pair))  # noqa: PTH108

    def _await_script(self, frame: FrameType, event: str, argument: object) -> None:
        """Python runs a script by itself, so this is the one moment between compiling and running it."""
        is_main, self._events_left = frame.f_globals.get("__name__") == _MAIN, self._events_left - 1
        if is_main or not self._events_left:
            sys.setprofile(None)
        if is_main and event == "call" and frame.f_back is None:
            with contained("--request does not reach the main script"):
                _take_constants(frame.f_code, self._changed_main(frame.f_code, None))

    def _watch_runpy(self, runpy: Any) -> None:
        """It runs the module of `python -m`, and the main module again in a spawned child."""
        run = runpy._run_code

        @functools.wraps(run)
        def run_changed(code: CodeType, *args: Any, **kwargs: Any) -> Any:
            with contained("--request does not reach the main module"):
                given = inspect.signature(run).bind(code, *args, **kwargs).arguments
                if given.get("mod_name") in (_MAIN, "__mp_main__"):
                    code = self._changed_main(code, given.get("mod_spec"))
            try:
                return run(code, *args, **kwargs)
            except BaseException as error:
                leave_out_this_frame(error)
                raise

        runpy._run_code = run_changed

    def _changed_main(self, code: CodeType, spec: Any) -> CodeType:
        """The main module also goes by the name under which it could be imported."""
        own_name = spec.name if spec else code.co_filename.rpartition(os.sep)[2].removesuffix(".py")
        self._main_names = [_MAIN, own_name]
        return self._changed(self._main_names, code)

    def _changed(self, modules: list[str], code: CodeType) -> CodeType:
        for pair in self._pairs:
            if pair[0] in modules:
                with contained(f"--request {':'.join(pair)} has no effect"):
                    code = self._with_request(code, pair)
        return code

    def _with_request(self, code: CodeType, pair: tuple[str, str]) -> CodeType:
        """Change the function wherever it is defined within this code."""
        if code.co_flags & inspect.CO_OPTIMIZED and code.co_qualname.replace(".<locals>", "") == pair[1]:
            return self._as_request(code, pair)
        inner = [
            self._with_request(each, pair) if type(each) is CodeType else each for each in code.co_consts
        ]
        is_same = all(new is old for new, old in zip(inner, code.co_consts, strict=True))
        return code if is_same else code.replace(co_consts=tuple(inner))

    def _as_request(self, code: CodeType, pair: tuple[str, str]) -> CodeType:
        self._found.add(pair)
        self._settle(pair, None)
        has_namesake = sum(name == pair[1] for _, name in self._pairs) > 1
        return _recompiled(code, ":".join(pair) if has_namesake else pair[1])

    def _change_what_is_left(self, module: ModuleType) -> None:
        """A module may have taken the function from another, or a class the method from its base."""
        for pair in self._pairs:
            if pair[0] == module.__name__ and pair not in self._found:
                with contained(f"--request {':'.join(pair)} has no effect"):
                    function = None
                    with suppress(AttributeError):
                        function = inspect.unwrap(attrgetter(pair[1])(module))
                    function = getattr(function, "__func__", function)
                    if inspect.isfunction(function) and function.__code__.co_name != "<lambda>":
                        function.__code__ = self._as_request(function.__code__, pair)
                    self._settle(pair, f"{pair[0]} has no `def` of {pair[1]}")

    def _settle(self, pair: tuple[str, str], complaint: str | None) -> None:
        """Of all the program's processes, the first to find the function or to give up has the last word."""
        try:
            os.close(os.open(self._mark(pair), os.O_CREAT | os.O_EXCL, 0o600))
        except FileExistsError:
            return
        except OSError:
            if pair in self._found:
                return
        if complaint:
            say(f"warning: --request {':'.join(pair)} was not found: {complaint}")

    def _mark(self, pair: tuple[str, str]) -> str:
        return f"{private_folder()}/{self._outermost_pid}.{self._pairs.index(pair)}.found"


def _recompiled(code: CodeType, name: str) -> CodeType:
    """Return a function's code with its body in a `Call`. The whole file is compiled, for its scopes."""
    if __name__ in code.co_consts:  # it was asked for under two names
        return code
    with warnings.catch_warnings(action="ignore"):  # the program has had them
        tree = ast.parse(_source(code.co_filename))
        for node in ast.walk(tree):
            if isinstance(node, _DEFINITIONS) and node.name == code.co_name:
                first_line = min(each.lineno for each in [node, *node.decorator_list])
                if first_line == code.co_firstlineno:
                    _wrap_body(node, name)
        compiled = compile(ast.fix_missing_locations(tree), code.co_filename, "exec", dont_inherit=True)
    for each in _codes_within(compiled):
        if (each.co_qualname, each.co_firstlineno) == (code.co_qualname, code.co_firstlineno):
            return each
    raise LookupError(f"{code.co_filename} has changed since it was compiled")


def _source(file: str) -> str:
    if file == "<string>" and sys.argv[0] == "-c":
        return sys.orig_argv[-len(sys.argv)]
    with tokenize.open(file) as text:
        return text.read()


def _codes_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if type(each) is CodeType:
            yield from _codes_within(each)


def _wrap_body(function: ast.FunctionDef | ast.AsyncFunctionDef, name: str) -> None:
    start, pausing = int(ast.get_docstring(function) is not None), _Pausing()
    body = [pausing.visit(each) for each in function.body[start:]] or [ast.Pass()]
    # It finds `Call` without a global name, which the program would see.
    opening = f"with __import__({__name__!r}, None, None, ['Call']).Call({name!r})"
    target = f"as {_CALL}" if pausing.has_yields else ""
    block: Any = ast.parse(f"{opening} {target}: pass").body[0]
    for node in ast.walk(block):
        node.lineno = node.end_lineno = function.lineno  # type: ignore[attr-defined]
        node.col_offset = node.end_col_offset = function.col_offset  # type: ignore[attr-defined]
    block.body = body
    function.body[start:] = [block]


class _Pausing(ast.NodeTransformer):
    """Makes a function's own `yield` expressions pause and resume its `Call`."""

    has_yields = False

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, (*_DEFINITIONS, ast.Lambda, ast.ClassDef)):
            return node
        self.generic_visit(node)
        if not isinstance(node, ast.Yield | ast.YieldFrom):
            return node
        self.has_yields = True
        before = "pause" if isinstance(node, ast.Yield) else "delegate"
        node.value = _through(before, node.value or ast.Constant(None), node)
        return _through("resume", node, node)


def _through(method: str, value: ast.expr, place: ast.AST) -> ast.expr:
    call = ast.Call(ast.Attribute(ast.Name(_CALL, ast.Load()), method, ast.Load()), [value], [])
    return ast.copy_location(call, place)


def _take_constants(running: CodeType, changed: CodeType) -> None:
    """Put changed functions into code that is about to run, and so cannot be replaced.

    CPython's call for that refuses a tuple to which anything else refers, so only its address is kept here.
    """
    for position, constant in enumerate(changed.co_consts if changed is not running else ()):
        if constant is not running.co_consts[position]:
            import ctypes

            python, item = ctypes.PyDLL(None), ctypes.py_object(constant)
            python.Py_IncRef(item)
            python.PyTuple_SetItem(ctypes.c_void_p(id(running.co_consts)), ctypes.c_ssize_t(position), item)
