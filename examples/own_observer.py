"""Write an observer: add up the time of each operator type over a sample of the runs."""

from collections import Counter

import optap
from runtime import sample


class TimeByType(optap.Observer):
    mask = optap.EventType.OPERATOR_INVOKE_EVENT  # the events that it wants to hear

    def __init__(self):
        self.total_ns = Counter()

    def on_end(self, event):
        self.total_ns[event.tag] += event.duration_ns


observer = TimeByType()
with optap.Session(sample.MODEL) as session:
    subscription = session.attach(observer, sample=optap.Every(5), until=optap.Runs(50))
    for image in sample.digits()[0]:
        session.run(image[None])

print(f"The observer left after {subscription.runs} runs.")
for operator_type, total_ns in observer.total_ns.most_common():
    print(f"{operator_type:16} {total_ns / subscription.runs / 1000:5.1f} µs a run")
