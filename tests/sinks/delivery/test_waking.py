"""The writer thread sleeps between batches, because each round of writing takes time from requests."""

import time

from sinks.delivery import queue


class Batches(queue.Output):
    period_s = 600

    def __init__(self):
        self.written = []

    def write(self, records):
        self.written.append(records)


class Readings(queue.QueuedSink):
    def _open(self, *, is_child):
        return Batches()


def test_readings_outside_any_run_are_written_together():
    readings = Readings("readings", 1000, "drop")
    readings._put("first", runs=0, rows=1)
    readings.flush(None)
    for number in range(20):
        readings._put(number, runs=0, rows=1)
        time.sleep(0.001)  # which lets a writer that was woken take it
    readings.close()
    assert readings._output.written == [["first"], list(range(20))]
