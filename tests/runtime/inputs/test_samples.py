"""Input files as people save them."""

from dataclasses import replace

import numpy as np
import pytest

from instrument import OptapError
from runtime import Session, sample
from runtime.inputs import read_samples, read_targets
from tests import models

IMAGES = np.random.default_rng(0).integers(0, 17, (3, 8, 8, 1)).astype(np.float32)


def read(path, model=sample.MODEL):
    return list(read_samples(path, Session(model).inputs))


@pytest.mark.parametrize(
    "array",
    [
        IMAGES[:, None],
        np.asfortranarray(IMAGES),
        *(IMAGES.astype(t) for t in ("f4", "f8", "u1", ">f4", "i8")),
    ],
)
def test_every_form_gives_the_clean_samples(tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    np.testing.assert_array_equal([x for (x,) in read(tmp_path / "x.npy")], IMAGES[:, None], strict=True)


def test_a_folder_of_files_with_labels_and_lone_samples(tmp_path):
    np.savez(tmp_path / "a.npz", x=IMAGES[:2], y=np.arange(2))
    np.save(tmp_path / "b.npy", IMAGES[2])
    (tmp_path / "b.npy").rename(tmp_path / "b.NPY")
    (tmp_path / "notes.txt").write_text("ignored")
    np.testing.assert_array_equal([x for (x,) in read(tmp_path)], IMAGES[:, None])


def test_several_inputs_go_by_name(tmp_path):
    np.savez(tmp_path / "x.npz", b=np.zeros((2, 4)), a=np.ones((2, 8)))
    assert [[x.sum() for x in inputs] for inputs in read(tmp_path / "x.npz", models.branching())] == [
        [8, 0]
    ] * 2


@pytest.mark.parametrize(
    ("model", "arrays", "message"),
    [
        (models.branching, {"a": np.ones((2, 8)), "b": np.ones((3, 4))}, "2 for 'a', 3 for 'b'"),
        (models.branching, {"a": np.ones((2, 8))}, "no array for input 'b'"),
        (models.lookup, {"x": np.array([0.5])}, "cannot hold"),
        (models.lookup, {"x": np.ones((2, 2, 2))}, r"are \[2, 2, 2\]"),
        (models.lookup, {"x": np.ones((0, 1))}, "no samples: the first axis"),
        (models.lookup, {"x": np.ones((0, 7, 7, 7))}, "no samples.*is empty"),
        (models.lookup, {"x": np.array([{}])}, "plain numbers"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, model, arrays, message):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(OptapError, match=message):
        read(tmp_path / "x.npz", model())


def test_a_bad_file_of_targets_is_named(tmp_path):
    (tmp_path / "labels.npy").write_text("3,1,4")
    with pytest.raises(OptapError, match=r"labels\.npy: not a whole"):
        read_targets(tmp_path, Session(sample.MODEL).outputs)


def test_targets_with_the_tensors_name_outrank_a_list_of_integers(tmp_path):
    spec = replace(Session(sample.MODEL).outputs[0], name="renamed_by_a_signature")
    np.savez(tmp_path / "y.npz", ids=np.arange(3), **{spec.tensor_name: np.ones((3, 10))})
    np.testing.assert_array_equal(read_targets(tmp_path / "y.npz", [spec]), [np.ones((3, 10))])
