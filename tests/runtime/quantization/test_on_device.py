import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from filelock import FileLock

from instrument import Every, Observer, OptapError
from runtime import Config, Session, sample
from runtime.model.loading import load_model
from runtime.quantization import Report, State, quantize_on_device
from runtime.quantization.worker import JobFolder
from runtime.training import Trainer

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


def quantize_in(workspace):
    with Session(sample.MODEL, Config(workspace=workspace)) as session:
        job = quantize_on_device(session, sample=Every(1), kept_samples=50, max_runs=200)
        serve_until_done(session, job)
        return job.state, job.report, session.run(IMAGES[:1])[0].tolist()


def progress_in(workspace):
    return JobFolder(workspace / "quantization" / load_model(sample.MODEL).hash)


def test_processes_that_share_a_workspace_serve_one_model(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        first, second = pool.map(quantize_in, [tmp_path] * 2)
    assert first == second
    assert first[0] is State.SWAPPED


def test_waiting_for_another_process_can_be_cancelled(tmp_path):
    progress = progress_in(tmp_path)
    progress.save_samples([[IMAGES[:1]]])
    progress.ranges.touch()
    progress.recorded.touch()
    with FileLock(progress.lock), Session(sample.MODEL, Config(workspace=tmp_path)) as session:
        job = quantize_on_device(session, kept_samples=1)
        assert not job.wait(0.3)
        assert not progress.quantized_model.exists()
        job.cancel()
        assert job.wait(30)
    assert job.state is State.CANCELLED


def test_a_slower_process_does_not_replace_more_samples_with_fewer(tmp_path):
    progress = progress_in(tmp_path)
    for count in (3, 2):
        progress.save_samples([[IMAGES[:1]]] * count)
    assert len(progress.load_samples()) == 3


def test_pickled_samples_count_as_absent(tmp_path):
    progress = JobFolder(tmp_path)
    np.savez(progress.samples, **{"0.0": np.array([1.0], object)})
    assert progress.load_samples() == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_job_is_cancelled_in_a_forked_child_alone():
    with Session(sample.MODEL) as session:
        job = quantize_on_device(session)
        if not (child := os.fork()):
            os._exit(0 if job.wait(0) and job.state is State.CANCELLED else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert job.state is State.SAMPLING
    assert job.wait(30)


def test_after_training_the_new_weights_are_quantized(tmp_path):
    assert quantize_in(tmp_path)[0] is State.SWAPPED
    with Session(sample.MODEL, Config(workspace=tmp_path)) as session:
        Trainer(session, loss="cross-entropy", last=2).step(IMAGES[:8], LABELS[8:16])
        job = quantize_on_device(session)
        assert job.state is State.SAMPLING
    assert job.wait(30)


def test_an_onnx_model_is_refused_at_once(corpus):
    with Session(corpus / "models/magika_v3_3.onnx") as session, pytest.raises(OptapError, match="ONNX"):
        quantize_on_device(session)


def test_a_verdict_without_outputs_is_still_read(tmp_path):
    progress, report = JobFolder(tmp_path), Report(10, 0, 1.0, 30, 4, 1, 100, 50, ())
    progress.quantized_model.write_bytes(b"model")
    progress.save_verdict(report)
    verdict = json.loads(progress.verdict.read_text())
    del verdict["report"]["outputs"]
    progress.verdict.write_text(json.dumps(verdict))
    assert progress.load_verdict() == report


def train(session):
    Trainer(session, loss="cross-entropy", last=2, rate=0.1).step(IMAGES[:8], LABELS[8:16])
    return session.run(IMAGES[:1])[0]


def test_training_while_it_quantizes_fails_the_job_and_keeps_the_new_weights(tmp_path):
    progress = progress_in(tmp_path)
    with Session(sample.MODEL, Config(workspace=tmp_path)) as session:
        with FileLock(progress.lock):
            job = quantize_on_device(session, sample=Every(1), kept_samples=5, max_runs=50, min_sqnr_db=0)
            for image in itertools.cycle(IMAGES):
                if job.state is not State.SAMPLING:
                    break
                session.run(image[None])
            trained = train(session)
        assert job.wait(120)
        assert job.state is State.FAILED
        assert "trained meanwhile" in str(job.error)
        assert np.array_equal(session.run(IMAGES[:1])[0], trained)


@pytest.mark.parametrize("kept_samples", [1, 1000])
def test_training_while_it_samples_fails_the_job_and_spoils_no_ranges(tmp_path, kept_samples):
    progress_in(tmp_path).save_samples([[IMAGES[:1]]])
    with Session(sample.MODEL, Config(workspace=tmp_path)) as session:
        job = quantize_on_device(session, sample=Every(1), kept_samples=kept_samples)
        train(session)
        serve_until_done(session, job)
        assert job.state is State.FAILED
        assert "trained meanwhile" in str(job.error)
    assert quantize_in(tmp_path)[0] is State.SWAPPED


def test_it_searches_before_it_rejects(tmp_path):
    _, plain, _ = quantize_in(tmp_path)
    progress = progress_in(tmp_path)
    progress.verdict.unlink()
    with Session(sample.MODEL, Config(workspace=tmp_path)) as session:
        job = quantize_on_device(session, kept_samples=50, min_sqnr_db=plain.sqnr_db + 3)
        assert job.wait(120)
    assert job.state is State.SWAPPED, job.error or job.report
    assert job.report.samples == 25
    assert job.report.damage
    assert progress.load_verdict() == job.report


def test_a_slower_result_serves_with_a_warning(tmp_path, caplog):
    files = progress_in(tmp_path)
    files.folder.mkdir(parents=True)
    files.quantized_model.write_bytes(sample.MODEL.read_bytes())
    files.save_verdict(Report(10, 0, 1.0, 30, 4, 1, 100, 150, ()))
    with Session(sample.MODEL, Config(workspace=tmp_path)) as session:
        assert quantize_on_device(session).state is State.SWAPPED
    assert "1.5 times as long" in caplog.text


def test_without_a_workspace_no_input_is_saved_and_cancelling_ends_the_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("runtime.quantization.on_device.write_quantized", endless_work)
    with Session(sample.MODEL) as session:
        job = quantize_on_device(session, sample=Every(1), kept_samples=30, max_runs=5)
        while not list(tmp_path.glob("*/scratch")) and not job.wait(0.002):
            session.run(IMAGES[:1])
        assert not list(tmp_path.glob("*/*.npz"))
        job.cancel()
        assert job.wait(30)
    assert (job.state, list(tmp_path.iterdir())) == (State.CANCELLED, [])


def endless_work(files, *_, progress):
    files.scratch.mkdir()
    time.sleep(600)


def test_a_program_that_ends_before_the_job_leaves_no_folder(tmp_path):
    program = "import runtime as r, runtime.sample as s, runtime.quantization as q\n"
    program += "q.quantize_on_device(r.Session(s.MODEL))"
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "TMPDIR": str(tmp_path)}, check=True)
    assert not list(tmp_path.glob("optap-quantization-*"))
