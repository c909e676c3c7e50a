"""An observer that writes down every hook, and a small executor that publishes on a bus."""

from contextlib import contextmanager

from instrument import EventType, Observer, OperatorInfo

EVERYTHING = EventType(sum(EventType) - EventType.TENSOR_EVENT)
OPERATOR = EventType.OPERATOR_INVOKE_EVENT


class Recorder(Observer):
    def __init__(self, mask=Observer.mask):
        self.mask = mask
        self.calls = []
        self.events = []

    def on_run_begin(self, run):
        self.calls.append("run")

    def on_begin(self, event):
        self.calls.append(f"+{event.tag}")

    def on_end(self, event):
        self.calls.append(f"-{event.tag}")
        self.events.append(event)

    def on_add(self, event):
        self.calls.append(f"={event.tag}")
        self.events.append(event)

    def on_run_end(self, run):
        self.calls.append("done")

    def on_detach(self, subscription):
        self.calls.append("detach")


def serve(bus, runs=1, model=None, tags=("CONV", "ADD")):
    infos = [OperatorInfo(f"layer{i}", "cpu", input_shapes=((1, 4),)) for i in range(len(tags))]
    for _ in range(runs):
        with bus.run(model):
            for index, tag in enumerate(tags):
                bus.end_event(bus.begin_event(tag, OPERATOR, index, 0, infos[index]))


@contextmanager
def refusing_events(log):
    folder = log.path / "events"
    folder.rmdir()
    folder.write_text("in the way")
    yield
    log.flush()
    folder.unlink()
    folder.mkdir()
