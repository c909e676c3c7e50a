"""Photos and sounds as people have them."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from PIL import Image

from runtime import InputError, InputFiles, Session, TensorSpec, read_samples
from runtime.inputs.metadata import Metadata

RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def spec(*sizes, dtype="float32", scale=None, zero_point=None, **metadata):
    shape = tuple(map(abs, sizes))
    return TensorSpec("x", np.dtype(dtype), shape, sizes, scale, zero_point, metadata=Metadata(**metadata))


def read(path, spec, **options):
    return np.array([x for (x,) in read_samples(InputFiles(path, **options), [spec])])


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    return tmp_path / "a.png"


IMAGENET = (RGB / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
SIGNED = spec(1, 4, 6, 3, dtype="int8", scale=0.02, zero_point=-10)


@pytest.mark.parametrize(
    ("taken", "pixels", "expected"),
    [
        (spec(1, 4, 6, 3), "0..255", RGB),
        (spec(-1, -1, -1, 3), "0..1", RGB / 255),
        (spec(4, 6, 3), "-1..1", RGB / 127.5 - 1),
        (spec(1, 3, 4, 6), "imagenet", IMAGENET.transpose(2, 0, 1)),
        (spec(1, 4, 6, 3, pixel_scale=((10,), (2,))), None, (RGB - 10.0) / 2),
        (spec(-1, 4, 6), "0..255", Image.fromarray(RGB).convert("L")),
        (spec(1, 2, 3, 3, dtype="uint8"), None, Image.fromarray(RGB).resize((3, 2), Image.BILINEAR)),
        (spec(1, 4, 6, 3, dtype="uint8", scale=1 / 128, zero_point=128), "-1..1", RGB),
        (spec(1, 4, 6, 3, dtype="int8", scale=1 / 255, zero_point=-128), None, RGB - 128.0),
        (SIGNED, "imagenet", np.clip(np.round(IMAGENET / 0.02) - 10, -128, 127)),
    ],
)
def test_a_photo_and_its_array_are_laid_out_and_scaled(photo, taken, pixels, expected):
    np.save(photo.with_suffix(".npy"), RGB[None])
    for path in [photo] + [photo.with_suffix(".npy")] * bool(pixels):
        (got,) = read(path, taken, pixels=pixels)
        assert got.dtype == taken.dtype and taken.fits(got.shape)
        np.testing.assert_allclose(got.squeeze(), np.asarray(expected), atol=1e-5)


def test_every_kind_of_photo_gives_the_same_picture(tmp_path):
    grey = np.kron([[0, 255, 100], [200, 50, 150]], np.ones((8, 8))).astype(np.uint8)
    photo, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    for mode in "L", "LA", "P", "RGBA":
        photo.convert(mode).save(tmp_path / f"{mode}.png")
    photo.convert("CMYK").save(tmp_path / "print.JPG", quality=100)
    photo.rotate(90, expand=True).save(tmp_path / "phone.jpeg", exif=exif, quality=100)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    got = read(tmp_path, spec(1, 16, 24, 3), pixels="0..255")
    np.testing.assert_allclose(got, np.broadcast_to(grey[..., None], (7, 1, 16, 24, 3)), atol=1)


@pytest.mark.parametrize(
    ("taken", "pixels", "message"),
    [
        (spec(1, 4, 6, 3), None, r"a\.png: .* no scale.*--pixels"),
        (SIGNED, None, "no scale"),
        (SIGNED, "0..255", "quantized for values from -2.36 to 2.74"),
        (spec(1, 4, 6, 1), "imagenet", "for 3 channels"),
        (spec(1, 640), "0..1", "not one photo"),
    ],
)
def test_a_photo_that_does_not_suit_the_input_is_refused(photo, taken, pixels, message):
    with pytest.raises(InputError, match=message):
        read(photo, taken, pixels=pixels)


@pytest.mark.parametrize("name", ["cut.png", "text.jpg", "text.wav"])
def test_a_damaged_file_is_named(photo, name):
    photo.with_name(name).write_bytes(photo.read_bytes()[:60] if name == "cut.png" else b"text")
    with pytest.raises(InputError, match=name):
        read(photo.with_name(name), spec(1, 8) if name == "text.wav" else spec(1, 4, 6, 3), pixels="0..1")


def test_files_come_by_number_and_none_is_skipped_in_silence(tmp_path, caplog):
    for name, value in ("a/img_10", 2), ("a/IMG_2", 1), ("b/img_1", 3):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (2, 2), value).save(tmp_path / f"{name}.png")
    (tmp_path / "b/loop").symlink_to(tmp_path)
    for name in "a/x.heic", ".DS_Store":
        (tmp_path / name).touch()
    files, specs = InputFiles(tmp_path), [spec(2, 2, 1, dtype="uint8")]
    samples = pickle.loads(pickle.dumps(read_samples(files, specs)))
    assert [x.max() for (x,) in samples] == [1, 2, 3]
    assert (len(samples), samples[-1][0].max(), len(samples[1:])) == (3, 3, 2)
    assert [x.max() for (x,) in read_samples(files, specs, mixed=True)] == [1, 3, 2]
    (warning,) = caplog.messages
    assert "skipped 1 file" in warning and "x.heic" in warning


def test_bytes_for_a_float_model_are_scaled_doubted_or_refused(tmp_path, corpus, caplog):
    def first(model, **options):
        (taken,) = Session(corpus / "models" / f"{model}.tflite").inputs
        np.save(tmp_path / "x.npy", np.full(taken.shape, 255, np.uint8))
        return read(tmp_path / "x.npy", taken, **options).max()

    assert first("deeplabv3_257_float") == 1  # by its metadata
    assert first("mobilenet_v1_025_224_float", pixels="0..255") == 255
    with pytest.raises(InputError, match=r"uint8.*float32.*--pixels"):
        first("mobilenet_v1_025_224_float")
    assert not caplog.messages
    assert first("resnet8_float") == 255
    assert "uint8" in caplog.text


def test_raw_values_for_an_onnx_model_are_refused_until_their_scale_is_given(tmp_path, corpus):
    (taken,) = Session(corpus / "models/ultraface_rfb_320.onnx").inputs
    for dtype, fix in (("int16", "WAV"), ("uint8", "--pixels")):
        np.save(path := tmp_path / f"{dtype}.npy", np.full(taken.shape, 51, dtype))
        with pytest.raises(InputError, match=f"{dtype}.*float32.*{fix}"):
            read(path, taken)
    assert [read(path, taken, pixels=scale).max() for scale in ("0..255", "0..1")] == pytest.approx([51, 0.2])


def tone(rate, seconds):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(("name", "rate"), [("a.wav", 8000), ("a.flac", 48000), ("a.WAV", 4000)])
def test_a_sound_is_resampled_mixed_and_cut_into_windows(tmp_path, name, rate):
    soundfile.write(tmp_path / name, np.outer(tone(rate, 0.275), [1.5, 0.5]), rate)
    expected = np.pad(tone(8000, 0.275), (0, 200)).reshape(3, 1, 800)
    np.testing.assert_allclose(read(tmp_path, spec(-1, 800), sample_rate=8000), expected, atol=1e-3)
    pcm = spec(1, 800, dtype="int16", sample_rate=8000)
    np.testing.assert_allclose(read(tmp_path, pcm), expected * 32768, atol=33)
    assert len(read_samples(tmp_path, [pcm])) == 3
    stereo = read(tmp_path, spec(1, 2, -1), sample_rate=8000)
    np.testing.assert_allclose(stereo[0, 0], np.outer([1.5, 0.5], tone(8000, 0.275)), atol=1e-3)


def test_a_rate_that_the_model_does_not_state_is_never_ignored(tmp_path, caplog):
    taken = spec(1, 800)
    soundfile.write(tmp_path / "a.wav", tone(8000, 0.1), 8000)
    assert read(tmp_path, taken).shape == (1, 1, 800) and "8000 Hz" in caplog.text
    with pytest.raises(InputError, match="--sample-rate"):
        read(tmp_path, replace(taken, shape_signature=(1, 400)))
    soundfile.write(tmp_path / "b.wav", tone(16000, 0.05), 16000)
    with pytest.raises(InputError, match=r"b\.wav: .*16000 Hz.*--sample-rate"):
        read(tmp_path, taken)
