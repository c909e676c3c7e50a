"""Logs at URIs: file://, and a real S3-compatible server on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pyarrow.dataset
import pytest
from pyarrow import fs

from instrument import Bus, OptapError, TracingObserver
from runtime import sample
from sinks import ArrowSink, ChromeTraceSink, ReplaySink, export, summarize
from tests.conftest import ROOT
from tests.recorder import serve
from tests.sinks.arrow.test_log import write_log

KEY, SECRET = "made-up-key", "made-up-secret"
PORTS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]

FORK_AND_EXIT_UNCLOSED = """
import multiprocessing, sys
from instrument import Bus, TracingObserver
from sinks import ArrowSink
from tests.recorder import serve
bus, log = Bus(), ArrowSink(sys.argv[1])
bus.attach(TracingObserver(log))
serve(bus, 2)
log.flush()
worker = multiprocessing.get_context("fork").Process(target=serve, args=[bus, 30])
worker.start()
worker.join()
serve(bus, 400)
"""


@pytest.fixture(scope="module")
def uri(tmp_path_factory):
    """Gives the URI of a folder in the server's one bucket."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS, which .ci/tools installs")
    folder = tmp_path_factory.mktemp("s3")
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in PORTS]
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += ["-s3.config=users.json", "-s3.port.iceberg=0", "-master.peers=none", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in zip(PORTS, ports, strict=True)]
    options = f"region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{ports[0]}"
    environment = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # a second volume takes 15 seconds
    with (
        pytest.MonkeyPatch.context() as patch,
        (folder / "server.log").open("w") as output,
        subprocess.Popen(command, cwd=folder, env=environment, stderr=output, stdout=output) as server,
    ):
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        try:
            make_bucket(f"s3://{KEY}:{SECRET}@logs?{options}&allow_bucket_creation=true", ports[0], server)
            yield lambda name, secret=SECRET: f"s3://{KEY}:{secret}@logs/{name}?{options}"
        finally:
            server.kill()
            for leftover in (path for port in ports for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock")):
                leftover.unlink()


def make_bucket(uri, port, server):
    deadline_s = time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline_s:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            filesystem, bucket = fs.FileSystem.from_uri(uri)
            filesystem.create_dir(bucket)
            with filesystem.open_output_stream(f"{bucket}/ready") as stream:
                stream.write(b"yes")
            return
        time.sleep(0.05)
    pytest.fail("the server did not start")


def python(*arguments, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and not any(folder.iterdir()), result.stderr
    return result


def test_flushed_runs_are_in_the_store_for_any_reader(uri):
    bus, (filesystem, root) = Bus(strict=True), fs.FileSystem.from_uri(uri("flushed"))
    with ArrowSink(uri("flushed")) as log, bus.attach(TracingObserver(log)):
        for runs in 5, 10:
            serve(bus, 5, bus.describe_model("net", "abc"))
            assert log.flush()
            events = pyarrow.dataset.dataset(f"{root}/events", format="arrow", filesystem=filesystem)
            assert (events.count_rows(), len(events.files)) == (3 * runs, 1)
        assert "not closed" in summarize(uri("flushed")).notes[0]
    summary = summarize(uri("flushed"))
    assert (summary.runs, summary.notes, summary.sections["name"].to_pylist()) == (10, (), ["net"])


def test_a_program_and_its_fork_keep_their_runs_without_closing(uri, tmp_path):
    assert not python("-c", FORK_AND_EXIT_UNCLOSED, uri("forks"), folder=tmp_path).stderr
    summary = summarize(uri("forks"))
    assert (summary.runs, summary.notes) == (432, ())


def test_profile_writes_to_the_store(uri, tmp_path):
    python("-m", "optap", "profile", sample.MODEL, "--runs", 3, "--out", uri("profile"), folder=tmp_path)
    assert summarize(uri("profile")).runs == 3


def test_a_wrong_key_or_a_cap_is_refused_and_no_secret_is_shown(uri):
    with pytest.raises(OptapError, match="cannot write a log in s3://logs/") as refusal:
        ArrowSink(uri("refused", secret="another-secret"))
    assert "another-secret" not in str(refusal.value)
    with pytest.raises(OptapError, match="lifecycle"):
        ArrowSink(uri("refused"), max_total_bytes=10**6)


def test_a_file_uri_is_a_local_log_and_other_outputs_refuse_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = (tmp_path / "my log").as_uri()
    write_log(log, 3)
    assert summarize(log).runs == 3
    for write in ChromeTraceSink, ReplaySink, lambda out: export(log, out, format="csv"):
        with pytest.raises(OptapError, match="URI"):
            write((tmp_path / "out").as_uri())
    with pytest.raises(OptapError, match="URI"):
        ArrowSink(tmp_path / "s3://bucket/log")
    assert os.listdir() == ["my log"]
