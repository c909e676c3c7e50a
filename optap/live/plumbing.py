"""What the agent needs of optap's other packages before it may import them.

Importing `instrument` or `sinks` loads numpy, and the program may have modules of those names. These files
need only the standard library and keep no state, so they are loaded by their paths.
"""

from __future__ import annotations

import functools
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING, Any

from optap.live.isolation import ROOT


@functools.cache
def _load(file: str) -> Any:
    module = ModuleType(file)
    SourceFileLoader(file, ROOT + file).exec_module(module)
    return module


if TYPE_CHECKING:
    from sinks.process.descriptors import OwnSocket as OwnSocket
    from sinks.process.threads import start_thread as start_thread
    from sinks.process.threads import unpatched as unpatched
else:
    OwnSocket = _load("sinks/process/descriptors.py").OwnSocket
    start_thread = _load("sinks/process/threads.py").start_thread
    unpatched = _load("sinks/process/threads.py").unpatched


def raise_if_interruption(error: BaseException) -> None:
    """As `instrument.raise_if_interruption`."""
    _load("instrument/errors.py").raise_if_interruption(error)
