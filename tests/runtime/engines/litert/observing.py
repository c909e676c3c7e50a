"""Models and observers that the tests of this folder share."""

import numpy as np

from instrument import BufferedProfiler, EventType
from runtime.model.builder import SubgraphBuilder
from tests import models
from tests.models import assert_identical, ints, noise
from tests.recorder import Recorder

OPERATOR, KERNEL = EventType.OPERATOR_INVOKE_EVENT, EventType.DELEGATE_OPERATOR_INVOKE_EVENT


class Listener(Recorder):
    """Hears tensors too, if its mask has them."""

    def on_tensor(self, event):
        self.events.append(event)


def recorded(session, *requests, mask=OPERATOR, signature=None):
    """The events of these requests, read afterwards, by run. The answers must be the unobserved ones."""
    expected = [session.run(request, signature=signature) for request in requests]
    with session.attach(profiler := BufferedProfiler(100_000, mask=mask)) as subscription:
        for request, answer in zip(requests, expected, strict=True):
            assert_identical(session.run(request, signature=signature), answer)
    assert subscription.error is None
    runs = by_run(profiler.events)
    assert len(runs) == len(requests)
    return runs


def by_run(events):
    """Each run's events, in the order that they began."""
    runs = {}
    for event in sorted(events, key=lambda event: event.id):
        runs.setdefault(event.run, []).append(event)
    return list(runs.values())


def places(events):
    return [(event.metadata2, event.metadata1, event.tag) for event in events]


def two_partitions():
    """XNNPACK has no SIGN."""
    graph = SubgraphBuilder()
    first = models.dense(graph, graph.input((-1, 4)), 4, 8)
    rounded = graph.apply("SIGN", [first], (-1, 8))
    return models.tflite(graph.build(models.dense(graph, rounded, 8, 2)))


def padded_convolution():
    """XNNPACK merges the padding and the activation into the convolution."""
    graph = SubgraphBuilder()
    padding = ints(0, 0, 1, 1, 1, 1, 0, 0).reshape(4, 2)
    padded = graph.apply("PAD", [graph.input((1, 8, 8, 3)), padding], (1, 10, 10, 3), name="padded")
    options = {"padding": "VALID", "stride_w": 1, "stride_h": 1}
    inputs = [padded, noise(4, 3, 3, 3), noise(4)]
    features = graph.apply("CONV_2D", inputs, (1, 8, 8, 4), "Conv2DOptions", name="features", **options)
    active = graph.apply("RELU", [features], (1, 8, 8, 4), name="active")
    return models.tflite(graph.build(graph.apply("TANH", [active], (1, 8, 8, 4), name="squashed")))


def composite():
    main, body = SubgraphBuilder(0), SubgraphBuilder(1)
    negated, y = main.apply("NEG", [main.input((1, 4))], (1, 4)), main.tensor((1, 4))
    empty_map = np.array([0, 0, 1, 0, 0, 36, 1], np.uint8)
    options = {"name": "test.squash", "composite_attributes": empty_map, "decomposition_subgraph_index": 1}
    main.operator(
        "STABLEHLO_COMPOSITE", [negated], [y], options_type="StableHLOCompositeOptions", options=options
    )
    squashed = body.apply("TANH", [body.input((1, 4))], (1, 4))
    return models.tflite(main.build(y), body.build(body.apply("SIGN", [squashed], (1, 4))))


def hash_table():
    """Gives "one" for 1, "two" for 2 and "?" for any other key. Its first run fills the table."""

    def table(graph):
        options = {"table_id": 1, "key_dtype": 4, "value_dtype": 5}  # int64 and string
        return graph.apply("HASHTABLE", [], (1,), "HashtableOptions", element_type="resource", **options)

    def strings(graph, *words):
        offsets = np.cumsum([4 * (len(words) + 2), *map(len, words)])
        content = ints(len(words), *offsets).tobytes() + b"".join(words)
        return graph.tensor((len(words),), "string", buffer=np.frombuffer(content, np.uint8))

    main, init = SubgraphBuilder(0), SubgraphBuilder(1)
    init.operator("HASHTABLE_IMPORT", [table(init), np.int64([1, 2]), strings(init, b"one", b"two")], [])
    keys = main.input((3,), "int64")
    main.operator("CALL_ONCE", [], [], options_type="CallOnceOptions", calls={"init_subgraph_index": 1})
    words = main.apply(
        "HASHTABLE_FIND", [table(main), keys, strings(main, b"?")], (3,), element_type="string"
    )
    return models.tflite(main.build(words), init.build())


def normalised_score(seed):
    """XNNPACK merges the normalisation. The one score that follows hides that on most inputs."""
    graph = SubgraphBuilder()
    x = graph.input((1, 96))
    squares = graph.apply("MUL", [x, x], (1, 96), "MulOptions")
    total = graph.apply("SUM", [squares, ints(1)], (1, 1), "ReducerOptions", keep_dims=True)
    mean = graph.apply("MUL", [total, np.array(1 / 96, np.float32)], (1, 1), "MulOptions")
    shifted = graph.apply("ADD", [mean, np.array(1e-6, np.float32)], (1, 1), "AddOptions")
    y = graph.apply("MUL", [x, graph.apply("RSQRT", [shifted], (1, 1))], (1, 96), "MulOptions")
    return models.tflite(graph.build(graph.apply("LOGISTIC", [models.dense(graph, y, 96, 1, seed)], (1, 1))))
