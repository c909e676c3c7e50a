"""What a model should answer for each sample: from arrays, from text or CSV, or from sub-folders' names."""

from __future__ import annotations

import csv
import io
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runtime.errors import InputError
from runtime.inputs.files import ARRAYS, PHOTOS, SOUNDS, InputFiles, by_number, first_few, naming
from runtime.inputs.samples import StoredSamples, joined, pick, read_arrays
from runtime.inputs.signature import TensorSpec
from runtime.model.graph import Array
from sinks.files import StrPath

_LABEL_HEADING = re.compile(
    r"(true|actual|expected)? ?((label|class|category|target|digit)(e?s)? ?(id|idx|index|name|number|no)?"
    r"|y( true)?|ground ?truth|gt)"
)
_SAMPLE_SUFFIX = re.compile(f"({'|'.join(map(re.escape, (*ARRAYS, *PHOTOS, *SOUNDS)))})$", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"'?([-+]?[0-9]{1,9})(?:[.,]0*)?")
_MOST_TITLE_ROWS = 5


class _Label(NamedTuple):
    text: str
    place: str
    """Where it is written, for a message."""


class _Row(NamedTuple):
    line: int
    cells: dict[int, str]
    """Those that are not empty, by their column."""


def read_targets(
    path: StrPath,
    specs: Sequence[TensorSpec],
    inputs: StrPath | None = None,
    input_specs: Sequence[TensorSpec] = (),
) -> list[Array]:
    """Return one array for each output, with its expected values or class numbers along the first axis.

    `path` has arrays, or labels as text or CSV, or is the folder of the `inputs`, with a sub-folder for each
    class. Labels that go by file are repeated for each sample that the file gives for `input_specs`.
    """
    samples = None if inputs is None else StoredSamples(inputs, input_specs)
    is_by_folder = samples is not None and _is_same(path, samples.source) and bool(_class_folders(samples))
    if not is_by_folder and (Path(path).is_dir() or Path(path).suffix.lower() in (*ARRAYS, *PHOTOS, *SOUNDS)):
        return _read_arrays_of_targets(path, specs)
    with naming(path):
        if len(specs) != 1:
            raise InputError("labels are for a model with one output; give an .npz with an array for each")
        if samples is not None and is_by_folder:
            labels = [_Label(name, f"the folder {name!r}") for name in _class_folders(samples)]
        else:
            labels = _labels_in(_read_rows(Path(path)), samples)
        numbers = _class_numbers(labels, specs[0], InputFiles.of(inputs or path))
    is_by_file = samples is not None and len(numbers) == len(samples.files)
    return [np.repeat(numbers, samples.counts) if samples is not None and is_by_file else numbers]


def folder_labels(
    inputs: StrPath, specs: Sequence[TensorSpec], input_specs: Sequence[TensorSpec]
) -> Array | None:
    """Return the classes that the inputs' sub-folders name, for a caller that can do without."""
    samples = StoredSamples(inputs, input_specs)
    if not _class_folders(samples) or [len(spec.shape) for spec in specs] != [2] or specs[0].shape[1] < 2:
        return None
    if specs[0].shape in (spec.shape for spec in input_specs):  # a reconstruction, and not scores
        return None
    len(samples)  # a bad sample is an error, and no mere reason to leave the labels out
    try:
        return read_targets(inputs, specs, inputs, input_specs)[0]
    except InputError as error:
        if samples.source.classes:
            raise
        samples.source.warn(f"the sub-folders are not taken as labels: {error}")
        return None


def _is_same(path: StrPath, other: StrPath) -> bool:
    return Path(path).resolve() == Path(other).resolve()


def _class_folders(samples: StoredSamples) -> list[str]:
    """Return the sub-folder that each file is in, or nothing unless every file is in one."""
    paths = [file.relative_to(samples.source).parts for file in samples.files]
    return [parts[0] for parts in paths] if all(len(parts) > 1 for parts in paths) else []


def _read_arrays_of_targets(path: StrPath, specs: Sequence[TensorSpec]) -> list[Array]:
    parts = []
    for file in InputFiles.of(path).files():
        if file.suffix.lower() not in ARRAYS:
            raise InputError(
                f"{file} has no label; put it in the sub-folder of its class, or give a file with --labels"
            )
        with naming(file):
            parts.append(_targets_of(read_arrays(file), specs))
    if not parts:
        raise InputError(f"{path} holds no targets; give a .npy, an .npz or a folder of them")
    return joined(parts, path)


def _targets_of(arrays: Mapping[str, Array], specs: Sequence[TensorSpec]) -> list[Array]:
    """Pick each output's array. If none has the only output's name, the only integer vector is taken."""
    labels = [array for array in arrays.values() if array.ndim == 1 and array.dtype.kind in "iu"]
    if len(specs) == len(labels) == 1 and specs[0].tensor_name not in arrays:
        arrays = {specs[0].name: labels[0], **arrays}
    targets = []
    for spec in specs:
        array = np.atleast_1d(pick(arrays, spec, is_only=len(specs) == 1))
        if array.ndim > len(spec.shape):  # each sample has a batch axis of its own
            array = array.reshape(math.prod(array.shape[:2]), *array.shape[2:])
        targets.append(array)
    return targets


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError("it is not text in UTF-8; save it as that, or as 'CSV UTF-8'") from error


def _read_rows(file: Path) -> list[_Row]:
    """Split the lines at the separator that most of them have. Empty lines and comments are left out."""
    text = _read_text(file)

    def split(separator: str) -> list[tuple[int, list[str]]]:
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        return [(line, row) for line, row in rows if any(row) and not re.match(r"#( |$)|sep=", row[0])]

    try:
        rows = max(map(split, "\t;,|"), key=lambda rows: sum(len(row) > 1 for _, row in rows))
    except csv.Error as error:
        raise InputError(f"it is not a table ({error}); check its quotes") from error
    wide = [row for _, row in rows if len(row) > 1]
    # Below a heading of one column, 3,0 has a decimal comma.
    has_decimal_commas = len(wide) < len(rows) and all(_number(",".join(row)) is not None for row in wide)
    if 2 * len(wide) < len(rows) or has_decimal_commas:  # one label on each line, or "img_1.png 3"
        rows = [(line, _split_at_space(" ".join(row).strip())) for line, row in split("\t")]
    if len(rows) == 1 and len(rows[0][1]) > 2:  # all the labels on one line
        rows = [(line, [cell]) for line, row in rows for cell in row if cell]
    return [_Row(line, {at: cell for at, cell in enumerate(row) if cell}) for line, row in rows]


def _split_at_space(text: str) -> list[str]:
    """Split a line after a file's name, or between numbers. A class's name may have spaces in it."""
    words = text.split()
    for at, word in enumerate(words[:-1], 1):
        if _SAMPLE_SUFFIX.search(word):
            return [" ".join(words[:at]), " ".join(words[at:])]
    return words if all(_number(word) is not None for word in words) else [text]


def _labels_in(rows: Sequence[_Row], samples: StoredSamples | None) -> list[_Label]:
    """Return the label of each file if a column names the files, and otherwise the labels in their order."""
    rows, columns = _below_heading(rows)
    width = max((len(row.cells) for row in rows), default=0)
    if not width:
        raise InputError("it holds no labels")
    is_by_name = samples is not None and (
        len(samples.files) > 1 or samples.files[0].suffix.lower() not in ARRAYS
    )
    files = _files_by_name(samples) if samples is not None and is_by_name and width > 1 else {}
    filled = sorted({at for row in rows for at in row.cells})
    name_column = _name_column(rows, [at for at in filled if [at] != columns], files)
    if samples is None or name_column is None:
        if not columns:  # what comes before the first number is a title
            numbered = [any(_number(cell) is not None for cell in row.cells.values()) for row in rows]
            rows = rows[numbered.index(True) :] if 2 * sum(numbered) >= len(rows) else rows
        if len(rows[-1].cells) > 1 and _plain(rows[-1].cells.get(0, "")) in ("total", "sum"):
            rows = rows[:-1]
        column = _label_column(rows, columns)
        if files and column != filled[0]:
            _refuse_shuffled(rows, filled[0])
        return [_label(row, column) for row in rows]
    named = [(row, _files_named(row.cells.get(name_column, ""), files)) for row in rows]
    column = _label_column([row for row, found in named if found], columns, name_column)
    labels: dict[Path, _Label] = {}
    for row, found in named:
        if len(found) > 1:
            raise InputError(
                f"line {row.line}: {row.cells[name_column]!r} may be {found[0]} or {found[1]}; write its path"
            )
        for file in found:
            label = _label(row, column)
            if _plain((earlier := labels.setdefault(file, label)).text) != _plain(label.text):
                raise InputError(f"{earlier.place} and {label.place} give {file} different labels; keep one")
    if missing := [str(file) for file in samples.files if file not in labels]:
        raise InputError(f"it has no label for {len(missing):,} of the files: {first_few(missing)}")
    return [labels[file] for file in samples.files]


def _below_heading(rows: Sequence[_Row]) -> tuple[Sequence[_Row], list[int]]:
    """Return the rows below the heading, and the columns that it calls labels; all rows if there is none."""
    for at in reversed(range(min(len(rows), _MOST_TITLE_ROWS + 1))):  # the first of two headings is a title
        cells = rows[at].cells
        columns = [n for n, cell in cells.items() if _LABEL_HEADING.fullmatch(_plain(cell))]
        # A word that comes again in its column, such as "target", is the name of a class.
        if columns and sum(row.cells.get(columns[0]) == cells[columns[0]] for row in rows) == 1:
            return rows[at + 1 :], columns
    return rows, []


def _name_column(rows: Sequence[_Row], columns: Iterable[int], files: Mapping[str, list[Path]]) -> int | None:
    """Return the column that names the most files. One of names with suffixes comes first, found or not."""

    def rank(at: int) -> tuple[bool, int]:
        cells = {row.cells[at] for row in rows if at in row.cells}
        has_suffixes = 2 * sum(bool(_SAMPLE_SUFFIX.search(cell)) for cell in cells) > len(cells)
        return has_suffixes, sum(bool(_files_named(cell, files)) for cell in cells)

    best = max(columns, key=rank, default=None) if files else None
    return best if best is not None and any(rank(best)) else None


def _label_column(rows: Sequence[_Row], headed: list[int], name_column: int | None = None) -> int:
    """Return the one column that can hold the labels. Class numbers come before the names beside them."""
    columns = [at for at in headed or sorted({at for row in rows for at in row.cells}) if at != name_column]
    cells = {at: [row.cells.get(at, "") for row in rows] for at in columns}
    counting = [list(range(start, start + len(rows))) for start in (0, 1)]
    numbers = {at: list(map(_number, cells[at])) for at in columns}
    columns = [at for at in columns if not _SAMPLE_SUFFIX.search(cells[at][0])] if rows else columns
    if headed:
        columns = [at for at in columns if None not in numbers[at]] or columns
    columns = [at for at in columns if numbers[at] not in counting] or columns
    if len(columns) > 1:
        raise InputError(
            f"line {rows[0].line}: the label may be {cells[columns[0]][0]!r} or {cells[columns[1]][0]!r};"
            " give the right column, and no other, the heading 'label'"
        )
    return columns[0] if columns else -1


def _refuse_shuffled(rows: Sequence[_Row], column: int) -> None:
    """Labels cannot go by order if their rows have names of their own, which are in another order."""
    names = [row.cells.get(column, "") for row in rows]
    if len(set(names)) == len(names) and names != sorted(names, key=by_number):
        raise InputError(
            f"its first column ({first_few(names)}) names none of the files, and is not in their order;"
            " write the files' names there, or remove it"
        )


def _label(row: _Row, column: int) -> _Label:
    if column not in row.cells:
        raise InputError(f"line {row.line} has no label; fill it in, or remove the line")
    return _Label(row.cells[column], f"line {row.line}")


def _files_by_name(samples: StoredSamples) -> dict[str, list[Path]]:
    """Return the files under each way to name them: with or without their folders and their suffix."""
    files = defaultdict(list)
    for file in samples.files:
        for name in file.absolute(), file.absolute().with_suffix(""):
            for tail in _tails(str(name)):
                files[tail].append(file)
    return dict(files)


def _files_named(text: str, files: Mapping[str, list[Path]]) -> list[Path]:
    """Return the files whose paths end most like `text`, if their folders do not say otherwise."""
    tails = _tails(text)
    for tail in tails:
        if found := files.get(tail):
            # train/cat/1.png is not dog/1.png, but old/photos/1.png may well be new/1.png.
            is_elsewhere = "/" in tails[0] and "/" not in tail and len(found) > 1
            return [] if is_elsewhere else found
    return []


def _tails(path: str) -> list[str]:
    """Return a/b/c, b/c and c. A spreadsheet drops the zeros from 007, so a number is taken by its value."""
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", path).casefold())
    parts[-1] = parts[-1] if (number := _number(parts[-1])) is None else str(number)
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _class_numbers(labels: Sequence[_Label], scores: TensorSpec, source: InputFiles) -> Array:
    """A label is a class's number, or a name in the list of classes, or else numbered alphabetically."""
    count = max(2, scores.shape[-1] if scores.shape else 1)
    names = _listed_classes(source.classes, count) if source.classes else scores.metadata.class_names
    numbered = [_number(label.text) is not None for label in labels]
    if not names and 2 * sum(numbered) < len(labels):
        names = _alphabetical_classes([label.text for label in labels], count, source)
    by_name = defaultdict(list)
    for at, name in enumerate(names):
        by_name[_plain(name)].append(at)
    if all(numbered) and not all(_plain(label.text) in by_name for label in labels):
        by_name.clear()
    numbers = []
    for text, place in labels:
        found = by_name.get(_plain(text), [])
        if len(found) > 1:
            raise InputError(f"{place}: {text!r} names classes {found[0]} and {found[1]}; give its number")
        number = found[0] if found else _number(text)
        if number is None or not 0 <= number < count:
            known = f", or a name such as {first_few(names)}" if names else ""
            raise InputError(f"{place}: {text!r} is no class; give a number from 0 to {count - 1}{known}")
        numbers.append(number)
    return np.array(numbers, np.int64)


def _listed_classes(file: StrPath, count: int) -> list[str]:
    with naming(file):
        names = [name for line in _read_text(Path(file)).splitlines() if (name := line.strip(' \t",;'))]
        if len(names) != count:
            raise InputError(
                f"it lists {len(names):,} classes, but the model has {count:,}; give each a line"
            )
    return names


def _alphabetical_classes(texts: Sequence[str], count: int, source: InputFiles) -> list[str]:
    """Number the classes as torchvision and Keras do, if they are all there and their order is plain."""
    names = sorted({_plain(text): text for text in reversed(texts)}.values(), key=by_number)
    fix = "list the model's classes in their order, one on each line, and give that file with --classes"
    if len(names) != count:
        raise InputError(
            f"it names {len(names):,} classes ({first_few(names)}), but the model has {count:,}; {fix}"
        )
    spelled = names if len(set(texts)) == count else [name.casefold() for name in names]
    if spelled != sorted(spelled):
        raise InputError(
            f"its classes ({first_few(names)}) sort one way as text and another by number or case; {fix}"
        )
    source.warn(
        f"the classes are numbered from 0 in alphabetical order ({first_few(names)}); if that is wrong, {fix}"
    )
    return names


def _number(text: str) -> int | None:
    """Return the whole number in 3, 03, 3.0, "3,00" or numpy's 3.000e+00."""
    if found := _WHOLE_NUMBER.fullmatch(text):
        return int(found[1])
    is_scientific = re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+0?[0-9]", text) and float(text).is_integer()
    return int(float(text)) if is_scientific else None


def _plain(text: str) -> str:
    """Return a name without its case, and with a space for each run of spaces, dashes and underscores."""
    if (number := _number(text)) is not None:
        return str(number)
    return " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFC", text).casefold())).strip()
