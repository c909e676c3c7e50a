"""A threaded service that knows nothing of optap. This module is also its gunicorn configuration."""

import queue
import signal
import threading

import numpy as np

from benchmarks.harness import CORPUS, RESNET

CASES = 64
KILLED, TERMINATED, RECYCLED = ENDINGS = (
    "SIGKILL",
    "SIGTERM with no handler",
    "SIGTERM with gunicorn's handler",
)

wsgi_app = f"{__name__}:make_app()"
worker_class, workers, threads = "gthread", 3, 4
preload_app = True
control_socket_disable = True

_identity = []


def ending_of(age):
    """How the worker that gunicorn started as its `age`th will be ended."""
    return ENDINGS[age % len(ENDINGS)]


def post_worker_init(worker):
    _identity.append(("Worker", f"{worker.pid} {worker.age}"))
    if ending_of(worker.age) == TERMINATED and worker.age > 1:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # The pool adds threads as they are needed, which would look like a leak.
    all_started = threading.Barrier(threads)
    for _ in range(threads):
        worker.tpool.submit(all_started.wait)


class Models:
    """Answers each numbered case with one run of a LiteRT or an ONNX model, on inputs of the case's shape."""

    def __init__(self):
        import onnxruntime
        from ai_edge_litert.interpreter import Interpreter

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(CORPUS / "models" / "silero_vad.onnx", options)
        self._interpreters = queue.SimpleQueue()
        for _ in range(threads):
            self._interpreters.put(Interpreter(str(RESNET), num_threads=1))

    def answer(self, case):
        random = np.random.default_rng(case)
        if case % 2:
            return self._classify(255 * random.random((1 + case % 3, 32, 32, 3), np.float32))
        return self._detect_speech(random.random((1 + case % 7, 512), np.float32) - 0.5)

    def _classify(self, images):
        interpreter = self._interpreters.get()
        try:
            (image,), (scores,) = interpreter.get_input_details(), interpreter.get_output_details()
            interpreter.resize_tensor_input(image["index"], images.shape)
            interpreter.allocate_tensors()
            interpreter.set_tensor(image["index"], images)
            interpreter.invoke()
            return interpreter.get_tensor(scores["index"]).tobytes()
        finally:
            self._interpreters.put(interpreter)

    def _detect_speech(self, sound):
        feeds = {"input": sound, "state": np.zeros((2, len(sound), 128), np.float32), "sr": np.array(16_000)}
        return b"".join(output.tobytes() for output in self._session.run(None, feeds))


def make_app():
    models = Models()

    def app(request, start_response):
        answer = models.answer(int(request["PATH_INFO"][1:]))
        start_response("200 OK", [("Content-Length", str(len(answer))), *_identity])
        return [answer]

    return app
