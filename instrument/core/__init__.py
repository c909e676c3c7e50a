"""The bus and the life of a call. Read the files in this order; each imports only those before it.

1. events.py: what is published, one event at a time.
2. batches.py: many events in one object, which is much cheaper.
3. requests.py, loads.py: the application's requests and its loads of models, which belong to no bus.
4. record.py: the one record of a call, which every sink reads.
5. observer.py: the hooks that receive all these.
6. subscription.py: one observer on a bus, and which runs it takes.
7. routing.py: which hooks hear which type of event in a run.
8. places.py: how a single event finds its run and its parent.
9. probe.py: a call while it is open, and the recorder that an engine brings.
10. bus.py: attaching, live events, and the blinker signals.
11. publisher.py: the one path of a call.

One call goes like this. The engine gives it to `Publisher.observe`, which asks each subscription's sampler.
If some take it, a `Probe` is opened, and the engine's `Recorder` switches its clock on, then off, and hands
the raw tape to that probe. Taken or not, the call then becomes a `RunRecord` for each observer of records.
The request's thread only appends that to a sink's queue, and the sink's own thread decodes it.

An operating system's signal handler may raise, or call into the bus, between any two calls in here. So every
lock is reentrant, and every step that ends something is safe to repeat.
"""
