import numpy as np
import pytest

from runtime.comparing.answers import Agreement

RANDOM = np.random.default_rng(0)
IMAGE, IDS = np.zeros((1, 8, 8, 3), np.float32), np.zeros((1, 4), np.int64)


def agreement(sample, expected, actual, names=("y",)):
    result = Agreement(names)
    result.add([sample], expected, actual)
    return result.kind(), result.share()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)], ids=["channels last", "channels first"])
def test_segmentation_counts_pixels(order):
    expected = RANDOM.normal(size=(1, 8, 8, 21))
    actual = expected.copy()
    actual[0, :2] *= -1
    outputs = ([scores.transpose(order)] for scores in (expected, actual))
    assert agreement(IMAGE.transpose(order), *outputs) == ("pixel", 0.75)


def test_a_mask_counts_pixels_on_the_same_side():
    expected, actual = np.full((2, 1, 8, 8, 1), 0.9)
    actual[0, :2], actual[0, 2:] = 0.4, 0.6
    assert agreement(IMAGE, [expected], [actual]) == ("mask", 0.75)


@pytest.mark.parametrize(("name", "shape"), [("y", (1, 4, 96)), ("sentence_embedding", (4, 96))])
def test_embeddings_count_vectors_that_point_the_same_way(name, shape):
    expected = RANDOM.normal(size=shape)
    actual = 2 * expected
    actual[..., 0, :] += RANDOM.normal(size=96)
    assert agreement(IDS, [expected], [actual], [name]) == ("embedding", 0.75)


def test_of_several_outputs_the_worst_counts_and_boxes_do_not():
    boxes, scores = RANDOM.normal(size=(2, 4)), np.array([[0.9, 0.1], [0.2, 0.8]])
    actual = [-boxes, scores, scores[[0, 0]]]
    assert agreement(IMAGE, [boxes, scores, scores], actual, "abc") == ("class", 0.5)


@pytest.mark.parametrize("shape", [(1, 8, 8, 3), (1, 16, 16, 3), (1, 1), (1, 896, 16)])
def test_images_and_regressions_have_no_answers(shape):
    output = RANDOM.normal(size=shape)
    assert agreement(IMAGE, [output], [output]) == (None, None)


def test_nan_is_never_the_same_answer():
    assert agreement(IMAGE, [np.array([[1.0, 0.0]])], [np.full((1, 2), np.nan)]) == ("class", 0)
