"""Starts the worker at the lowest priority, and waits for it."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from runtime.quantization.errors import QuantizationError
from runtime.quantization.judging import Target

_POLL_S = 0.1
_LOWEST_PRIORITY = 19


def run_worker(folder: Path, model_hash: str, target: Target, cancelled: threading.Event) -> None:
    """Run the worker until it has written the verdict. If `cancelled` is set first, kill it and return."""
    log = folder / "worker.log"
    search_path = os.pathsep.join(entry or str(Path.cwd()) for entry in map(str, sys.path))
    with log.open("wb") as output:
        process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "runtime.quantization.worker",
                *map(str, (folder, model_hash, *target)),
            ],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, "PYTHONPATH": search_path, "OPENBLAS_NUM_THREADS": "1"},
            creationflags=getattr(subprocess, "IDLE_PRIORITY_CLASS", 0),
        )
    if hasattr(os, "setpriority"):
        with suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, process.pid, _LOWEST_PRIORITY)
    while process.poll() is None:
        if cancelled.wait(_POLL_S):
            process.kill()
            process.wait()
            return
    if process.returncode:
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise QuantizationError(f"the quantizing process ended with status {process.returncode}: {last_line}")
