"""Fills the reference page from the source while the site is built.

A page asks for its content with a comment, which a repository host does not show: `<!-- commands -->`,
`<!-- api: PACKAGE [NAME...] -->`, or `<!-- packages: PACKAGE... -->` for a section on each.
"""

from __future__ import annotations

import contextlib
import importlib.util
import io
import os
import re
from unittest import mock

import typer

from optap.cli.app import build_app
from optap.cli.run import run

_HELP_COLUMNS = 90


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = re.sub(r"^<!-- commands -->$", lambda _: _commands(), markdown, flags=re.MULTILINE)
    markdown = re.sub(
        r"^<!-- packages: (.+) -->$", lambda found: _sections(found[1].split()), markdown, flags=re.MULTILINE
    )
    return re.sub(
        r"^<!-- api: (.+) -->$", lambda found: _api(*found[1].split()), markdown, flags=re.MULTILINE
    )


def _sections(packages: list[str]) -> str:
    return "\n\n".join(f"## {package}\n\n{_api(package)}" for package in packages)


def _api(package: str, *only: str) -> str:
    """A request to mkdocstrings for each name that the package exports, or for the given ones."""
    names = only or sorted(importlib.import_module(package).__all__, key=str.lower)
    return "\n\n".join(f"::: {_unambiguous(package, name)}" for name in names)


def _unambiguous(package: str, name: str) -> str:
    """A function such as `runtime.tap` shares its path with its module, which mkdocstrings would show."""
    path = f"{package}.{name}"
    return f"{path}.{name}" if importlib.util.find_spec(path) else path


def _commands() -> str:
    """What `--help` prints, for `optap` itself and for each command."""
    commands = [[], *([name] for name in typer.main.get_command(build_app()).commands)]
    return "\n\n".join(
        f"## {' '.join(['optap', *words])}\n\n```text\n{_help(words)}```" for words in commands
    )


def _help(words: list[str]) -> str:
    with (
        mock.patch.dict(os.environ, COLUMNS=str(_HELP_COLUMNS), NO_COLOR="1"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.suppress(SystemExit),
    ):
        if words == ["run"]:  # it has a parser of its own
            run(["--help"])
        build_app()([*words, "--help"], prog_name="optap", terminal_width=_HELP_COLUMNS)
    return printed.getvalue()
