"""The choice of loss, validation, and the size of an exported float16 model."""

import re
import warnings

import numpy as np
import pytest

from instrument import OptapError
from runtime import AccuracyError, InferenceError, Session, sample
from runtime.model.builder import SubgraphBuilder
from runtime.training import Trainer
from tests import models
from tests.models import noise

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IMAGES, LABELS = (array[:50] for array in sample.digits())
WRONG = np.where(np.arange(50) < 10, (LABELS + 1) % 10, LABELS)


def first_loss(expected, **options):
    return Trainer(Session(sample.MODEL), **options).step(IMAGES, expected)


def dense_session(*widths):
    graph = SubgraphBuilder()
    x = graph.input((-1, 4))
    return Session(models.tflite(graph.build(*(models.dense(graph, x, 4, width) for width in widths))))


@pytest.mark.parametrize("labels", [WRONG, WRONG[:, None]])
def test_integer_labels_get_cross_entropy(labels):
    assert first_loss(labels) == first_loss(WRONG, loss="cross-entropy")


def test_floats_get_mse_and_labels_get_it_only_with_one_warning():
    trainer = Trainer(Session(sample.MODEL), loss="mse")
    with pytest.warns(UserWarning, match="cross-entropy") as heard:
        losses = [trainer.step(IMAGES, WRONG) for _ in range(2)]
    assert len(heard) == 1
    assert losses[0] == first_loss(np.eye(10)[WRONG])
    with pytest.warns(UserWarning, match="cross-entropy"):
        assert losses[0] == first_loss(np.eye(10, dtype=int)[WRONG])


def test_each_output_gets_the_loss_that_suits_it():
    session, x, labels, values = dense_session(3, 2), noise(4, 4), np.array([0, 1, 2, 0]), noise(4, 2)
    logits, y = session.run(x)
    entropy = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(4), labels])
    result = Trainer(session).evaluate(x, [labels, values])
    assert result.loss == pytest.approx(entropy + np.square(y - values).mean(), rel=1e-4)
    assert result.accuracy == np.mean(logits.argmax(1) == labels)


def test_a_single_score_is_fitted_to_integers_with_a_warning():
    session, x, labels = dense_session(1), noise(8, 4), np.arange(8) % 2
    with pytest.warns(UserWarning, match="fitted with mse"):
        result = Trainer(session).evaluate(x, labels)
    assert result.accuracy == np.mean((session.run(x)[0][:, 0] > 0.5) == labels)
    assert Trainer(session, loss="mse").evaluate(x, labels + 5).accuracy is None


def test_validation_tells_what_the_served_model_does_and_teaches_it_nothing():
    session, x, y = Session(sample.MODEL), IMAGES[:20], LABELS[:20]
    warnings.filterwarnings("ignore", "training made")
    history = Trainer(session, rate=0.05).fit(x, y, epochs=2, batch=16, validation=(IMAGES, WRONG))
    (scores,) = session.run(IMAGES)
    assert history[1].validation.accuracy == pytest.approx(np.mean(scores.argmax(1) == WRONG))
    assert history[1].validation.loss == pytest.approx(-np.log(scores[range(50), WRONG]).mean(), rel=1e-3)
    plain = Trainer(Session(sample.MODEL), rate=0.05).fit(x, y, epochs=2, batch=16, validation=0)
    assert [(e.number, e.loss) for e in plain] == [(1, history[0].loss), (2, history[1].loss)]


@pytest.mark.parametrize("labels", [LABELS[:49], LABELS + 10, np.zeros((50, 3))])
def test_bad_validation_targets_are_refused_before_training(labels):
    trainer = Trainer(Session(sample.MODEL))
    with pytest.raises(OptapError):
        trainer.fit(IMAGES, LABELS, validation=(IMAGES, labels))
    assert trainer.steps == 0


def test_the_command_validates_each_epoch(optap, tmp_path):
    np.savez(tmp_path / "d.npz", x=IMAGES, y=LABELS)
    np.savez(tmp_path / "v.npz", x=IMAGES, y=WRONG)
    command = "train", sample.MODEL, "--inputs", "d.npz", "--targets", "d.npz", "--out", "t.tflite", "--force"
    said = optap(*command, "--epochs", 2, "--validation", "v.npz").stdout
    right = np.mean(Session(tmp_path / "t.tflite").run(IMAGES)[0].argmax(1) == WRONG)
    assert "cross-entropy" in said
    assert re.findall(r"validation loss [\d.]+, validation accuracy (.*)", said)[1:] == [f"{right:.1%}"]
    assert "validation accuracy" in optap(*command, "--validation", 0.2).stdout
    assert "give a share" in optap(*command, "--validation", 20, status=2).stderr


def test_samples_are_held_out_by_default_and_a_worse_model_is_not_exported(tmp_path):
    trainer, sizes, out = Trainer(Session(sample.MODEL), rate=0.5), [], tmp_path / "t.tflite"
    out.write_bytes(b"good")
    with pytest.warns(UserWarning, match="worse on 13 held-out samples"):
        history = trainer.fit(IMAGES, np.where(held_out_rows(), LABELS, 0), epochs=3, progress=sizes.append)
    assert sum(sizes) == 3 * 37
    with pytest.raises(AccuracyError, match="was not written") as failure:
        trainer.export(out, overwrite=True)
    assert (out.read_bytes(), failure.value.attempt) == (b"good", tmp_path / "t.rejected.tflite")
    answers = Session(failure.value.attempt).run(IMAGES)[0].argmax(1)
    best = max(epoch.validation.accuracy for epoch in history)
    assert np.mean((answers == LABELS)[held_out_rows()]) == pytest.approx(best)
    with pytest.raises(OptapError, match=r"name it .*t\.tflite"):
        trainer.export(tmp_path / "t.onnx")


def test_a_sample_that_is_no_number_leaves_the_served_model_as_it_was():
    session, spoilt = Session(sample.MODEL), IMAGES.copy()
    spoilt[3] = np.nan
    before, trainer = session.run(IMAGES), Trainer(session)
    with pytest.raises(InferenceError, match="the loss became nan"):
        trainer.fit(spoilt, LABELS, batch=50, validation=0)
    assert np.isnan(trainer.step(spoilt, LABELS)) and trainer.steps == 0
    with pytest.raises(InferenceError, match="a weight overflowed"):
        Trainer(session, rate=1e300).fit(IMAGES, WRONG)
    models.assert_identical(session.run(IMAGES), before)


def held_out_rows():
    return np.isin(np.arange(50), np.random.default_rng(0).permutation(50)[:13])


def test_a_loop_of_ones_own_is_judged_by_the_samples_given(tmp_path):
    trainer = Trainer(Session(sample.MODEL), rate=1)
    trainer.export(tmp_path / "same.tflite", validation=(IMAGES, LABELS))
    trainer.step(IMAGES, LABELS * 0)
    with pytest.raises(AccuracyError):
        trainer.export(tmp_path / "t.tflite", validation=(IMAGES, LABELS))
    trainer.save_checkpoint(tmp_path / "c.npz")
    assert (tmp_path / "c.npz").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("rate", [5, 1e30])
def test_the_command_fails_when_it_ruins_the_model(optap, tmp_path, rate):
    np.savez(tmp_path / "d.npz", x=IMAGES, y=WRONG)
    options = "--inputs", "d.npz", "--targets", "d.npz", "--out", "t.tflite", "--rate", rate, "--batch", 8
    (line,) = optap("train", sample.MODEL, *options, status=1).stderr.splitlines()
    assert "worse" in line and "t.rejected.tflite" in line
    assert [path.name for path in tmp_path.glob("*.tflite")] == ["t.rejected.tflite"]


def test_a_float16_model_grows_only_by_its_trained_weights_and_says_so(corpus, tmp_path):
    path = corpus / "models/face_detection_short_range_fp16.tflite"
    session, x = Session(path), noise(1, 128, 128, 3)
    before, size = session.run(x), path.stat().st_size
    Trainer(session, last=0).export(tmp_path / "frozen.tflite")
    trainer = Trainer(session, optimizer="adam")
    trainer.step(x, [np.zeros_like(y) for y in before])
    with pytest.warns(UserWarning, match=f"up from {size:,}; pass --float16"):
        trainer.export(tmp_path / "wide.tflite")
    trainer.export(tmp_path / "narrow.tflite", float16=True)
    files = [tmp_path / f"{name}.tflite" for name in ("frozen", "wide", "narrow")]
    assert all(file.stat().st_size < limit * size for file, limit in zip(files, (1.05, 2, 1.05), strict=True))
    frozen, wide, narrow = (models.StockLiteRt(file.read_bytes()).run(x)[0] for file in files)
    np.testing.assert_allclose(frozen, before[0], atol=1e-3)
    assert np.abs(narrow - wide).mean() < np.abs(frozen - wide).mean() / 10
