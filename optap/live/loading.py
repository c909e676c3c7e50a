"""Does optap's imports, and proves its clocks, ahead of the request that would otherwise wait for them."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import threading
from collections.abc import Iterable
from types import ModuleType

from optap.live.faults import ignored
from optap.live.forks import forks_held_back
from optap.live.imports import call_after_import
from optap.live.isolation import PACKAGES, PRIVATE
from optap.live.settings import Settings

# From the module that a program imports, to optap's engine for it.
_ENGINES = {"ai_edge_litert.interpreter": "litert", "onnxruntime": "onnxruntime", "torch": "torch"}
_IDLE = Settings()
_NEEDED = "optap", PRIVATE, *PACKAGES, "flatbuffers", "onnx", "opentelemetry", "pyarrow"


def load_with_the_program(settings: Settings = _IDLE) -> None:
    """Load what these settings need as soon as the program has imported numpy, and then each engine.

    No earlier, because a program sets numpy's number of threads before it imports it. A fault is passed over,
    since the first model meets it again and reports it.
    """

    def load(module: ModuleType) -> None:
        others = [name.partition(".")[0] for name in _ENGINES] if module.__name__ == "numpy" else []
        if "numpy" in sys.modules and not _is_any_half_imported([*_NEEDED, *others]):
            with forks_held_back(), ignored(Exception):
                _load_for(settings)
                load_engines(times_operators=settings.records)

    call_after_import(dict.fromkeys(["numpy", *_ENGINES], load))


def load_engines(*, times_operators: bool) -> None:
    """Get ready to tap the models of the engines that the program has imported."""
    from runtime import EngineRegistry

    waiting = {engine for library, engine in _ENGINES.items() if library in sys.modules}
    engines = iter(EngineRegistry())  # which imports each one as it is reached
    while waiting:
        engine = next(engines)
        name = engine.__module__.split(".")[-2]
        # LiteRT's clock can be fitted only to a new interpreter, so even an idle tap needs it.
        if name in waiting and (times_operators or name == "litert"):
            engine.warm_up()
        waiting.discard(name)


def load_log_writer() -> None:
    """Import pyarrow and the sink, and leave `ssl` unimported if it was.

    pyarrow asks `ssl` for a path. gevent warns, and advises against its use, if it finds that module imported
    before it patches. With other threads about, one of them may have imported the module too, so it stays.
    """
    had_ssl = "ssl" in sys.modules
    import sinks

    sinks.ArrowSink  # noqa: B018  # which imports it
    if not had_ssl and threading.active_count() == 1:
        sys.modules.pop("ssl", None)


def _load_for(settings: Settings) -> None:
    importlib.import_module("optap.live.agent")
    if settings.records:
        importlib.import_module("optap.live.run_log")
    if settings.out:
        load_log_writer()
    if settings.metrics:
        import sinks.prometheus.sink  # noqa: F401
    if settings.otel:
        from optap.live.spans import load_exporters

        # They keep hold of `ssl`, which would break the program's requests if gevent patched it afterwards.
        if "ssl" in sys.modules or not importlib.util.find_spec("gevent"):
            load_exporters()


def _is_any_half_imported(packages: Iterable[str]) -> bool:
    tops = set(packages)
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in tops]
    return any(getattr(getattr(module, "__spec__", None), "_initializing", False) for module in modules)
