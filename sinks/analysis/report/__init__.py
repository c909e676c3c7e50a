"""One HTML page about a log, which needs no network."""

from __future__ import annotations

from importlib.util import find_spec

from instrument import OptapError
from sinks.arrow.reader import Logs, as_list
from sinks.files import StrPath, refuse_existing, written_atomically


def report(
    logs: Logs,
    out: StrPath,
    *,
    ranges: StrPath | None = None,
    baseline: Logs | None = None,
    overwrite: bool = False,
) -> None:
    """Write an HTML report to `out`. A `ranges` file adds tensor ranges, and a `baseline` log adds a diff.

    With exactly two logs and no baseline, the page covers both, and its diff is from the first to the second.
    """
    if not all(map(find_spec, ("altair", "jinja2", "vl_convert"))):
        raise OptapError("a report needs more packages: pip install altair jinja2 vl-convert-python")
    from sinks.analysis.report.page import render

    refuse_existing(out, overwrite)
    logs = as_list(logs)
    compared = None
    if baseline is not None:
        compared = as_list(baseline), logs
    elif len(logs) == 2:
        compared = logs[:1], logs[1:]
    page = render(logs, ranges, compared)
    with written_atomically(out, overwrite=overwrite) as draft:
        draft.write_text(page, encoding="utf-8")
