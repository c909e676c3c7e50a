"""Each Python lays out its bytecode in another way, and all must give the same loops."""

import dis
import sys

import pytest

from instrument import function_name, is_programs_file
from instrument.core.inspection import _read_code

GUARDED = "try:\n  g()\n except KeyError:\n  g()\n "


@pytest.mark.parametrize(
    ("body", "loops", "is_carried"),
    [
        ("with x:\n  y = g()\n z = model(y)\n g(z)\n g(z)\n g(z)", 0, False),
        (GUARDED + "for y in x:\n  model(y)", 1, False),
        ("for y in x:\n  with y:\n   g()\n  model(y)\n  g()\n return x", 1, False),
        ("for y in x:\n  try:\n   model(y)\n  except KeyError:\n   g()\n return x", 1, False),
        ("for y in x:\n  try:\n   g()\n  except KeyError:\n   g()\n model(x)\n g()\n g()", 0, False),
        ("for y in x:\n  try:\n   return model(y)\n  except KeyError:\n   g()", 0, False),
        ("for y in x:\n  for z in y:\n   model(z)", 2, False),
        ("while x:\n  with g():\n   x = model(x)\n return x", 1, True),
        ("return [model(y) for y in x]", 1, False),
    ],
)
def test_a_loop_is_told_from_the_way_back_out_of_a_handler(body, loops, is_carried):
    codes = [compile(f"def f(x):\n {body}", "app.py", "exec")]
    while "model" not in codes[-1].co_names:
        codes += [each for each in codes[-1].co_consts if hasattr(each, "co_names")]
    instructions = list(dis.get_instructions(codes[-1]))
    start = next(each.offset for each in instructions if each.argval == "model")
    call = next(each for each in instructions if each.opname == "CALL" and each.offset > start)
    assert _read_code(codes[-1], call.offset) == (loops, is_carried)
    assert _read_code(codes[-1], call.offset + 2)[0] == loops


def test_an_await_is_no_loop():
    async def handle(work):
        return await work

    send = next(each for each in dis.get_instructions(handle) if each.opname == "SEND")
    assert _read_code(handle.__code__, send.offset) == (0, False)


def test_a_comprehension_has_the_name_of_its_function():
    source = "def f():\n    return next(next(here() for _ in 'a') for _ in 'b')\n"
    source += "names = f(), next(here() for _ in 'c')"
    found = {"here": lambda: function_name(sys._getframe(1).f_code)}
    exec(source, found)
    assert found["names"] == ("f", "<module>")


def test_only_pythons_own_folders_of_packages_hold_installed_code():
    assert is_programs_file("/srv/ml-packages/app.py")
    assert not is_programs_file("/srv/venv/site-packages/app.py")
