"""Puts the subcommands together, and keeps their stderr plain: a user's error is one line and status 2."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Annotated, NoReturn

import typer

import optap
from instrument import OptapError
from optap.cli import (
    calibrate,
    compare,
    demo,
    diff,
    inspect,
    logs,
    profile,
    ps,
    quantize,
    record,
    top,
    train,
    tune,
)
from optap.cli.run import HELP as RUN_HELP
from optap.cli.run import run as start_program
from optap.live.protocol import RequestError
from runtime import AccuracyError
from sinks.text import printable

_STDERR = 2
_PATIENCE_S = 2

# A session of onnxruntime logs only if its options ask for that, so only the default logger is filtered.
_FILTER = r"""
import re, sys
announcement = re.compile(rb"(INFO|VERBOSE|WARNING): |.{0,60}\[[VIW]:onnxruntime:Default,")
for line in sys.stdin.buffer:
    if not announcement.match(line):
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()
"""

_FAILED_RESULT, _USER_ERROR = 1, 2


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Tap a neural network while it serves.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_common_options)
    unparsed = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command("run", short_help=RUN_HELP, context_settings=unparsed, add_help_option=False)(_run_program)
    for command in (
        without_engine_logs(demo.demo),
        without_engine_logs(profile.profile),
        ps.ps,
        record.record,
        top.top,
        logs.summary,
        diff.diff,
        without_engine_logs(compare.compare),
        without_engine_logs(tune.tune),
        logs.report,
        logs.export,
        logs.seal,
        without_engine_logs(inspect.inspect),
        without_engine_logs(calibrate.calibrate),
        without_engine_logs(quantize.quantize),
        without_engine_logs(train.train),
    ):
        # A short help that is given is wrapped; one that is derived is cut to the line.
        kind = tune.WithCommand if command.__name__ == "tune" else None
        app.command(cls=kind, short_help=(command.__doc__ or "").partition("\n\n")[0])(command)
    return app


def run() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    logging.getLogger("optap").addHandler(_Warnings(logging.WARNING))
    warnings.showwarning = lambda message, *where, **more: _complain(f"warning: {message}")
    try:
        build_app()(prog_name="optap")
    except AccuracyError as error:
        _complain(str(error))
        sys.exit(_FAILED_RESULT)
    except (OptapError, RequestError) as error:
        _refuse(str(error))
    except OSError as error:
        _refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        _refuse("there is not enough memory for this; free some, or give a smaller model, input or log")
    except UnicodeEncodeError as error:
        if error.reason != "surrogates not allowed":  # how Python holds the bytes of a name that is not UTF-8
            raise
        _refuse(f"the name {error.object} is not UTF-8; rename it")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"optap {optap.__version__}")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """The options that come before a command's name."""


def _run_program(context: typer.Context) -> None:
    start_program(context.args)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR:  # a command raises its observers' errors itself
            _complain(f"warning: {record.getMessage()}")


def _refuse(message: str) -> NoReturn:
    _complain(message)
    sys.exit(_USER_ERROR)


def _complain(message: str) -> None:
    print(f"optap: {printable(' '.join(message.split()))}", file=sys.stderr)


@contextmanager
def _engine_logs_dropped() -> Iterator[None]:
    """Keep the engines' announcements out of the output of a command that runs a model in this process.

    The engines write straight to the process's stderr, and LiteRT has no switch for that. So a small process
    reads that stream and passes on all other lines. Unlike a thread, it outlives an engine that aborts, whose
    last words are the ones that matter. What Python itself prints is not filtered.
    """
    if (stream := sys.__stderr__) is None or stream is not sys.stderr:  # closed, or in a caller's hands
        yield
        return
    stream.flush()
    with os.fdopen(os.dup(_STDERR), "w", 1, stream.encoding, "backslashreplace") as real:
        # In a session of its own, so that Ctrl-C does not reach it.
        reader = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _FILTER],
            stdin=subprocess.PIPE,
            stdout=real,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert reader.stdin
        with reader.stdin:
            os.dup2(reader.stdin.fileno(), _STDERR)
        try:
            with redirect_stderr(real):
                yield
        finally:
            os.dup2(real.fileno(), _STDERR)
            with suppress(subprocess.TimeoutExpired):  # a child of ours may still hold the pipe
                reader.wait(_PATIENCE_S)


without_engine_logs = _engine_logs_dropped()
"""The same, as a command's decorator."""
