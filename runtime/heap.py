"""Gives freed memory back to the operating system."""

from __future__ import annotations

import ctypes
import sys


def return_freed_memory() -> None:
    """Call this after freeing a copy of a model. It takes milliseconds, so never call it inside a request.

    glibc keeps freed pages for the thread that used them, so each recording would leave the process larger.
    With any other C library this does nothing.
    """
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
