"""A program whose threads are greenlets, with a disk that answers only once the requests have been served."""

import subprocess
import sys

import pytest

from sinks import read_events
from tests.conftest import ROOT

pytest.importorskip("gevent")

PROGRAM = """
import _queue, signal, socket, sys
from gevent import monkey
if sys.argv[2] == "first":
    monkey.patch_all()
import gevent, instrument, sinks
from optap.live import control, protocol
sink, bus = sinks.ArrowSink(sys.argv[1] + "/log"), instrument.Bus()
bus.attach(instrument.TracingObserver(sink))
control.listen()
if sys.argv[2] == "last":
    monkey.patch_all()

disk, stalls, write = _queue.SimpleQueue(), [], sink._output.write
sink._output.write = lambda batch: (stalls or (stalls.append(1), disk.get(timeout=30)), write(batch))
def request():
    with bus.run():
        pass
request()
flush = gevent.spawn(sink.flush, None)
while not stalls:
    gevent.sleep(0.01)
gevent.joinall([gevent.spawn(request) for _ in range(9)])
assert not flush.ready()
disk.put(None)
assert flush.get()

client = socket.socket(socket.AF_UNIX)
client.settimeout(30)
client.connect(control._LISTENER._path)
channel = protocol.Channel(client, protocol.MAX_REQUEST_BYTES)
channel.send({"version": protocol.VERSION, "ask": "leave"})
assert channel.receive() == {"runs": 0}
control._LISTENER._remove_file()

request()
gevent.get_hub().loop.run_callback(signal.raise_signal, signal.SIGTERM)
gevent.sleep(60)
"""


@pytest.mark.parametrize("patched", ["first", "last"])
def test_no_request_waits_for_the_disk_and_a_stop_loses_no_run(tmp_path, patched):
    command = [sys.executable, "-c", PROGRAM, str(tmp_path), patched]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (-15, "")
    assert read_events(tmp_path / "log").num_rows == 11
