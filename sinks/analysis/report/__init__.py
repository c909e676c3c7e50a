"""One HTML page about a log, which needs no network."""

from __future__ import annotations

from importlib.util import find_spec
from os.path import abspath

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

    Exactly two logs with no baseline are compared, from the first to the second, and each is described
    apart. Ranges that were recorded on another model give a warning, on the page and on the "optap" logger.
    """
    if not find_spec("jinja2"):
        raise OptapError("a report needs one more package: pip install jinja2")
    from sinks.analysis.report.page import render

    refuse_existing(out, overwrite)
    logs = as_list(logs)
    if baseline is not None:
        before = as_list(baseline)
        after = [log for log in logs if abspath(log) not in map(abspath, before)]  # noqa: PTH100, for URIs too
        page = render(after or logs, before, ranges)
    elif len(logs) == 2:
        page = render(logs[1:], logs[:1], ranges, describe_baseline=True)
    else:
        page = render(logs, [], ranges)
    with written_atomically(out, overwrite=overwrite) as draft:
        draft.write_text(page, encoding="utf-8")
