"""Notices each model that the program makes, and imports no engine to do so."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from operator import attrgetter
from time import perf_counter_ns
from types import CodeType, FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from optap.live.isolation import PRIVATE, ROOT, is_ours
from optap.live.safeguards import contained, forks_held_back, leave_out_this_frame, load_by_path

Hook = Callable[[ModuleType], None]

if TYPE_CHECKING:
    from runtime import Engine
    from runtime.engines import EngineEntry

_TORCH_INTERCEPTION = tuple(f"{os.sep}torch{os.sep}{name}.py" for name in ("interception", "generation"))
_RUNTIME = f"{ROOT}runtime{os.sep}"
_OWN_CLASSES = {"runtime.session": "Session", "runtime.tap": "Tap"}
FRAMEWORKS = (
    "concurrent.futures.thread", "django.core.handlers.asgi", "django.core.handlers.base",
    "django.core.handlers.wsgi", "django.test.client", "fastapi.routing", "flask.app", "gevent.pywsgi",
    "gunicorn.asgi.protocol", "gunicorn.workers.base", "httpx", "httpx2", "hypercorn.app_wrappers",
    "starlette.applications", "starlette.routing", "starlette.testclient", "waitress.server",
    "werkzeug.middleware.dispatcher", "werkzeug.serving", "werkzeug.test", "wsgiref.handlers",
    *(f"uvicorn.protocols.http.{parser}_impl" for parser in ("h11", "httptools", "zttp", "zttp_h2")),
)  # fmt: skip
"""The modules that `frameworks` patches. It is itself loaded only with the first of them."""

Listener = Callable[..., object]
"""Gets what was made and, if it came from a constructor, the positional and the named arguments of that."""


class Hooks:
    """Tells one listener about models, and another about the program's own sessions and taps."""

    def __init__(self) -> None:
        self._is_patched = False
        self._on_model: Listener | None = None
        self._on_own: Listener | None = None
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def install(self, on_model: Listener, on_own: Listener | None = None) -> bool:
        """Tell these listeners for good. Return False, and do nothing, if it has such listeners already."""
        if self._on_model:
            return False
        self._on_model, self._on_own = on_model, on_own
        self.watch()
        return True

    def add_guest(self, guest: Listener) -> None:
        """Tell one more listener of both kinds, after the others, until `remove_guest` or a fork."""
        self._guests.append(guest)

    def remove_guest(self, guest: Listener) -> None:
        """Once this returns, no thread is telling the guest anything. Safe to repeat."""
        with self._lock, suppress(ValueError):
            self._guests.remove(guest)

    def watch(self) -> None:
        """Patch the engines, now or as they are imported.

        A later call only has the models that are found by their calls announced again, at the next one.
        """
        was_patched, self._is_patched = self._is_patched, True
        if was_patched:
            for entry in known_engines():
                if entry.is_found_by_calls and (module := sys.modules.get(next(iter(entry.watches)))):
                    self._watch_calls(entry, module)
            return
        for entry in known_engines():
            for place, name in entry.watches.items():
                by_calls, by_class = partial(self._watch_calls, entry), partial(self._watch_class, name)
                call_after_import([place], by_calls if entry.is_found_by_calls else by_class)
        for place, name in _OWN_CLASSES.items():
            call_after_import([place, f"{PRIVATE}.{place}"], partial(self._watch_class, name, is_own=True))
        call_after_import(FRAMEWORKS, _patch_framework)

    def _watch_class(self, name: str, module: ModuleType, *, is_own: bool = False) -> None:
        with contained(f"{module.__name__} is not observed"):
            if is_own and not is_ours(getattr(module, "__file__", None)):
                return
            watched = attrgetter(name)(module)
            construct = watched.__init__
            if getattr(construct, "optap_watches", None) is watched:  # under its other name
                return

            @functools.wraps(construct)
            def construct_and_tell(made: object, /, *args: Any, **kwargs: Any) -> None:
                start_ns = perf_counter_ns()
                try:
                    construct(made, *args, **kwargs)
                except BaseException as error:
                    leave_out_this_frame(error)
                    raise
                load_ns = None if is_own else (start_ns, perf_counter_ns())
                self._tell(made, (args, kwargs), is_own=is_own, load_ns=load_ns)

            vars(construct_and_tell)["optap_watches"] = watched
            watched.__init__ = construct_and_tell

    def _watch_calls(self, entry: EngineEntry, module: ModuleType) -> None:
        with forks_held_back(), contained(f"{module.__name__} is not observed"):
            load_engine(entry).watch(self._tell)

    def _tell(
        self, made: object, *arguments: object, is_own: bool = False, load_ns: tuple[int, int] | None = None
    ) -> None:
        """`load_ns` is when a model's constructor began and ended, which its observers are then told."""
        with contained(f"a {type(made).__name__} is not observed"):
            if _is_made_by_optap():
                return
            with forks_held_back(), self._lock:
                for listener in filter(None, [self._on_own if is_own else self._on_model, *self._guests]):
                    listener(made, *arguments)
                if load_ns:
                    _report_load(made, *load_ns)

    def _start_afresh(self) -> None:
        self._guests: list[Listener] = []
        self._lock = threading.RLock()


@functools.cache
def hooks() -> Hooks:
    """Return this process's hooks."""
    return Hooks()


@functools.cache
def known_engines() -> list[EngineEntry]:
    """List the built-in engines and those of entry points, without importing any, or `runtime` itself."""
    listing = load_by_path("runtime/engines/__init__.py")
    entries = list(listing.BUILT_IN)
    with contained("the engines of other packages are not observed"):
        if any(map(_may_hold_an_engine, sys.path)):
            entries += listing.installed_engines()
    return [entry for entry in entries if entry.watches]


def load_engine(entry: EngineEntry) -> type[Engine]:
    """Import one of the `known_engines`, as a part of the `runtime` that the agent uses."""
    from runtime.engines import EngineEntry

    return EngineEntry(*entry).load()


def _report_load(made: object, start_ns: int, end_ns: int) -> None:
    from runtime.serving.tap_state import TapState

    if state := TapState.on(made):
        state.model.publisher.report_load("open", start_ns, end_ns)


def _patch_framework(module: ModuleType) -> None:
    with forks_held_back(), contained(f"requests are not followed through {module.__name__}"):
        from optap.live.frameworks import patch

        patch(module)


def _may_hold_an_engine(folder: str) -> bool:
    """Glance at a folder's entry points, which spares most processes the slow `importlib.metadata`."""
    unreadable = FileNotFoundError, NotADirectoryError, PermissionError
    with suppress(*unreadable):
        for entry in list(os.scandir(folder or ".")):
            if entry.name.endswith((".dist-info", ".egg-info")):
                with suppress(*unreadable), open(f"{entry.path}/entry_points.txt", "rb") as file:  # noqa: PTH123
                    if b"optap.engines" in file.read():
                        return True
    return False


def _is_made_by_optap() -> bool:
    """Say whether the object is a session's engine or a twin, or the agent's own tap."""
    frame: FrameType | None = sys._getframe()
    # That function calls the program's forward, which a tap further out may have called.
    while frame and frame.f_code.co_name != "_call_impl":
        file = frame.f_code.co_filename
        if file.startswith(_RUNTIME) and not file.endswith(f"{os.sep}tap.py"):
            return not file.endswith(_TORCH_INTERCEPTION)  # there, the program has called a module
        frame = frame.f_back
    return False


def call_after_import(modules: Iterable[str], hook: Hook) -> None:
    """Call the hook with each of these modules: now if that is imported, and after each later import.

    wrapt can do this, but importing it loads asyncio and ssl. That would delay every process, and come before
    gevent has patched them.
    """
    finder = _finder()
    for name in modules:
        finder.hooks.setdefault(name, []).append(hook)
        if module := sys.modules.get(name):
            hook(module)


def change_before_import(module: str, change: Callable[[CodeType], CodeType]) -> None:
    """Run what `change` makes of a module's code in place of that, if Python's own loader imports it."""
    _finder().hooks.setdefault(module, [])
    _finder().changes[module] = change


def _finder() -> _Finder:
    finder = next((each for each in sys.meta_path if isinstance(each, _Finder)), None)
    if finder is None:
        sys.meta_path.insert(0, finder := _Finder())
    return finder


class _Finder:
    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}
        self.changes: dict[str, Callable[[CodeType], CodeType]] = {}
        self.interrupted: dict[str, ModuleType] = {}
        """Whole modules that Python forgot, because a signal's exception came during their hooks."""
        self._seeking: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.hooks or name in self._seeking:
            return None
        try:
            self._seeking.add(name)  # another library's finder may ask all the others, as this one does
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._seeking.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands for a module's own loader until the module runs."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name, interrupted = module.__name__, self._finder.interrupted
        module.__loader__ = module.__spec__.loader = self._loader
        try:
            if name in interrupted:  # numpy and PyTorch cannot run twice in a process
                sys.modules[name] = interrupted[name]
            else:
                if name in self._finder.changes and type(self._loader) is SourceFileLoader:
                    code: Any = self._loader.get_code(name)
                    exec(self._finder.changes[name](code), vars(module))
                else:
                    self._loader.exec_module(module)
                interrupted[name] = sys.modules.get(name, module)
            for hook in self._finder.hooks.get(name, ()):
                hook(interrupted[name])
            del interrupted[name]
        except BaseException as error:
            leave_out_this_frame(error)
            raise
