"""The `optap` command. Each subcommand has a module, and loads heavy libraries only when it runs."""

from __future__ import annotations

import logging
import os
import sys
import warnings

import typer

from instrument import OptapError
from runtime.cli import calibrate, demo, diff, export, inspect, profile, quantize, report, summary, train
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
    for command in (
        demo.demo,
        profile.profile,
        summary.summary,
        diff.diff,
        report.report,
        export.export,
        inspect.inspect,
        calibrate.calibrate,
        quantize.quantize,
        train.train,
    ):
        app.command()(command)
    return app


def main() -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    logging.getLogger("optap").addHandler(_Warnings(logging.WARNING))
    warnings.showwarning = lambda message, *where, **more: _complain(f"warning: {message}")
    try:
        build_app()(prog_name="optap")
    except OptapError as error:
        _complain(str(error))
        sys.exit(_USER_ERROR)
    except OSError as error:
        _complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(_USER_ERROR)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR:  # a command raises its observers' errors itself
            _complain(f"warning: {record.getMessage()}")


def _complain(message: str) -> None:
    print(f"optap: {printable(' '.join(message.split()))}", file=sys.stderr)
