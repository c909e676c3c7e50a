"""The bus and the life of a run. Read the files in this order; each imports only those before it.

1. events.py: what is published, one event at a time. facts.py has what a run's own event carries.
2. batches.py: many events in one object, which is much cheaper.
3. observer.py: the hooks that receive both.
4. subscription.py: one observer's stay on a bus, and which runs it takes.
5. routing.py: which hooks hear which type of event in a run.
6. places.py: publishing, and how an event finds its run and its parent.
7. runs.py: how a run begins, is joined by others, and ends.
8. probe.py: an engine's handle on a run.
9. bus.py: attaching, and the blinker signals.
10. publisher.py: how an engine gets that handle.

One request goes like this. The engine calls `Publisher.admit`, which asks each subscription's sampler. If
none takes the run, the engine serves it and reports only how long that took. Otherwise the engine gets a
`Probe` and publishes through it. Tensors reach the observers at once, and most other events when the probe
finishes. That ends the run, unless the program has opened a larger one around it with `bus.run()`.

An operating system's signal handler may raise, or call into the bus, between any two calls in here. So every
lock is reentrant, and every step that ends something is safe to repeat.
"""
