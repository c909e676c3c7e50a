"""A real S3-compatible server on loopback."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from pyarrow import fs

KEY, SECRET = "made-up-key", "made-up-secret"
PORTS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


@pytest.fixture(scope="session", autouse=True)
def s3_port(request, tmp_path_factory):
    """The server holds up uploads for its first 15 seconds, so it starts while the other tests here run."""
    if not (shutil.which("weed") and any("uri" in item.fixturenames for item in request.session.items)):
        yield None
        return
    folder = tmp_path_factory.mktemp("s3")
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in PORTS]
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += [
        "-s3.config=users.json",
        "-s3.port.iceberg=0",
        "-master.peers=none",
        "-master.telemetry=false",
    ]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in zip(PORTS, ports, strict=True)]
    with (
        (folder / "server.log").open("w") as output,
        subprocess.Popen(command, cwd=folder, stderr=output, stdout=output) as server,
    ):
        yield ports[0]
        server.kill()
    for port in ports:
        for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            leftover.unlink()


@pytest.fixture(scope="module")
def uri(s3_port):
    """Gives the URI of a folder in the server's one bucket."""
    if s3_port is None:
        pytest.skip("needs SeaweedFS, which .ci/tools installs")
    options = f"region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{s3_port}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        wait_for(s3_port)
        filesystem, bucket = fs.FileSystem.from_uri(
            f"s3://{KEY}:{SECRET}@logs?{options}&allow_bucket_creation=true"
        )
        filesystem.create_dir(bucket)
        for name in "first", "second":  # it is the second upload that a new server holds up
            with filesystem.open_output_stream(f"{bucket}/{name}") as stream:
                stream.write(b"ready")
        yield lambda name, secret=SECRET: f"s3://{KEY}:{secret}@logs/{name}?{options}"


def wait_for(port):
    deadline_s = time.monotonic() + 90
    while time.monotonic() < deadline_s:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    pytest.fail("the server did not start")
