"""Turns profiling on for one RunOptions, which onnxruntime's C API can do and its Python API cannot.

The C functions need the address of the C++ object inside the Python one. Nobody promises where that is, so
no address is used until reading it through a pipe, which cannot crash, has shown the expected bytes there.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from itertools import pairwise
from pathlib import Path
from typing import Any

from runtime.errors import PlanError

# These are places in the table OrtApi, which only ever grows.
_GET_RUN_TAG, _ENABLE_PROFILING, _DISABLE_PROFILING = 45, 415, 416
_API_VERSION = 25

_WORD_BYTES = ctypes.sizeof(ctypes.c_void_p)
_SEARCHED_BYTES = 256
_Address = ctypes.c_void_p


class ProfilingSwitch:
    """Making one checks the memory layout, and raises PlanError with the reason if it is not as expected.

    Its calls keep the interpreter lock, since getting that back from a busy thread takes milliseconds.
    """

    def __init__(self) -> None:
        import onnxruntime

        api = _c_api(onnxruntime)
        self._options_type = onnxruntime.RunOptions
        self._enable = ctypes.PYFUNCTYPE(_Address, _Address, ctypes.c_char_p)(api[_ENABLE_PROFILING])
        self._disable = ctypes.PYFUNCTYPE(_Address, _Address)(api[_DISABLE_PROFILING])
        get_run_tag = ctypes.PYFUNCTYPE(_Address, _Address, _Address)(api[_GET_RUN_TAG])
        self._pointer_offset_bytes = _find_pointer(onnxruntime.RunOptions(), get_run_tag)

    def enable(self, options: Any, prefix: str) -> None:
        """Make each run with these RunOptions write its profile to `prefix`, the time and ".json"."""
        if self._enable(self._address_of(options), os.fsencode(prefix)):
            raise PlanError("onnxruntime refuses to profile a single run")

    def enable_at(self, options: Any, path: str) -> None:
        """Like `enable`, but each run writes to exactly this path. Raises PlanError if that cannot be done.

        onnxruntime keeps the prefix in a C++ string and opens the name as a C string, so a zero byte in the
        prefix cuts off all that it appends. The random tail proves that the string found is ours.
        """
        prefix = os.fsencode(f"{path}-{os.urandom(16).hex()}")
        self.enable(options, os.fsdecode(prefix))
        words = _words(read_safely(self._address_of(options), _SEARCHED_BYTES))
        for address, length in pairwise(words):
            if length == len(prefix) and read_safely(address, length) == prefix:
                ctypes.c_char.from_address(address + len(os.fsencode(path))).value = b"\0"
                return
        self.disable(options)
        raise PlanError("onnxruntime does not keep the profile's name where it was expected")

    def disable(self, options: Any) -> None:
        """Make these RunOptions plain again."""
        self._disable(self._address_of(options))

    def _address_of(self, options: Any) -> int:
        # A subclass may be laid out differently.
        if type(options) is self._options_type and (
            address := _Address.from_address(id(options) + self._pointer_offset_bytes).value
        ):
            return address
        raise PlanError(f"only a plain onnxruntime.RunOptions can be profiled, not {options!r}")


def read_safely(address: int, size_bytes: int) -> bytes:
    """Return the bytes at any address, or fewer or none if the process may not read them all."""
    reader, writer = os.pipe()
    try:
        count = os.write(writer, (ctypes.c_char * size_bytes).from_address(address))
        return os.read(reader, count) if count else b""
    except OSError:
        return b""
    finally:
        os.close(reader)
        os.close(writer)


def _c_api(onnxruntime: Any) -> Any:
    """Return the table of C functions of the library that was built together with the Python module."""
    version = onnxruntime.__version__
    if os.name != "posix" or sys.implementation.name != "cpython":
        raise PlanError("single runs can be profiled only with CPython on Linux and macOS")
    if tuple(map(int, version.split(".")[:2])) < (1, _API_VERSION):
        raise PlanError(f"onnxruntime {version} cannot profile a single run; install 1.25 or later")
    for path in sorted(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.*")):
        get_base = ctypes.CDLL(str(path)).OrtGetApiBase
        get_base.restype = ctypes.POINTER(_Address)
        base = get_base()
        if ctypes.CFUNCTYPE(ctypes.c_char_p)(base[1])() == version.encode() and (
            api := ctypes.CFUNCTYPE(ctypes.POINTER(_Address), ctypes.c_uint32)(base[0])(_API_VERSION)
        ):
            return api
    raise PlanError(f"this build of onnxruntime {version} comes without its C library")


def _find_pointer(options: Any, get_run_tag: Any) -> int:
    """Return the offset, in a Python RunOptions, of the pointer to the C++ object."""
    # A string this short is stored inside the object, and a random one is nowhere else.
    options.logid = tag = os.urandom(6).hex()
    for position, address in enumerate(_words(read_safely(id(options), type(options).__basicsize__))):
        content = read_safely(address, _SEARCHED_BYTES)
        if len(content) == _SEARCHED_BYTES and (tag_offset_bytes := content.find(tag.encode())) > 0:
            # This call only reads within the object. It shows that the C library lays it out in the same way.
            found = _Address()
            if not get_run_tag(address, ctypes.byref(found)) and found.value == address + tag_offset_bytes:
                return position * _WORD_BYTES
    raise PlanError("onnxruntime's RunOptions are not laid out in memory as expected")


def _words(content: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"{len(content) // _WORD_BYTES}P", content)
