import numpy as np
import pytest

from runtime.comparing.answers import Closeness, Floors

IMAGE, IDS = np.zeros((1, 8, 8, 3), np.float32), np.zeros((1, 4), np.int64)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def closeness_of(sample, expected, actual, names="abc"):
    closeness = Closeness(names[: len(expected)])
    closeness.add([sample], expected, actual)
    return closeness


def agreement(*arguments):
    return closeness_of(*arguments).same_answers()[::-1]


@pytest.mark.parametrize("form", ["channels last", "channels first", "class numbers"])
@pytest.mark.parametrize(("lost", "share"), [(0, 1), (2, (0.8 + 1) / 2), (10, 0)])
def test_segmentation_goes_by_class_and_not_by_the_background(form, lost, share):
    expected = np.zeros((1, 32, 32), int)
    expected[0, 0, :10], expected[0, 1] = 3, 7
    actual = expected.copy()
    actual[0, 0, :lost] = 0
    order = (0, 3, 1, 2) if form == "channels first" else (0, 1, 2, 3)
    outputs = [
        [x if form == "class numbers" else 5 * np.eye(21)[x].transpose(order)] for x in (expected, actual)
    ]
    assert agreement(IMAGE.transpose(order), *outputs) == ("pixel", share)


@pytest.mark.parametrize(("name", "off", "on"), [("y", 0.1, 0.9), ("logits", -4.0, 3.0)])
def test_a_mask_counts_its_own_pixels(name, off, on):
    expected, actual = np.full((2, 1, 64, 64, 1), off)
    expected[0, 0, :4] = actual[0, 0, :3] = on
    assert agreement(IMAGE, [expected], [actual], [name]) == ("mask", 0.75)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def joined(*parts):
    return np.concatenate(parts, -1)


BOXES, ZEROS = np.random.default_rng(0).uniform(0.1, 0.9, (1, 500, 4)), np.zeros((1, 500, 1))
HEADS = {
    "logits": lambda x: [BOXES, x],
    "one logit beside key points": lambda x: [normal(1, 500, 16), x[..., 1:2]],
    "probabilities": lambda x: [sigmoid(x), BOXES],
    "probabilities alone": lambda x: [sigmoid(x)],
    "background first": lambda x: [softmax(joined(ZEROS, x[..., :2])), BOXES],
    "background and four classes in all": lambda x: [softmax(joined(ZEROS, x)), BOXES],
    "logits with the background last": lambda x: [joined(x, x - 9, ZEROS) + 3, BOXES],
    "joined": lambda x: [joined(640 * BOXES, sigmoid(x))],
    "joined with boxes from 0 to 1": lambda x: [joined(BOXES, sigmoid(x))],
    "joined with the scores first": lambda x: [joined(sigmoid(x), 640 * BOXES)],
    "joined logits": lambda x: [joined(640 * BOXES, x)],
    "joined with a background": lambda x: [joined(640 * BOXES, softmax(joined(ZEROS, x)))],
    "joined with objectness": lambda x: [joined(640 * BOXES, sigmoid(x[..., 1:2]), ZEROS + 0.9, ZEROS + 0.1)],
    "joined after key points": lambda x: [joined(640 * BOXES, 640 * BOXES, sigmoid(x))],
    "joined with key points": lambda x: [joined(640 * BOXES, sigmoid(x), 640 * BOXES)],
}


def logits(detected):
    values = normal(1, 500, 3) / 2 - 6
    values[0, detected, 1] = 4
    return values


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["anchors first", "anchors last"])
@pytest.mark.parametrize("head", HEADS)
def test_a_detector_is_judged_by_what_it_detects(head, order):
    def outputs(count):
        return [x.transpose(order) for x in HEADS[head](logits(range(count)))]

    for count, share in ((10, 1), (7, 0.7), (0, 0), (20, 0.5)):
        assert agreement(IMAGE, outputs(10), outputs(count)) == ("detection", share)
    closeness = closeness_of(IMAGE, outputs(0), outputs(0))
    assert closeness.same_answers() == (None, None)
    assert "detect" in next(closeness.notes())
    closeness.add([IMAGE], outputs(10), outputs(5))
    assert closeness.same_answers() == (0.5, "detection")


LISTS = {
    "apart": lambda rows: [rows[None, :, :4], rows[None, :, 5], rows[None, :, 4]],
    "apart without a batch": lambda rows: [rows[:, :4], rows[:, 5].astype(int), rows[:, 4]],
    "joined": lambda rows: [rows[None]],
    "joined with key points": lambda rows: [joined(rows, rows[:, :4] + 1)[None]],
}


@pytest.mark.parametrize("form", LISTS)
def test_listed_boxes_may_change_places_but_not_go(form):
    scores = [0.9, 0.8, 0.8, 0.7, 0.3, 0.25, 0.2, 0.15, 0.1, 0.05]
    rows = np.column_stack([640 * BOXES[0, :10], scores, np.arange(10) % 3])
    swapped = closeness_of(IMAGE, LISTS[form](rows), LISTS[form](rows[[0, 2, 1, *range(3, 10)]]))
    assert (swapped.same_answers(), swapped.sqnr_db()) == ((1, "detection"), 200)
    lost = closeness_of(IMAGE, LISTS[form](rows), LISTS[form](np.vstack([rows[1:], 0 * rows[0]])))
    assert lost.same_answers() == (0.75, "detection") and lost.sqnr_db() < 20


def test_the_rows_of_a_batch_may_not_change_places():
    rows = joined(BOXES[0, :2], [[0.9], [0.6]])
    assert closeness_of(IMAGE.repeat(2, 0), [rows], [rows[::-1]]).sqnr_db() < 20


@pytest.mark.parametrize("shape", [(1, 40, 6), (40, 6), (1, 5, 8, 6)])
def test_each_part_of_an_output_is_judged_on_its_own_scale(shape):
    expected = normal(*shape) * [900, 900, 900, 900, 0.5, 0.5]
    assert closeness_of(IMAGE, [expected], [expected * 1.01]).sqnr_db() == pytest.approx(40)
    closeness = closeness_of(IMAGE, [expected], [expected * [1, 1, 1, 1, 0, 0]])
    assert closeness.sqnr_db() == 0
    assert "0.0 dB is below" in Floors(same_answers=0).shortfall(closeness)


def test_rare_classes_are_no_part_of_their_own():
    expected = softmax(normal(40, 6) + np.array([0, 0, 0, 0, -9, -9]))
    assert closeness_of(IMAGE, [expected], [expected.round(2)]).sqnr_db() > 30


@pytest.mark.parametrize(
    "given", ["attention_mask", "key_padding_mask", "padding_mask", "unnamed", "only ids"]
)
def test_padding_does_not_count(given):
    closeness = Closeness(["logits"], ["ids", given])
    for length, changed in ((2, 2), (6, 0)):
        mask = np.arange(32)[None] < length
        expected = np.eye(9)[np.zeros((1, 32), int)]
        actual = expected.copy()
        actual[0, :changed] *= -1
        second = {"key_padding_mask": ~mask, "only ids": np.zeros((1, 32), int)}.get(given, mask)
        closeness.add([mask * 7 + (given != "only ids"), second], [expected], [actual])
    assert closeness.same_answers() == (0.75, "class")


@pytest.mark.parametrize(("name", "shape"), [("y", (1, 4, 96)), ("sentence_embedding", (4, 96))])
def test_embeddings_count_vectors_that_point_the_same_way(name, shape):
    expected = normal(*shape)
    actual = 2 * expected
    actual[..., 0, :] += normal(96)[::-1]
    assert agreement(IDS, [expected], [actual], [name]) == ("embedding", 0.75)


def test_of_several_outputs_the_worst_counts_and_boxes_do_not():
    boxes, scores = normal(2, 4), np.array([[0.9, 0.1], [0.2, 0.8]])
    assert agreement(IMAGE, [boxes, scores, scores], [-boxes, scores, scores[[0, 0]]]) == ("class", 0.5)


@pytest.mark.parametrize("shape", [(1, 8, 8, 3), (1, 16, 16, 3), (1, 1), (1, 896, 16), ()])
def test_images_and_regressions_have_no_answers(shape):
    assert agreement(IMAGE, [normal(*shape)], [normal(*shape)]) == (None, None)


def test_nan_is_never_the_same_answer():
    assert agreement(IMAGE, [np.array([[1.0, 0.0]])], [np.full((1, 2), np.nan)]) == ("class", 0)
