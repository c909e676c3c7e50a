"""A FastAPI service that knows nothing of optap. MODEL names its .tflite file."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection


def make_app():
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter
    from fastapi import FastAPI

    app = FastAPI()
    interpreter = Interpreter(os.environ["MODEL"], num_threads=1)
    interpreter.allocate_tensors()
    (image,), (scores,) = interpreter.get_input_details(), interpreter.get_output_details()
    pixels = np.random.default_rng(0).random(image["shape"], np.float32)

    @app.get("/")
    async def classify():
        interpreter.set_tensor(image["index"], pixels)
        interpreter.invoke()
        return interpreter.get_tensor(scores["index"]).tolist()

    return app


@contextmanager
def serving(prefix, model, *options, env=None, **popen):
    """Start it under gunicorn on loopback. Yield the master and a function that makes one request."""
    root = os.path.dirname(os.path.dirname(__file__))  # noqa: PTH120
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # Connections inherit this. Without it, a response in two writes can wait 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = [sys.executable, "-m", "gunicorn", "-k", "uvicorn.workers.UvicornWorker", *options]
        server += ["--no-control-socket", "--keep-alive", "60", "--bind", f"fd://{listener.fileno()}"]
        master = subprocess.Popen(
            [*map(str, prefix), *server, "tests.service:make_app()"],
            env={**os.environ, "PYTHONPATH": root, "MODEL": str(model), **(env or {})},
            pass_fds=[listener.fileno()],
            **popen,
        )
        connection = HTTPConnection(*listener.getsockname(), timeout=120)

    def request():
        connection.request("GET", "/")
        response = connection.getresponse()
        assert response.status == 200
        return response.read()

    try:
        yield master, request
    finally:
        connection.close()
        master.terminate()
        master.wait(120)
