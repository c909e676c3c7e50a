"""A service with stalls planted in a few of its requests.

Its arguments are a model, the number of requests, and the number of stalls of each kind.
"""

import gc
import os
import queue
import random
import subprocess
import sys
import threading
import time

import numpy as np
import onnxruntime

import optap

STALL_S = 0.08
HOGS = 8
HOG = """
import os, sys, time
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
print(flush=True)
for line in sys.stdin:
    while time.monotonic() < float(line):
        pass
"""


def tokenize():
    end_s = time.thread_time() + STALL_S
    while time.thread_time() < end_s:
        pass


def look_up():
    time.sleep(STALL_S)


def rebuild_index():
    """One native call, which keeps the interpreter lock."""
    while orders.get():
        sum(range(numbers))


def meet_lock_holder():
    orders.put(True)
    while not orders.empty():
        os.sched_yield()  # it lets go of the lock, as any I/O does


def meet_hogs():
    """Stay ready to run on a core that other processes want too."""
    cores, end_s = os.sched_getaffinity(0), time.monotonic() + STALL_S
    os.sched_setaffinity(0, {min(cores)})
    for hog in hogs:
        os.write(hog.stdin.fileno(), b"%f\n" % end_s)
    while time.monotonic() < end_s:
        os.sched_yield()
    os.sched_setaffinity(0, cores)


STALLS = {
    "in the model": lambda: None,
    "in Python": tokenize,
    "in a sleep": look_up,
    "in the collector": gc.collect,
    "by a CPU hog": meet_hogs,
    "by a thread that holds the lock": meet_lock_holder,
}


def handle(stall):
    with optap.request("predict", planted=stall):
        if stall:
            STALLS[stall]()
        session.run(None, {"x": x, "scales": huge if stall == "in the model" else usual})


def times_for_a_stall(function):
    start_s = time.thread_time()
    function()
    return STALL_S / (time.thread_time() - start_s)


if __name__ == "__main__":
    model, requests, each = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    x = np.ones((1, session.get_inputs()[0].shape[1]), np.float32)
    usual, huge = np.array([1, 1], np.float32), np.array([100, 1], np.float32)
    session.run(None, {"x": x, "scales": usual})
    huge[0] *= times_for_a_stall(lambda: session.run(None, {"x": x, "scales": huge}))
    numbers = round(100_000 * times_for_a_stall(lambda: sum(range(100_000))))
    catalogue = [[0] * 100_000 for _ in range(100)]  # a full collection has to go through these
    orders = queue.SimpleQueue()
    threading.Thread(target=rebuild_index, daemon=True).start()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {}}
    hogs = [subprocess.Popen([sys.executable, "-S", "-c", HOG], **pipes) for _ in range(HOGS)]
    for hog in hogs:
        hog.stdout.readline()
    planted = random.Random(0).sample(range(100, requests), each * len(STALLS))
    stalls = dict(zip(planted, list(STALLS) * each, strict=True))
    for number in range(requests):
        handle(stalls.get(number))
    for hog in hogs:
        hog.communicate()
