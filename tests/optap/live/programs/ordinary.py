"""Does what programs do around a model, and prints all that it sees. Its argument is the engine."""

import asyncio
import atexit
import gc
import logging
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import engines
import numpy as np

random.seed(0)
np.random.seed(0)
load = getattr(engines, sys.argv[1])()
serve = load()


def answer(value):
    return serve(value)


def in_a_child(function):
    if not (pid := os.fork()):
        os._exit(function() or 0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def seeded_numbers():
    return serve(random.random()), serve(np.random.rand()), random.random(), np.random.rand()


def the_process():
    time.sleep(0.2)  # for a writer to open its files
    with Path(os.devnull).open() as first:
        os.close(os.dup2(first.fileno(), first.fileno() + 1))
    return (
        [thread.name for thread in threading.enumerate()],
        [
            getattr(h, "__name__", h)
            for h in map(signal.getsignal, (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD))
        ],
        signal.pthread_sigmask(signal.SIG_BLOCK, []),
        signal.set_wakeup_fd(-1),
        logging.root.handlers,
        logging.root.level,
        gc.isenabled(),
        gc.get_threshold(),
        sys.getswitchinterval(),
        sys.gettrace(),
        sys.getprofile(),
        sys.path[1:],
        np.geterr(),
        pickle.loads(pickle.dumps(os.fork)) is os.fork,
    )


def no_unknown_children():
    try:
        return os.wait()
    except ChildProcessError as error:
        return error


def forks():
    return in_a_child(lambda: print(serve(), load()(2.0))), in_a_child(lambda: serve() and 5)


def a_pool():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(answer, [1.0, 2.0, 3.0])


def a_daemon():
    def close_everything():
        serve()
        time.sleep(0.2)
        os.closerange(3, 4096)
        paths = [Path(f"{os.getpid()}-{number}") for number in range(8)]
        for number, path in enumerate(paths):  # on the numbers that optap's files had, too
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), 768 + number)
        serve()
        time.sleep(0.5)  # the handler of SIGTERM cannot check its socket, so a thread must notice the loss
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    status = in_a_child(close_everything)
    return status, [path.stat().st_size for path in Path().glob("*-[0-7]")]


def timeouts():
    def give_up(number, frame):
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    for milliseconds in range(1, 30):
        try:
            signal.setitimer(signal.ITIMER_REAL, milliseconds / 3000)
            deadline_s = time.monotonic() + 5
            while time.monotonic() < deadline_s:
                serve()
            return "a timeout was lost"
        except TimeoutError:
            pass
    return serve()


def its_own_handler():
    def fail(number, frame):
        raise RuntimeError(frame.f_code.co_name)

    print(signal.signal(signal.SIGTERM, fail), signal.getsignal(signal.SIGTERM) is fail)
    try:
        signal.raise_signal(signal.SIGTERM)
    except RuntimeError:
        traceback.print_exc()
    return signal.signal(signal.SIGTERM, signal.SIG_DFL) is fail


def an_event_loop():
    async def main():
        stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        answers = [await asyncio.to_thread(serve, value) for value in (1.0, 2.0)]
        os.kill(os.getpid(), signal.SIGTERM)
        await stop.wait()
        return answers

    return asyncio.run(main())


def threads():
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda value: load()(value), [1.0, 2.0, 3.0]))


def subprocesses():
    shell = subprocess.run(
        ["sh", "-c", "grep -E 'SigBlk|SigIgn' /proc/self/status; exit 3"], capture_output=True
    )
    return shell.returncode, shell.stdout, subprocess.call([sys.executable, "-c", "1 / 0"])


def errors():
    try:
        load("absent")
    except Exception:
        traceback.print_exc()
    try:
        serve(1, np.int64)
    except Exception as error:
        warnings.warn(repr(error), stacklevel=1)


def late():
    threading.main_thread().join()
    print("late", load()(4.0))


for step in (
    seeded_numbers,
    the_process,
    no_unknown_children,
    forks,
    a_pool,
    a_daemon,
    timeouts,
    its_own_handler,
    an_event_loop,
    threads,
    subprocesses,
    errors,
    seeded_numbers,
):
    print(step.__name__, step())
atexit.register(lambda: print("at exit", serve()))
threading.Thread(target=late).start()
sys.exit(7)
