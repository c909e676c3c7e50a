import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from instrument import Every, Observer
from runtime import Config, Session, sample
from runtime.quantization import State, quantize_on_device

IMAGES, LABELS = sample.digits()


def serve_until_done(session, job):
    right, deadline_s = [], time.monotonic() + 120
    while not job.wait(0.002) and time.monotonic() < deadline_s:
        n = len(right) % len(IMAGES)
        right.append(session.run(IMAGES[n][None])[0].argmax() == LABELS[n])
    return right


def test_four_threads_serve_across_the_swap_and_a_restart_resumes(tmp_path):
    config = Config(workspace=tmp_path)
    with Session(sample.MODEL, config) as session, ThreadPoolExecutor(4) as pool:
        before = session.run(IMAGES[:1])[0]
        other = session.attach(Observer())
        job = quantize_on_device(session, sample=Every(1), max_runs=400)
        for served in [pool.submit(serve_until_done, session, job) for _ in range(4)]:
            assert np.mean(served.result()) > 0.9
        assert job.state is State.SWAPPED, job.error
        runs = other.runs
        after = session.run(IMAGES[:1])[0]
        assert other.runs == runs + 1
        assert not np.array_equal(before, after)
    with Session(sample.MODEL, config) as session:
        assert quantize_on_device(session, min_sqnr_db=150).state is State.REJECTED
        assert np.array_equal(session.run(IMAGES[:1])[0], before)
        resumed = quantize_on_device(session)
        assert (resumed.state, resumed.report) == (State.SWAPPED, job.report)
        assert np.array_equal(session.run(IMAGES[:1])[0], after)

    next(tmp_path.glob("quantization/*/int8.tflite")).write_bytes(b"damaged")
    with Session(sample.MODEL, config) as session:
        redone = quantize_on_device(session)
        assert redone.wait(120)
        assert redone.state is State.SWAPPED


def test_cancelling_or_closing_ends_it():
    with Session(sample.MODEL) as session:
        cancelled, orphaned = quantize_on_device(session), quantize_on_device(session)
        cancelled.cancel()
        assert cancelled.wait(30)
    assert orphaned.wait(30)
    assert cancelled.state is orphaned.state is State.CANCELLED
