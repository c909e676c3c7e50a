from dataclasses import replace

import numpy as np
import pytest

from benchmarks import accuracy
from instrument import OptapError
from runtime import Session, calibrate, sample
from runtime.model.loading import load_model
from runtime.quantization import verify
from runtime.quantization.accuracy import Target, tuned
from runtime.quantization.formats import format_of
from runtime.quantization.recipe import Recipe, ranges_of_model
from runtime.quantization.samples import split
from sinks import read_ranges

DIGITS = [[image[None]] for image in sample.digits()[0][:120]]


def recipe_for(path, samples, folder):
    with Session(path) as session:
        calibrate(session, samples, folder / "ranges.bin")
    model, recording = load_model(path), read_ranges(folder / "ranges.bin")
    return model, Recipe("int8", ranges_of_model(model, recording.ranges("percentile"), recording.hashes))


def report_of(model, path, recipe, samples):
    return verify(path, format_of(model).quantize(recipe).content, samples)


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return recipe_for(sample.MODEL, DIGITS, tmp_path_factory.mktemp("digits"))


@pytest.fixture(scope="module")
def spoiled(digits):
    """The recipe with one operator's range far too wide, and that operator."""
    model, recipe = digits
    first = next(operator for _, operator in model.operators() if operator.type == "CONV_2D")
    ranges = {
        key: (low * 60, high * 60) if (key.index, key.position) == (first.index, 0) else (low, high)
        for key, (low, high) in recipe.ranges.items()
    }
    return replace(recipe, ranges=ranges), first.index


def test_the_search_keeps_only_what_does_the_damage(digits, spoiled):
    (model, sound), (recipe, culprit) = digits, spoiled
    goal_db = report_of(model, sample.MODEL, sound, DIGITS).sqnr_db - 6
    assert report_of(model, sample.MODEL, recipe, DIGITS).sqnr_db < goal_db
    assert abs(tuned(model, recipe, DIGITS).damage[0].index - culprit) <= 1
    steps = []
    tuning = tuned(
        model,
        recipe,
        DIGITS,
        Target(sqnr_db=goal_db),
        progress=lambda *step: steps.append(step),
    )
    assert tuning.is_reached
    assert (0, culprit) in tuning.recipe.keep_float
    assert len(tuning.recipe.keep_float) <= 3
    assert all(done < total for done, total, _ in steps)
    held_out = report_of(model, sample.MODEL, tuning.recipe, split(DIGITS)[1])
    assert tuning.held_out == (60, held_out.same_answers, pytest.approx(held_out.sqnr_db))


def test_the_halves_share_no_sample():
    tuning, judging = split(range(101))
    assert sorted([*tuning, *judging]) == list(range(101))
    assert len(judging) == 50


@pytest.mark.parametrize(("goal_db", "verdict"), [(5, "is reached"), (150, "is out of reach")])
def test_nothing_stays_in_float_for_a_target_that_is_met_or_out_of_reach(digits, goal_db, verdict):
    model, recipe = digits
    tuning = tuned(model, recipe, DIGITS, Target(sqnr_db=goal_db))
    assert (tuning.is_reached, tuning.recipe.keep_float) == (goal_db == 5, frozenset())
    assert verdict in tuning.notes[-1]


def test_a_target_needs_samples_to_hold_out(digits):
    with pytest.raises(OptapError, match="too few samples"):
        tuned(digits[0], digits[1], DIGITS[:1], Target(same_answers=0.9))


def test_same_answers_cannot_be_asked_of_an_autoencoder(corpus):
    path = corpus / "models/anomaly_float.tflite"
    samples = np.random.default_rng(0).normal(size=(4, 1, 1, 640)).astype(np.float32)
    with pytest.raises(OptapError, match="--min-sqnr-db"):
        tuned(load_model(path), Recipe("weight-only", {}), list(samples), Target(same_answers=0.9))


@pytest.fixture
def unranked(monkeypatch):
    monkeypatch.setattr("runtime.quantization.accuracy._MOST_BYTES_TO_RANK_UNASKED", 0)


def test_biases_of_mobilenet_are_corrected_with_samples_and_without(corpus, tmp_path, monkeypatch, unranked):
    monkeypatch.setattr(accuracy, "CORPUS", corpus)
    path = corpus / "models/mobilenet_v1_025_224_float.tflite"
    calibration, test = (list(accuracy.crops(21, seed)[:, None]) for seed in (0, 1))
    model, recipe = recipe_for(path, calibration, tmp_path)
    plain_db = report_of(model, path, recipe, test).sqnr_db
    for samples in ([], calibration):
        tuning = tuned(model, recipe, samples, Target(0, -200) if samples else Target())
        assert report_of(model, path, tuning.recipe, test).sqnr_db > plain_db + 4


def test_biases_of_an_onnx_model_are_corrected(corpus, tmp_path, unranked):
    path = corpus / "models/ultraface_rfb_320.onnx"
    photos = np.load(corpus / "data/photos_224.npz")["x"].transpose(0, 3, 1, 2) / np.float32(128) - 1
    samples = [[np.pad(photo, [(0, 0), (0, 16), (0, 96)], "reflect")[None]] for photo in photos]
    model, recipe = recipe_for(path, samples, tmp_path)
    corrected = tuned(model, recipe, samples[:4], Target(0, -200)).recipe
    before, after = (report_of(model, path, each, samples[4:]) for each in (recipe, corrected))
    gains_db = [new.sqnr_db - old.sqnr_db for old, new in zip(before.outputs, after.outputs, strict=True)]
    assert min(gains_db) > 0 and max(gains_db) > 1
    assert sum(row.type == "Relu" for row in after.operators) > 30  # these are integers in the result


def test_drawn_inputs_that_are_unlike_the_real_ones_correct_nothing(corpus, tmp_path):
    path = corpus / "models/resnet8_float.tflite"
    images = np.load(corpus / "data/cifar10_calibration.npz")["x"][:20, None, None].astype(np.float32)
    model, recipe = recipe_for(path, images, tmp_path)
    ranges = {key: (0, 25500) if key.position < 0 else bounds for key, bounds in recipe.ranges.items()}
    assert not tuned(model, replace(recipe, ranges=ranges), []).recipe.bias_shifts
