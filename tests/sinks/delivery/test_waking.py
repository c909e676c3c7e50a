"""The writer thread sleeps between batches, because each round of writing takes time from requests."""

import time

from sinks.delivery import queue


class Records(queue.Batch):
    def fill(self, records):
        self.records = records


class Batches(queue.Output):
    def __init__(self):
        self.written = []

    def new_batch(self):
        return Records()

    def write(self, batch):
        self.written.append(batch.records)

    def finish(self):
        pass


class Readings(queue.QueuedSink):
    def _open(self, *, is_child):
        return Batches()


def test_readings_outside_any_run_are_written_together(monkeypatch):
    monkeypatch.setattr(queue, "_FLUSH_PERIOD_S", 600)
    readings = Readings("readings", 1000, "drop")
    readings._put("first", runs=0, rows=1)
    readings.flush(None)
    for number in range(20):
        readings._put(number, runs=0, rows=1)
        time.sleep(0.001)  # which lets a writer that was woken take it
    readings.close()
    assert readings._output.written == [["first"], list(range(20))]
