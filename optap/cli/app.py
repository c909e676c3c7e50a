"""Puts the subcommands together, and turns a user's error into one line and exit status 2."""

import logging
import os
import sys
import warnings
from typing import NoReturn

import typer

from instrument import OptapError
from optap.cli import (
    calibrate,
    compare,
    demo,
    diff,
    export,
    inspect,
    profile,
    ps,
    quantize,
    record,
    report,
    seal,
    summary,
    top,
    train,
)
from optap.cli.engine_chatter import without_chatter
from optap.cli.options import common_options
from optap.cli.run import HELP as RUN_HELP
from optap.cli.run import run as start_program
from sinks.text import printable

_USER_ERROR = 2


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Tap a neural network while it serves.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(common_options)
    unparsed = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command("run", short_help=RUN_HELP, context_settings=unparsed, add_help_option=False)(_run_program)
    for command in (
        without_chatter(demo.demo),
        without_chatter(profile.profile),
        ps.ps,
        record.record,
        top.top,
        summary.summary,
        diff.diff,
        without_chatter(compare.compare),
        report.report,
        export.export,
        seal.seal,
        without_chatter(inspect.inspect),
        without_chatter(calibrate.calibrate),
        without_chatter(quantize.quantize),
        without_chatter(train.train),
    ):
        # A short help that is given is wrapped; one that is derived is cut to the line.
        app.command(short_help=(command.__doc__ or "").partition("\n\n")[0])(command)
    return app


def run() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    logging.getLogger("optap").addHandler(_Warnings(logging.WARNING))
    warnings.showwarning = lambda message, *where, **more: _complain(f"warning: {message}")
    try:
        build_app()(prog_name="optap")
    except OptapError as error:
        _refuse(str(error))
    except OSError as error:
        _refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        _refuse("there is not enough memory for this; free some, or give a smaller model, input or log")
    except UnicodeEncodeError as error:
        if error.reason != "surrogates not allowed":  # how Python holds the bytes of a name that is not UTF-8
            raise
        _refuse(f"the name {error.object} is not UTF-8; rename it")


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
