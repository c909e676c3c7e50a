"""A module whose functions `functions.py` imports."""

from textwrap import dedent as borrowed

__all__ = ["Base", "at_import", "borrowed"]


class Base:
    def inherited(self):
        return "inherited"


def at_import():
    pass


at_import()
