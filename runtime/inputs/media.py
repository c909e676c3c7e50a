"""Turns photos and sounds into what an input takes: its size, its order of axes, and its scale."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runtime.errors import InputError
from runtime.inputs.files import PIXEL_SCALES, InputFiles
from runtime.inputs.metadata import PixelScale
from runtime.inputs.signature import TensorSpec
from runtime.model.graph import Array

_PHOTO_FORMATS = "JPEG", "PNG", "BMP", "WEBP", "TIFF"
ASK_FOR_PIXELS = f"say what the model takes for a pixel with --pixels {'|'.join(PIXEL_SCALES)}"
_MOST_RANGE_RATIO = 4
_MIDDLE_GREY = 127


class Picture(NamedTuple):
    """The axes of an input that takes a photo. A height or a width of -1 is free."""

    height: int
    width: int
    channels: int
    channel_axis: int

    @classmethod
    def of(cls, spec: TensorSpec) -> Picture | None:
        sizes = spec.shape_signature
        if len(sizes) == 4 and sizes[0] in (-1, 1):
            sizes = sizes[1:]
        elif len(sizes) == 3 and sizes[0] == -1 and sizes[2] != 3:  # a batch of grey photos
            sizes = (1, *sizes[1:])
        if len(sizes) != 3:
            return None
        readings = cls(sizes[0], sizes[1], sizes[2], -1), cls(sizes[1], sizes[2], sizes[0], -3)
        return next((p for p in readings if p.channels in (1, 3) and 1 not in (p.height, p.width)), None)


def read_photo(file: Path, spec: TensorSpec) -> Array:
    """Return the bytes of a photo, upright and in the input's shape."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    with file.open("rb") as content:
        try:
            photo: Any = ImageOps.exif_transpose(Image.open(content, formats=_PHOTO_FORMATS))
        except UnidentifiedImageError as error:
            raise InputError("it is no JPEG, PNG, BMP, WebP or TIFF photo; convert or remove it") from error
        except Exception as error:  # each of Pillow's decoders has errors of its own
            raise InputError(f"the photo cannot be read ({error}); replace or remove it") from error
    if photo.mode.startswith("I;16"):  # Pillow would clip these, and not scale them
        return laid_out(np.round(np.asarray(photo) / 257).astype(np.uint8), spec)
    if photo.mode in ("I", "F", "LAB"):
        raise InputError("its pixels are not grey or colour values of 8 or 16 bits; save it as PNG")
    photo.info.pop("transparency", None)
    return laid_out(np.asarray(photo.convert("RGB")), spec)


def laid_out(pixels: Array, spec: TensorSpec) -> Array:
    """Stretch grey or RGB bytes, with their channels last, to the input's size, and order their axes."""
    from PIL import Image

    picture = Picture.of(spec)
    if picture is None:
        raise InputError(
            f"input {spec.name!r} is {spec}, which is not one photo of 1 or 3 channels; give it arrays"
        )
    photo = Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    width = picture.width if picture.width > 0 else photo.width
    height = picture.height if picture.height > 0 else photo.height
    photo = photo.convert("L" if picture.channels == 1 else "RGB")
    photo = photo.resize((width, height), Image.Resampling.BILINEAR)
    array = np.moveaxis(np.atleast_3d(np.asarray(photo)), -1, picture.channel_axis)
    return array[None] if len(spec.shape_signature) == 4 else array


def scaled(pixels: Array, spec: TensorSpec, source: InputFiles, *, is_photo: bool) -> Array:
    """Return bytes as the real numbers that the input takes or, where they fit it as they are, in its type.

    If nothing gives their scale, a photo is refused. An array may be ready for the model, so it comes back
    unchanged, unless the model's weights rule that out.
    """
    asked, spanned = source.pixels, _spanned_scale(spec)
    is_stored = asked == "0..255" or not (asked or (is_photo and spec.scale))
    if (spec.dtype == np.uint8 and is_stored) or (spanned and asked in (None, spanned)):
        return (pixels.astype(np.int16) + np.iinfo(spec.dtype).min).astype(spec.dtype)
    scale = PIXEL_SCALES[asked] if asked else spec.metadata.pixel_scale
    if scale is None:
        if is_photo:
            raise InputError(
                f"input {spec.name!r} is {spec}, with no scale in its metadata; {ASK_FOR_PIXELS}"
            )
        if spec.metadata.needs_small_values and pixels.max(initial=0) > _MIDDLE_GREY:
            raise InputError(
                f"the samples are uint8, but input {spec.name!r} is {spec}, and its weights are too large for"
                f" values from 0 to 255; {ASK_FOR_PIXELS}"
            )
        return pixels
    _refuse_other_range(spec, scale)
    means, deviations = (np.array(values, np.float32) for values in scale)
    if len(means) > 1:
        picture = Picture.of(spec)
        if picture is None or picture.channels != len(means):
            raise InputError(
                f"the pixel scale is for {len(means)} channels, but input {spec.name!r} is {spec}"
            )
        if picture.channel_axis != -1:
            means, deviations = means[:, None, None], deviations[:, None, None]
    real: Array = (pixels - means) / deviations
    return real


def _ends(scale: PixelScale) -> Array:
    """Return what black and white become in the first channel."""
    means, deviations = scale
    return np.array([(byte - means[0]) / deviations[0] for byte in (0, 255)])


def _stored_ends(spec: TensorSpec) -> Array:
    limits = np.iinfo(spec.dtype)
    return spec.as_real(np.array([limits.min, limits.max]))


def _spanned_scale(spec: TensorSpec) -> str | None:
    """Return the scale whose 256 values are the very steps of a quantized input, which thereby states it."""
    if spec.scale and spec.is_quantized and spec.dtype.itemsize == 1:
        for name in "0..255", "0..1", "-1..1":
            if np.abs(_stored_ends(spec) - _ends(PIXEL_SCALES[name])).max() < 1.1 * spec.scale:
                return name
    return None


def _refuse_other_range(spec: TensorSpec, scale: PixelScale) -> None:
    if spec.is_quantized:
        (low, high), (black, white) = _stored_ends(spec), _ends(scale)
        if not 1 / _MOST_RANGE_RATIO < (white - black) / (high - low) < _MOST_RANGE_RATIO:
            raise InputError(
                f"input {spec.name!r} is quantized for values from {low:.3g} to {high:.3g}, but these pixels"
                f" go from {black:.3g} to {white:.3g}; {ASK_FOR_PIXELS}"
            )


def count_windows(file: Path, spec: TensorSpec, source: InputFiles, first: Path) -> int:
    """Return how many samples a sound gives, without decoding it. `first` is the first of the sounds."""
    length = spec.shape_signature[_time_axis(spec)]
    frames = _frames_at_model_rate(file, spec, source, first)
    return max(1, round(frames / length)) if length > 0 else 1


def read_sound(file: Path, spec: TensorSpec, source: InputFiles, first: Path) -> Array:
    """Return a sound at the model's rate, as a stack of windows in the input's shape.

    The last window is filled with silence, or left out if the sound covers less than half of it.
    """
    axis, frames = _time_axis(spec), _frames_at_model_rate(file, spec, source, first)
    with _opened(file) as sound:
        wave = sound.read(dtype="float32", always_2d=True)
    shape = [abs(size) for size in spec.shape_signature]
    length, shape[axis] = spec.shape_signature[axis], 1
    channels = math.prod(shape)
    shape[axis] = length = length if length > 0 else frames
    if wave.shape[1] != channels:
        wave = wave.mean(axis=1, keepdims=True).repeat(channels, axis=1)
    if len(wave) != frames:  # through the spectrum, which drops the tones that the new rate cannot hold
        wave = np.fft.irfft(np.fft.rfft(wave, axis=0, norm="forward"), frames, axis=0, norm="forward")
    total = length * count_windows(file, spec, source, first)
    windows = np.pad(wave[:total], [(0, max(0, total - frames)), (0, 0)]).reshape(-1, length, channels)
    if 2 in shape[:axis]:
        windows = windows.swapaxes(1, 2)
    if spec.dtype == np.int16 and not spec.scale:
        windows = np.clip(np.round(windows * 32768), -32768, 32767).astype(np.int16)
    return windows.reshape(-1, *shape)


def _time_axis(spec: TensorSpec) -> int:
    """Return the axis along which a wave runs. Of the others, one may be for two channels."""
    sizes = spec.shape_signature
    axes = [at for at, size in enumerate(sizes) if size > 2] or [at for at, n in enumerate(sizes) if n < 0]
    if not axes or abs(math.prod(sizes) // sizes[axes[-1]]) not in (1, 2):
        raise InputError(
            f"input {spec.name!r} is {spec}, which is not a sound wave; give arrays of the features it takes"
        )
    return axes[-1]


def _frames_at_model_rate(file: Path, spec: TensorSpec, source: InputFiles, first: Path) -> int:
    """A model that states no rate takes only clips that were cut for it: of its length, and of one rate."""
    with _opened(file) as sound:
        frames, rate = int(sound.frames), int(sound.samplerate)
    if not frames:
        raise InputError("it holds no sound; remove it")
    if model_rate := source.sample_rate or spec.metadata.sample_rate:
        return max(1, round(frames * model_rate / rate))
    with _opened(first) as sound:
        is_cut_to_fit = rate == sound.samplerate and frames == spec.shape_signature[_time_axis(spec)]
    if not is_cut_to_fit:
        raise InputError(
            f"its sample rate is {rate} Hz, and the model does not state its own; give it with --sample-rate"
        )
    source.warn(
        f"the model does not state its sample rate, so sounds of its length go in at their own {rate} Hz;"
        " if it takes another, give that with --sample-rate"
    )
    return frames


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import soundfile

    with file.open("rb") as content:
        try:
            with soundfile.SoundFile(content) as sound:
                yield sound
        except soundfile.LibsndfileError as error:
            raise InputError(f"it is not a whole WAV or FLAC file ({error.error_string})") from error
