"""Runs the `optap` command in a new process, without paying each time for the import of its libraries."""

import atexit
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_LIBRARIES = "numpy pandas pyarrow.compute pyarrow.dataset rich.table typer onnx ai_edge_litert.interpreter"


def run_forked(arguments, folder, environment):
    """Give what `subprocess.run` would. The process is a fork of a server that has only imported things."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", *_LIBRARIES.split(), "optap.cli.app", __name__])
    with tempfile.TemporaryDirectory() as scratch:
        streams = [Path(scratch, name) for name in ("stdout", "stderr")]
        process = context.Process(target=_as_the_command, args=(arguments, folder, environment, streams))
        process.start()
        process.join()
        return subprocess.CompletedProcess(arguments, process.exitcode, *(s.read_text() for s in streams))


def _as_the_command(arguments, folder, environment, streams):
    from optap.cli import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["optap", *arguments]
    try:
        main()
    finally:
        atexit._run_exitfuncs()  # which multiprocessing leaves out
