"""Loads clock.c, puts it into onnxruntime's kernels, and reads the bytes that it gives."""

from __future__ import annotations

import ctypes
import os
import re
import struct
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from instrument import Contents, raise_if_interruption
from runtime.engines.clocks import why_unproved
from runtime.errors import PlanError
from runtime.model.graph import Shape

SIGNATURE_BYTES = 8
"""A tape begins with this many bytes that are equal for two runs of a session with the same kernels."""
DROPPED, CALL_START, CALL_END, FIRST_TIME = 1, 2, 3, 4
"""Places among a tape's words. From the last one on, each row has its start and its end."""

_LIBRARY = Path(__file__).with_name("libclock.so")
_API_VERSION = 25
_ANY_OWNER = 1
_WORD_BYTES = 8
_KERNEL_CLASS = b"N11onnxruntime8OpKernelE"
_ROW, _NAMES_HEAD = struct.Struct("Qii"), struct.Struct("3q")
_SIGHTING = struct.Struct("6qd")
_LIMITS = {1: 2.0**128, 10: 2.0**16, 11: sys.float_info.max, 16: 2.0**128}
"""By ONNX's number for a floating-point type, the magnitude at which it overflows."""
_PROVIDER_CLASS = re.compile(r"\d([A-Za-z]+ExecutionProvider)")

# This is `test (float[2] x) => (float[2] y) { y = Neg(x) }`, serialised, since onnx may not be installed.
TEST_MODEL = (
    b"\x08\x08:5\n\x0b\n\x01x\x12\x01y\x22\x03Neg\x12\x04test"
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x02"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x02B\x02\x10\x11"
)
# And this is `test (float[2] x, int64[N] n) => (float[R, C] y) { a = Neg(x) y = Reshape(a, n) }`.
_PROOF_MODEL = (
    b'\x08\x08:a\n\x0b\n\x01x\x12\x01a"\x03Neg\n\x12\n\x01a\n\x01n\x12\x01y"\x07'
    b"Reshape\x12\x04testZ\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x02"
    b"Z\x10\n\x01n\x12\x0b\n\t\x08\x07\x12\x05\n\x03\x12\x01Nb\x15\n\x01y\x12\x10\n\x0e\x08\x01\x12"
    b"\n\n\x03\x12\x01R\n\x03\x12\x01CB\x04\n\x00\x10\x11"
)


class Kernel(NamedTuple):
    """A node of the graph that onnxruntime has optimised."""

    name: str
    """The node's name or, if it has none, its type and index."""
    type: str
    node_index: int
    """Counts the file's nodes of its graph, without the constants, and then those that onnxruntime made."""
    provider: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Value(NamedTuple):
    """An input or an output of a kernel."""

    element_type: int
    """ONNX's number for it. It is 0 for what is no tensor, is left out, or has been packed by the kernel."""
    shape: Shape


class Sighting(NamedTuple):
    """A tensor that holds NaN, infinity or very large numbers."""

    row: int
    place: int
    """Counts the kernel's inputs, and then its outputs."""
    contents: Contents


def sightings_of(scan: bytes) -> list[Sighting]:
    """Read what `Clock.scanned` gave."""
    return [
        Sighting(
            row, place, Contents(nans, plus + minus, not (nans or plus), share * _LIMITS[type], _LIMITS[type])
        )
        for row, place, type, nans, plus, minus, share in _SIGHTING.iter_unpack(scan[SIGNATURE_BYTES:])
    ]


def kernel_of(names: bytes) -> Kernel:
    """Read what `Clock.names` gave."""
    index, input_count, output_count = _NAMES_HEAD.unpack_from(names)
    provider, name, type, *tensors = names[_NAMES_HEAD.size :].decode(errors="replace").split("\0")
    inputs, outputs = tensors[:input_count], tensors[input_count : input_count + output_count]
    provider = found[1] if (found := _PROVIDER_CLASS.search(provider)) else provider
    return Kernel(name or f"{type}_{index}", type, index, provider, tuple(inputs), tuple(outputs))


def values_of(shapes: bytes) -> tuple[list[Value], list[Value]]:
    """Return the inputs and the outputs in one entry of `Clock.shapes`. An empty entry has none."""
    words, values, place = array("q", shapes), [], 1
    while place < len(words):
        end = place + 2 + words[place + 1]
        values.append(Value(words[place], tuple(words[place + 2 : end])))
        place = end
    input_count = words[0] if words else 0
    return values[:input_count], values[input_count:]


def setup_of(owner: int, known_kernels: Iterable[int]) -> bytes:
    """Return what `Clock.start` takes: whose kernels to hear, and those whose shapes need not be read."""
    kernels = sorted(known_kernels)
    return array("Q", [owner, len(kernels), *kernels]).tobytes()


class Clock:
    """Making one changes onnxruntime for the rest of the process, so use `installed_clock`.

    `start(setup)` switches a tape of this thread on and returns its serial. `stop(setup, serial)` returns the
    tape, or no bytes if another call took it over. `scan(serial, skips_shapes)` has a tape that is on search
    the kernels' outputs. Once that has stopped, `scanned(serial)` returns a signature and the sightings, or
    no bytes if there were none. All calls keep the interpreter lock.
    """

    def __init__(self) -> None:
        self._native = native = ctypes.PyDLL(str(_LIBRARY))
        for function in ("stop_tape", "tape_rows", "tape_shapes", "tape_scan", "kernel_names"):
            getattr(native, function).restype = ctypes.py_object
        native.kernel_owner.restype = ctypes.c_size_t
        self.start, self.stop, self.move = native.start_tape, native.stop_tape, native.move_tape
        self.raw_shapes, self.scan, self.scanned = native.tape_shapes, native.scan_tape, native.tape_scan
        module, c_library = _engine_files()
        self._folder, self._searched = module.parent, set[Path]()
        # The Python module exports no C API. The C library is the same build, and reads the same objects.
        get_base = ctypes.CDLL(str(c_library)).OrtGetApiBase
        get_base.restype = ctypes.POINTER(ctypes.c_void_p)
        api = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_uint32)(get_base()[0])(_API_VERSION)
        if not (api and native.set_up(ctypes.c_void_p(api), ctypes.pythonapi.PyBytes_FromStringAndSize)):
            raise PlanError("onnxruntime's C library cannot be used")
        self._enter(module)
        self._owner_offset_bytes = self._find_owner_offset()

    def enter_providers(self) -> None:
        """Hear the kernels of the loaded providers that have libraries of their own too."""
        for path in set(self._folder.glob("libonnxruntime_providers_*.so")) - self._searched:
            try:
                self._enter(path)
            except (OSError, ValueError) as error:  # it is not loaded, or has no C++ classes
                raise_if_interruption(error)

    def owner_of(self, metadata: Any) -> int:
        """Return the address by which the kernels of a session name it, given its ModelMetadata."""
        return _address_of(metadata) + self._owner_offset_bytes

    def rows(self, serial: int) -> list[tuple[int, int, int]]:
        """Return each kernel's address, its depth and whether it failed, for a tape that has stopped."""
        return list(_ROW.iter_unpack(self._native.tape_rows(serial)))

    def shapes(self, serial: int) -> Iterator[tuple[int, bytes]]:
        """Yield the address of each kernel that was new to that tape, with an entry for `values_of`."""
        words, place = memoryview(self.raw_shapes(serial)).cast("q"), 0
        while place < len(words):
            end = place + 2 + words[place + 1]
            yield words[place], words[place + 2 : end].tobytes()
            place = end

    def names(self, kernel: int) -> bytes:
        """Return the bytes for `kernel_of`. The kernel's session must be alive."""
        names: bytes = self._native.kernel_names(ctypes.c_void_p(kernel))
        return names

    def _enter(self, path: Path) -> None:
        segments, vtables = _search(path)
        addresses = (ctypes.c_void_p * len(vtables))(*vtables)
        if vtables and not self._native.stand_in(addresses, len(vtables), ctypes.byref(segments)):
            raise PlanError(f"this process may not change the memory of {path.name}")
        self._searched.add(path)

    def _find_owner_offset(self) -> int:
        """Return the distance from a session's metadata to the member that its kernels point to."""
        session, setup = _plain_session(TEST_MODEL), setup_of(_ANY_OWNER, ())
        serial = self.start(setup)
        try:
            session.run(["y"], {"x": np.zeros(2, np.float32)}, None)
        finally:
            self.stop(setup, serial)
        if len(rows := self.rows(serial)) != 1:
            raise PlanError("the clock did not hear the kernel of a test run")
        return int(self._native.kernel_owner(ctypes.c_void_p(rows[0][0]))) - _address_of(session.model_meta)


@cache
def why_no_clock() -> str | None:
    """Return why the clock must not be used here, or None if it may. This changes nothing in onnxruntime."""
    import onnxruntime

    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, _API_VERSION):
        return f"onnxruntime {onnxruntime.__version__} is too old; install 1.{_API_VERSION} or later"
    return why_unproved("runtime.engines.onnxruntime.clock", _LIBRARY, _engine_files())


def prepare_clock() -> None:
    """Do the slow parts of `installed_clock` that change nothing in onnxruntime."""
    if not why_no_clock():
        _search(_engine_files()[0])


@cache
def installed_clock() -> Clock:
    """Return the process's clock, or raise PlanError with the reason why there is none."""
    if reason := why_no_clock():
        raise PlanError(reason)
    try:
        return Clock()
    except Exception as error:  # onnxruntime's errors derive straight from Exception
        raise_if_interruption(error)
        raise PlanError(f"the clock cannot be loaded ({error})") from error


def prove() -> None:
    """Try each layout that clock.c assumes, on a model of two nodes. It runs in a child process."""
    session, other = _plain_session(_PROOF_MODEL), _plain_session(TEST_MODEL)
    clock, x = Clock(), np.array([1, -2], np.float32)
    setup = setup_of(clock.owner_of(session.model_meta), ())
    serial = clock.start(setup)
    other.run(["y"], {"x": x}, None)
    (y,) = session.run(["y"], {"x": x, "n": np.array([2, 1])}, None)
    times_ns = array("q", clock.stop(setup, serial))[FIRST_TIME:].tolist()
    _require("the answer", y.tolist(), [[-1], [2]])
    _require("the times", (len(times_ns), times_ns), (4, sorted(times_ns)))
    kernels = [kernel_of(clock.names(kernel)) for kernel, _, _ in clock.rows(serial)]
    cpu = "CPUExecutionProvider"
    expected = [
        ("Neg_0", "Neg", 0, cpu, ("x",), ("a",)),
        ("Reshape_1", "Reshape", 1, cpu, ("a", "n"), ("y",)),
    ]
    _require("the names", kernels, expected)
    values = [values_of(shapes) for _, shapes in clock.shapes(serial)]
    _require("the shapes", values, [([(1, (2,))], [(1, (2,))]), ([(1, (2,)), (7, (2,))], [(1, (2, 1))])])

    serial = clock.start(setup)
    clock.scan(serial, True)
    session.run(["y"], {"x": np.array([np.nan, np.inf], np.float32), "n": np.array([2, 1])}, None)
    clock.stop(setup, serial)
    sighted = [(row, place, *contents[:2]) for row, place, contents in sightings_of(clock.scanned(serial))]
    _require("the tensors", sighted, [(0, 1, 1, 1), (0, 0, 1, 1), (1, 2, 1, 1), (1, 0, 1, 1)])

    serial, message = clock.start(setup), ""
    try:
        session.run(["y"], {"x": x, "n": np.array([5, 5])}, None)
    except Exception as error:  # the kernel throws
        message = str(error)
    clock.stop(setup, serial)
    failures = [is_failed for _, _, is_failed in clock.rows(serial)]
    _require("a failure", ("Reshape" in message, failures), (True, [0, 1]))


def _require(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise PlanError(f"the clock got {what} wrong: {found}")


def _engine_files() -> tuple[Path, Path]:
    """Return onnxruntime's Python module and its C library."""
    import onnxruntime

    module = Path(sys.modules["onnxruntime.capi.onnxruntime_pybind11_state"].__file__ or "")
    return module, module.with_name(f"libonnxruntime.so.{onnxruntime.__version__}")


def _plain_session(model: bytes) -> Any:
    """Return the native session, which neither the application's patches nor optap's hooks see being made."""
    from onnxruntime.capi import _pybind_state as native

    options = native.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = native.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = native.InferenceSession(options, model, False, False)
    except Exception as error:  # once a process has global thread pools, a session may not have its own
        raise_if_interruption(error)
        options.use_per_session_threads, options.intra_op_num_threads = False, 0
        session = native.InferenceSession(options, model, False, False)
    session.initialize_session(["CPUExecutionProvider"], [{}], set())
    return session


def _address_of(wrapper: Any) -> int:
    """Return the address of the C++ object, which pybind11 keeps right after the Python object's header."""
    return ctypes.c_size_t.from_address(id(wrapper) + object.__basicsize__).value


class _Segments(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t) for name in ("code_start", "code_end", "relro_start", "relro_end", "base")
    )


@cache
def _search(path: Path) -> tuple[_Segments, list[int]]:
    """Return where a loaded library lies, and its kernels' vtables. This takes tens of milliseconds."""
    library, segments = ctypes.CDLL(str(path), os.RTLD_NOLOAD), _Segments()
    ctypes.PyDLL(str(_LIBRARY)).find_segments(ctypes.c_void_p(library._handle), ctypes.byref(segments))
    return segments, _kernel_vtables(library, segments)


def _kernel_vtables(library: ctypes.CDLL, segments: _Segments) -> list[int]:
    """Return the vtables of all the classes that derive from OpKernel, as the C++ ABI's type records tell.

    A record has its kind, its name and its bases. Before a vtable come the record's address and, negated,
    the place in the object of the base that the vtable is for.
    """
    start, code = segments.relro_start, range(segments.code_start, segments.code_end)
    count = (segments.relro_end - start) // _WORD_BYTES
    words = np.frombuffer(ctypes.string_at(start, count * _WORD_BYTES), np.int64)

    def records(kind: str) -> list[int]:
        vtable = ctypes.addressof(ctypes.c_char.in_dll(library, f"_ZTVN10__cxxabiv1{kind}_type_infoE"))
        return np.flatnonzero(words[:-2] == vtable + 2 * _WORD_BYTES).tolist()

    heirs: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for place in records("20__si_class"):
        heirs[int(words[place + 2])].append((start + place * _WORD_BYTES, 0))
    for place in records("21__vmi_class"):
        bases = words[place + 3 : place + 3 + 2 * (words[place + 2] >> 32)]
        for base, flags in bases.reshape(-1, 2).tolist():
            if not flags & 1:  # a virtual base has no fixed place
                heirs[base].append((start + place * _WORD_BYTES, flags >> 8))
    roots = [
        place for place in records("17__class") if ctypes.string_at(int(words[place + 1])) == _KERNEL_CLASS
    ]
    family = [(start + place * _WORD_BYTES, 0) for place in roots]
    for record, offset_bytes in family:
        family += [(heir, offset_bytes + more_bytes) for heir, more_bytes in heirs[record]]
    offsets_bytes = dict(family)
    return [
        start + (place + 1) * _WORD_BYTES
        for place in np.flatnonzero(np.isin(words[:-3], list(offsets_bytes))).tolist()
        if words[place - 1] == -offsets_bytes[int(words[place])]
        and all(destructor in code for destructor in words[place + 1 : place + 3].tolist())
    ]
