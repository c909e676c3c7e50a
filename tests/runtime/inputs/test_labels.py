"""Labels as people and spreadsheets save them."""

import json

import numpy as np
import pytest
from PIL import Image

from runtime import InputError, InputFiles, Session, TensorSpec, sample
from runtime.inputs import read_targets
from runtime.inputs.labels import folder_labels

SCORES = [TensorSpec("y", np.dtype("f4"), (1, 3), (1, 3))]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def read(tmp_path, text, **options):
    touch(tmp_path / "photos", "1.png", "02.png", "3.png", "10.png")
    (tmp_path / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    inputs = InputFiles(tmp_path / "photos", **options)
    return read_targets(tmp_path / "labels.csv", SCORES, inputs)[0].tolist()


@pytest.mark.parametrize(
    "text",
    [
        "2\n0\n1\n0",
        "2,0,1,0\n",
        "2 0 1 0",
        "row,label\na,2\nb,0\nc,1\nd,0\nTotal,3\n",
        '\ufeffLabel\r\n"2"\r\n\r\n 0.0 \r\n01\r\n0.000e+00\r\n',
        "Test set, May\n\nanimal\n2\n0\n1\n0\n",
        "label\n2,0\n0,0\n1,0\n0,0\n",
        "Dog\nbird\ncat\nBIRD\n",
        "Labels;;\n;;\nFILE;Class;note\n10.png;0,0;a, b\n3.PNG;1;\n1.png;2;\n02.png;0;\n;;\n",
        "sep=,\n,image,label,class_name\n0,10,0,bird\n1,3,1,cat\n2,2,0,bird\n3,1,2,dog\n",
        "id\tkind\n10\tbird\n3\tcat\n2\tbird\n1\tdog\n99\tcat\n",
        "C:\\photos\\10.png 0\n3.png 1\n./02.png 0\n1.png 2\n",
    ],
)
def test_every_form_gives_the_same_labels(tmp_path, text):
    assert read(tmp_path, text) == [2, 0, 1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("label\n", "holds no labels"),
        ("2\n0\n1.5\n0\n", "line 3: '1.5' is no class"),
        ("2\n0\n3\n0\n", "line 3: '3' is no class; give a number from 0 to 2"),
        ("1.png,2\n3.png,1\n", r"no label for 2 of the files: .*02\.png"),
        ("a.png,2\nb.png,0\nc.png,1\nd.png,0\n", "no label for 4 of the files"),
        ("1.png,2\n1.png,1\n", "line 1 and line 2 give"),
        ("file,label\n1.png,\n", "line 2 has no label"),
        ("1.png,2,1\n02.png,0,0\n", "line 1: the label may be '2' or '1'"),
        ("cat\ndog\ncat\ndog\n", "2 classes .* the model has 3.*--classes"),
        ("c1\nc2\nc10\nc1\n", "sort one way as text and another"),
        ("Dog\ncat\nbird\ncat\n", "sort one way as text and another"),
        ("id,label\nb,2\na,0\nd,1\nc,0\n", "names none of the files"),
        ("2\n0\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_what_is_unclear_is_refused_by_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=rf"labels\.csv: .*{message}"):
        read(tmp_path, text)


def test_names_follow_the_list_of_classes(tmp_path):
    (tmp_path / "classes.txt").write_text("Sea lion\ntarget\nbird\n")
    text = "target\nsea_lion\ntarget\nbird\n"
    assert read(tmp_path, text, classes=tmp_path / "classes.txt") == [1, 0, 1, 2]


def test_sub_folders_are_labels_only_if_they_fit_the_model(tmp_path, caplog):
    touch(tmp_path, "numbers/2/a.png", "numbers/0/a.png", "names/cat/a.png", "names/dog/a.png")
    assert folder_labels(tmp_path / "numbers", SCORES, ()).tolist() == [0, 2]
    assert folder_labels(tmp_path / "names", SCORES, ()) is None and "--classes" in caplog.text
    touch(tmp_path, "names/bird/b.png", "names/bird/c.png")
    assert folder_labels(tmp_path / "names", SCORES, ()).tolist() == [0, 0, 1, 2]


def test_a_model_names_its_own_classes(tmp_path, corpus):
    touch(tmp_path, "Egyptian_cat/a.png", "macaw/a.png")
    session = Session(corpus / "models" / "mobilenet_v2_224_uint8.tflite")
    assert folder_labels(tmp_path, session.outputs, session.inputs).tolist() == [286, 89]


def test_the_commands_take_class_folders_as_they_take_arrays(tmp_path, optap):
    images, labels = (array[:60] for array in sample.digits())
    images = np.round(images * 255).astype(np.uint8)
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (tmp_path / f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(tmp_path / f"photos/{label}/{number}.png")
    with Session(sample.MODEL) as session:
        answers = [session.run(image[None] / np.float32(255))[0].argmax() for image in images]
    options = "--inputs", "photos", "--pixels", "0..1"
    result = optap("compare", sample.MODEL, sample.MODEL, *options, "--rounds", 6, "--json")
    assert json.loads(result.stdout)["a_accuracy"] == np.mean(answers == labels) > 0.9
    optap("train", sample.MODEL, *options, "--rate", 0.01, "--out", "tuned.tflite")
    assert (tmp_path / "tuned.tflite").exists()
