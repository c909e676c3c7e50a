"""`optap run`. It is parsed without typer, because whatever it imports delays the program's start."""

from __future__ import annotations

import argparse
import os
import re
import signal
from collections.abc import Sequence
from typing import NoReturn

from optap.live.safeguards import say
from optap.live.settings import DEFAULT_BUDGET, MAX_SIZE_HELP, Settings, size_limit

HELP = "Start a Python program with every model in it, and in its child processes, tapped."
_IDLE = (
    "Every call and every request is recorded; --every and --budget choose only the detail."
    " Without --out, --prometheus or --otel, the program waits for `optap record` or `optap top`."
)
_HOST = r"[A-Za-z0-9_.-]*|\[[0-9A-Fa-f:.]+\]"
_USER_ERROR = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(message)
        raise SystemExit(_USER_ERROR)


def run(arguments: Sequence[str]) -> NoReturn:
    """Become the program, so that its process ID, streams, signals and exit status are the command's."""
    parser = _parser()
    options = parser.parse_args(arguments)
    command = options.command[options.command[:1] == ["--"] :]
    if not command or not command[0]:
        parser.error("give the program to start, as in: optap run --out log -- python app.py")
    has_sink = options.out is not None or options.prometheus or options.otel
    if not has_sink and (options.every, options.budget) != (None, None):
        parser.error("--every and --budget say which calls get detail; add --out LOG, --prometheus or --otel")
    if options.every is not None and options.every < 1:
        parser.error(f"--every must be at least 1, not {options.every}")
    if options.budget is not None and not 0 < options.budget <= 1:
        parser.error(f"--budget is a share above 0 and at most 1, such as 0.02, not {options.budget:g}")
    if options.otel and not _is_installed("opentelemetry.sdk.trace"):
        parser.error("--otel needs: pip install opentelemetry-sdk opentelemetry-exporter-otlp-proto-http")
    metrics = _serve_metrics(parser, *options.prometheus) if options.prometheus else None
    try:
        out = None if options.out is None else _log_folder(options.out)
        limit = size_limit(out, options.max_size)
    except OSError as error:
        parser.error(f"cannot write a log in {options.out}: {error.strerror}; give --out another folder")
    except ValueError as error:  # a UsageError, whose package is too slow to import on every start
        parser.error(" ".join(str(error).split()))
    if flag := flag_that_skips_the_bootstrap(command):
        say(f"warning: the program runs unobserved, because {flag} keeps Python from loading optap")
    for name in "SIGPIPE", "SIGXFSZ":  # Python ignores these, and the program would inherit that
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    settings = Settings(out, options.every, options.budget, metrics, options.otel, *limit)
    settings = settings._replace(requests=" ".join(dict.fromkeys(options.request)), since=_now_if_used(out))
    try:
        os.execvpe(command[0], command, settings.environment())
    except OSError as error:
        parser.error(why_not_started(command, error))


def why_not_started(command: Sequence[str], error: OSError) -> str:
    fix = f"try: python {command[0]}" if command[0].endswith(".py") else "check its name and the PATH"
    return f"cannot start {command[0]}: {error.strerror}; {fix}"


def _parser() -> _Parser:
    usage = "optap run [OPTIONS] -- COMMAND..."
    parser = _Parser(usage=usage, description=HELP, epilog=_IDLE, allow_abbrev=False)
    parser.add_argument("--out", metavar="LOG", help="Record to this folder or URI.")
    parser.add_argument("--max-size", metavar="SIZE", help=MAX_SIZE_HELP)
    parser.add_argument(
        "--prometheus",
        metavar="[HOST:]PORT",
        type=_address,
        help="Serve metrics on this port, on loopback unless a host is given.",
    )
    parser.add_argument("--otel", action="store_true", help="Send the recorded runs as OpenTelemetry spans.")
    parser.add_argument(
        "--request",
        metavar="MODULE:FUNCTION",
        type=_function,
        action="append",
        default=[],
        help="Make each call of this function a request; repeatable. HTTP requests need no option.",
    )
    sampling = parser.add_mutually_exclusive_group()
    sampling.add_argument("--every", metavar="N", type=int, help="Time the operators of one call in N.")
    sampling.add_argument(
        "--budget",
        metavar="F",
        type=float,
        help=f"Time the operators of as many calls as add this share of time; by default {DEFAULT_BUDGET}.",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="The program and its arguments.")
    return parser


def _address(given: str) -> tuple[str, int]:
    host, _, port = given.rpartition(":")
    if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 2**16 or not re.fullmatch(_HOST, host):
        raise argparse.ArgumentTypeError(f"give a port, as in 9464 or 0.0.0.0:9464, not {given!r}")
    return host.strip("[]") or "127.0.0.1", int(port)


def _function(given: str) -> str:
    module, _, name = given.partition(":")
    if module.endswith(".py") or not all(map(str.isidentifier, [*module.split("."), *name.split(".")])):
        examples = "__main__:handle or shop.search:Ranker.rank"
        raise argparse.ArgumentTypeError(f"give MODULE:FUNCTION, as in {examples}, not {given!r}")
    return given


def _serve_metrics(parser: _Parser, host: str, port: int) -> str:
    from optap.live.endpoint import listening_socket, start_endpoint

    if not _is_installed("prometheus_client"):
        parser.error("--prometheus needs: pip install prometheus-client")
    try:
        listener = listening_socket(host, port)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        parser.error(f"cannot serve metrics on {host}:{port}: {cause}; give --prometheus another address")
    try:
        return start_endpoint(listener)
    except OSError as error:
        parser.error(f"--prometheus needs a temporary folder: {error.strerror}; set TMPDIR")


def _is_installed(module: str) -> bool:
    from importlib.util import find_spec

    try:
        return find_spec(module) is not None
    except ImportError:  # a package that it lies in is missing
        return False


def _log_folder(given: str) -> str:
    """Make the folder now, so that a mistake stops the command and not the recording."""
    import errno
    from pathlib import Path

    if not given:
        raise OSError(errno.EINVAL, "it has no name")
    if ":/" in given:
        from sinks.arrow.reader import LogFolder

        if (local := LogFolder.created(given).local) is None:
            return given
        given = str(local)
    events = Path(given).absolute() / "events"
    events.mkdir(parents=True, exist_ok=True)
    if not os.access(events, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    return str(events.parent)


def _now_if_used(log: str | None) -> str | None:
    """Return the moment that parts this command's runs from those that a local log holds already."""
    if not (log and os.path.isdir(f"{log}/sources")):  # noqa: PTH112
        return None
    from datetime import UTC, datetime

    return datetime.now(UTC).replace(tzinfo=None).isoformat(timespec="milliseconds")


def flag_that_skips_the_bootstrap(command: Sequence[str]) -> str | None:
    for argument in command[1:] if re.search(r"(^|/)python[\d.]*$", command[0]) else ():
        if re.match(r"-[bBdiOPqsuvx]*[EIS]", argument):
            return argument
        if not re.fullmatch(r"-[bBdiOPqsuvx]+", argument):
            break
    return None
