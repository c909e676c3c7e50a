"""A closer look at a few calls of each model: its settings, numbers about its inputs, and who calls it.

The request's thread only notes where each frame stands. Their code is read later, by whoever wants the facts.
"""

from __future__ import annotations

import dis
import sys
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

from instrument.core.loads import function_name, is_programs_file, programs_frame

FIRST_GAP_NS, LONGEST_GAP_NS = 10**6, 10**9
"""A model's first call is inspected. The time to the next inspection then doubles from one to the other."""

_MAX_CALLERS = 8
_GROWING_METHODS = "append", "extend"
_LEAVING = (
    "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "RETURN_VALUE", "RETURN_CONST",
    "RAISE_VARARGS", "RERAISE",
)  # fmt: skip
_DIFFERENTIATING = frozenset(["backward", "grad"])


class _Caller(NamedTuple):
    code: CodeType
    offset: int
    """That of the instruction that it is running."""
    line: int

    def place(self) -> dict[str, Any]:
        return {"file": self.code.co_filename, "line": self.line, "function": function_name(self.code)}


class Inspection:
    """What was found at the start of one call. It holds no frame and none of the program's values."""

    def __init__(self, facts: dict[str, Any]) -> None:
        self.facts = facts
        self._callers: list[_Caller] = []
        frame: FrameType | None = programs_frame()
        while frame and len(self._callers) < _MAX_CALLERS:
            if not self._callers or is_programs_file(frame.f_code.co_filename):
                self._callers.append(_Caller(frame.f_code, frame.f_lasti, frame.f_lineno or 0))
            frame = frame.f_back

    def as_dict(self) -> dict[str, Any]:
        """Return the engine's facts, with the program's frames and the innermost loop among them."""
        found = {**self.facts, "callers": [caller.place() for caller in self._callers]}
        if found.get("grad"):
            found["differentiates"] = any(
                _DIFFERENTIATING & set(each.code.co_names) for each in self._callers
            )
        is_carried = False
        for depth, caller in enumerate(self._callers):
            loops, carries = _read_code(caller.code, caller.offset)
            is_carried |= carries
            if loops:
                # The inner loop of two in one function is as often a round of requests as a part of one.
                outer_loops = sum(
                    _read_code(each.code, each.offset)[0] for each in self._callers[depth + 1 :]
                )
                found["loop"] = caller.place() | {"is_carried": is_carried, "is_repeated": outer_loops > 0}
                break
        return found


@lru_cache(maxsize=256)
def _read_code(code: CodeType, offset: int) -> tuple[int, bool]:
    """Return how many loops an instruction lies in, and whether a pass over it leaves values to the next."""
    instructions = list(dis.get_instructions(code))
    ends = _loops_around(offset, instructions, code)
    start = max(ends, default=0)
    before = [each for each in instructions if start <= each.offset <= offset]
    after = [each for each in instructions if offset < each.offset <= ends.get(start, sys.maxsize)]
    carried = _carried_names(before, after)
    if not ends:  # only attributes and globals outlive a function's call
        return 0, bool(carried - set(code.co_varnames))
    is_retry = any(each.opname == "RETURN_VALUE" for each in after)
    return len(ends) - is_retry, bool(carried)


def _loops_around(offset: int, instructions: list[dis.Instruction], code: CodeType) -> dict[int, int]:
    """Return where each loop around an instruction starts, and where it ends.

    From Python 3.12 on, the handlers of `try` and `with` lie at the function's end, and jump back from there.
    So a jump closes a loop only if no way to it avoids its target.
    """
    plain: dict[int, list[int]] = {each.offset: [] for each in instructions}
    for each, following in pairwise(instructions):
        plain[each.offset] += [] if each.opname in _LEAVING else [following.offset]
    for each in instructions:
        plain[each.offset] += [each.argval] if each.opcode in dis.hasjrel else []
    ways = {at: list(targets) for at, targets in plain.items()}
    for entry in vars(dis.Bytecode(code))["exception_entries"]:
        for at in ways.keys() & range(entry.start, entry.end):
            ways[at].append(entry.target)
    offset = max((at for at in ways if at <= offset), default=0)  # it may lie in an instruction's cache
    awaits = {each.offset for each in instructions if each.opname == "SEND"}
    jumps = [
        each
        for each in instructions
        if "BACKWARD" in each.opname
        and each.argval not in awaits
        and each.argval <= offset < each.offset
        and each.offset not in _reached(ways, 0, avoiding=each.argval)
        and each.offset in _reached(ways, offset, avoiding=each.argval)
    ]
    usual = _reached(plain, 0)  # a handler's jump is the end only of a loop that has no other
    return {jump.argval: jump.offset for jump in sorted(jumps, key=lambda jump: jump.offset in usual)}


def _reached(ways: dict[int, list[int]], start: int, avoiding: int | None = None) -> set[int]:
    found, waiting = {start}, [start]
    while waiting:
        new = set(ways.get(waiting.pop(), ())) - found - {avoiding}
        found |= new
        waiting += new
    return found


def _carried_names(before: list[dis.Instruction], after: list[dis.Instruction]) -> set[str]:
    """Return the names that are read before a call and changed after it, as the state of a model is."""
    fresh, read = set[str](), set[str]()
    for each, following in pairwise(before):
        if each.opname.startswith("STORE_"):
            fresh |= _names(each) - read
        elif each.opname.startswith("LOAD_") and not _is_growing(following):
            read |= _names(each) - fresh
    changed = set[str]()
    for previous, each in pairwise(before[-1:] + after):
        if each.opname.startswith("STORE_"):
            changed |= set() if previous.argrepr == "+=" and _is_tally(each, before, after) else _names(each)
        elif _is_growing(each):
            changed |= _names(previous)
    return read & changed


def _is_tally(store: dis.Instruction, before: list[dis.Instruction], after: list[dis.Instruction]) -> bool:
    """Say whether the target of a `+=` only counts, or is read for nothing but to be added to."""
    operands = [each for each in after if each.offset < store.offset][-2:-1]
    loads = [
        each for each in before + after if each.opname.startswith("LOAD_") and _names(each) & _names(store)
    ]
    return len(loads) == 1 or any(type(each.argval) is int and "LOAD" in each.opname for each in operands)


def _names(instruction: dis.Instruction) -> set[str]:
    """Some instructions load or store two names at once."""
    if "CONST" in instruction.opname:
        return set()
    values = instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
    return {value for value in values if type(value) is str}


def _is_growing(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_METHOD", "LOAD_ATTR") and instruction.argval in _GROWING_METHODS
