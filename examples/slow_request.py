"""Make one request of a small service slow, and have optap say which one it was and why."""

import tempfile
import time

import optap
from runtime import sample

SLOW_REQUEST = 41


def look_up_customer(request_id):
    """Stands for a call to a database, which stalls once."""
    time.sleep(0.5 if request_id == SLOW_REQUEST else 0)


images, _ = sample.digits()
with tempfile.TemporaryDirectory() as folder:
    with optap.ArrowSink(folder) as log, optap.Session(sample.MODEL) as session:
        session.attach(optap.TracingObserver(log))
        for request_id, image in enumerate(images[:100]):
            # A request covers the time outside the model too, where optap samples the stack.
            with optap.request("classify", request_id=request_id):
                look_up_customer(request_id)
                session.run(image[None])

    (slowest,) = optap.summarize(folder, slowest=1).slowest.to_pylist()
    print(slowest["attributes"])
    print(slowest["cause"])
