"""onert's exec_time.json: backend, operator type, quantized flag, and [size in bytes, µs] by rising size."""

from __future__ import annotations

import bisect
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from instrument import CostKey, OperatorInfo
from sinks.files import FormatError, StrPath, local_path, written_atomically

__all__ = ["UNSUPPORTED_US", "ExecTimeSink", "ExecTimes", "read_exec_times"]

UNSUPPORTED_US = 2**31 - 1
MAX_FILE_BYTES = 64 * 2**20

_Series = tuple[str, str, bool]


class ExecTimes:
    """Follows onert's rules for updates and lookups. Letter case does not matter in names."""

    def __init__(self) -> None:
        self._times_us: dict[_Series, dict[int, int]] = {}
        self._spellings: dict[_Series, _Series] = {}

    def __bool__(self) -> bool:
        return bool(self._times_us)

    def records(self, backend: str, operator_type: str, is_quantized: bool) -> dict[int, int]:
        """From size to time."""
        return self._times_us.get((backend.lower(), operator_type.lower(), is_quantized), {})

    def update(self, key: CostKey, time_us: int) -> None:
        """A known size gets the mean of old and new. UNSUPPORTED_US replaces every size, for good."""
        series = key.backend.lower(), key.operator_type.lower(), key.is_quantized
        self._spellings.setdefault(series, key[:3])
        records = self._times_us.setdefault(series, {})
        if time_us == UNSUPPORTED_US:
            self._times_us[series] = {key.size_bytes: time_us}
        elif next(iter(records.values()), None) != UNSUPPORTED_US:  # it is always the only record
            records[key.size_bytes] = (records.get(key.size_bytes, time_us) + time_us) // 2

    def lookup(self, backend: str, operator_type: str, is_quantized: bool, size_bytes: int) -> int | None:
        """Along the line through the two nearest sizes. None if it was never measured.

        onert's cpu and ruy backends stand in for litert where that has no record.
        """
        aliases = ("litert", "cpu", "ruy") if backend == "litert" else (backend,)
        records = next(
            filter(None, (self.records(name, operator_type, is_quantized) for name in aliases)), {}
        )
        if len(records) <= 1 or size_bytes in records:
            return records.get(size_bytes, next(iter(records.values()), None))
        sizes = sorted(records)
        above = min(max(bisect.bisect(sizes, size_bytes), 1), len(sizes) - 1)
        x0, x1 = sizes[above - 1], sizes[above]
        time_us = records[x0] + int((size_bytes - x0) * (records[x1] - records[x0]) / (x1 - x0))
        return records[x0] if time_us < 0 and size_bytes > x1 else max(1, time_us)

    def lookup_operator(
        self, backends: Sequence[str], operator_type: str, info: OperatorInfo, *, spell: Callable[[str], str]
    ) -> list[int | None]:
        """Return its time on each backend. `spell` gives the file's name for an operator type.

        A file of optap 0.1 has the type's words run together instead, as Maximum where onert has Max.
        """
        for name in (spell(operator_type), operator_type.replace("_", "")):
            found = [self.lookup(backend, name, info.is_quantized, info.size_bytes) for backend in backends]
            if any(time_us is not None for time_us in found):
                break
        return found

    def copy(self) -> ExecTimes:
        twin = ExecTimes()
        twin._times_us = {series: dict(records) for series, records in self._times_us.items()}
        twin._spellings = dict(self._spellings)
        return twin

    def to_json(self) -> str:
        tree: dict[str, dict[str, dict[str, object]]] = {}
        for series, records in self._times_us.items():
            backend, operator_type, is_quantized = self._spellings[series]
            tree.setdefault(backend, {}).setdefault(operator_type, {})[f"{is_quantized:d}"] = sorted(
                records.items()
            )
        return json.dumps(tree)


def read_exec_times(path: StrPath) -> ExecTimes:
    times = ExecTimes()
    if Path(path).stat().st_size > MAX_FILE_BYTES:
        raise FormatError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes")
    try:
        for backend, operators in json.loads(Path(path).read_bytes().strip() or b"{}").items():
            for operator_type, flags in operators.items():
                for flag, records in flags.items():
                    is_quantized = {"0": False, "1": True}[flag.strip()]
                    for size_bytes, time_us in records:
                        if not all(isinstance(number, int | float) for number in (size_bytes, time_us)):
                            raise ValueError(f"[{size_bytes!r}, {time_us!r}] is not a pair of numbers")
                        if not (0 <= size_bytes < 2**63 and 0 <= time_us <= UNSUPPORTED_US):
                            raise ValueError(f"[{size_bytes}, {time_us}] is out of range")
                        key = CostKey(backend.strip(), operator_type.strip(), is_quantized, int(size_bytes))
                        times.update(key, int(time_us))
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:
        raise FormatError(f"{path} is not an exec_time.json ({error}); mend or remove it") from error
    return times


class ExecTimeSink:
    """Keeps the file `path` up to date with a ProfileObserver's times, on top of what it held at opening.

    With None for `path` they stay in `times`. `spell` gives the file's name for an operator type.
    """

    def __init__(self, path: StrPath | None, *, spell: Callable[[str], str] = str) -> None:
        self._path = path and local_path(path)
        self._spell = spell
        self._stored = read_exec_times(path) if path and Path(path).exists() else ExecTimes()
        self._lock = threading.Lock()
        self.times = self._stored

    def write_costs(self, durations_ns: Mapping[CostKey, float]) -> None:
        times = self._stored.copy()
        for key, duration_ns in durations_ns.items():
            time_us = min(round(duration_ns / 1000), UNSUPPORTED_US - 1)
            times.update(key._replace(operator_type=self._spell(key.operator_type)), time_us)
        with self._lock:
            self.times = times
            if self._path:
                with written_atomically(self._path, overwrite=True) as draft:
                    draft.write_text(times.to_json(), encoding="utf-8")
