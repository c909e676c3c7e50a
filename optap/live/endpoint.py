"""The metrics endpoint of `optap run --prometheus`, which is a process of its own.

So the program gets no socket, no server thread and no import of prometheus-client, a scrape takes none of its
time, and the sums outlive any one worker.
"""

from __future__ import annotations

import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

from optap.live.isolation import ROOT
from optap.live.settings import unobserved_environment, wait_for_metrics_holders

_SERVE = "import sys; sys.path.insert(0, sys.argv.pop(1)); from optap.live.endpoint import serve; serve()"
_BIND_ATTEMPTS, _POLL_S = 10, 0.1
_CLIENT_TIMEOUT_S = 30


def listening_socket(host: str, port: int) -> socket.socket:
    """Bind the port. It tries for a second, since the endpoint of a program that just ended may hold it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for _ in range(_BIND_ATTEMPTS):
        with suppress(OSError):
            return socket.create_server((host, port), family=family)
        time.sleep(_POLL_S)
    return socket.create_server((host, port), family=family)


def start_endpoint(listener: socket.socket) -> str:
    """Serve on the socket for as long as the program lives, and return the folder for the metrics."""
    folder = tempfile.mkdtemp(prefix="optap-metrics-")
    command = [sys.executable, "-P", "-c", _SERVE, ROOT, folder, str(listener.fileno()), str(os.getpid())]
    # Started through a child that ends at once, so that the program has no child that it does not know.
    if not (child := os.fork()):
        try:
            subprocess.Popen(
                command,
                env=unobserved_environment(),
                cwd="/",
                pass_fds=[listener.fileno()],
                start_new_session=True,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        finally:
            os._exit(0)
    with suppress(ChildProcessError):  # if SIGCHLD is ignored
        os.waitpid(child, 0)
    listener.close()
    return folder


def serve() -> None:
    """The endpoint's process. Its arguments are the folder, the socket's descriptor and the program's ID."""
    folder, descriptor, program = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        _serve_in_background(socket.socket(fileno=descriptor), folder)
        _wait_for(program)
        wait_for_metrics_holders(folder)  # a server may have put itself in the background
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def _serve_in_background(listener: socket.socket, folder: str) -> None:
    import threading
    from http.server import ThreadingHTTPServer

    from prometheus_client import CollectorRegistry, MetricsHandler

    from sinks.prometheus.collector import FolderCollector

    registry = CollectorRegistry()
    registry.register(FolderCollector(folder))
    handler = type("Handler", (MetricsHandler,), {"registry": registry, "timeout": _CLIENT_TIMEOUT_S})
    server = ThreadingHTTPServer(listener.getsockname()[:2], handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, daemon=True).start()


def _wait_for(pid: int) -> None:
    import psutil

    with suppress(AttributeError, OSError):  # Linux alone has this
        select.select([os.pidfd_open(pid)], [], [])
        return
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_S)
