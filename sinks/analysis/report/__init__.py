"""One HTML page about a log, which needs no network."""

from __future__ import annotations

from importlib.util import find_spec
from os.path import abspath

from instrument import OptapError, UsageError
from sinks.analysis.selection import Selection
from sinks.arrow.reader import Logs, as_list
from sinks.files import StrPath, refuse_existing, written_atomically


def report(
    logs: Logs,
    out: StrPath,
    *,
    ranges: StrPath | None = None,
    baseline: Logs | None = None,
    select: Selection | None = None,
    show_private: bool = False,
    overwrite: bool = False,
) -> None:
    """Write an HTML report to `out`. A `ranges` file adds tensor ranges, and a `baseline` log adds a diff.

    Exactly two logs with no baseline are compared, from the first to the second, and each is described
    apart. Ranges that were recorded on another model give a warning, on the page and on the "optap" logger.
    `select` keeps only some runs, in a report that compares nothing. The page leaves out host names,
    attribute values, trace ids, user names and folders, unless `select` names them or `show_private` is set.
    """
    if not find_spec("jinja2"):
        raise OptapError("a report needs one more package: pip install jinja2")
    from sinks.analysis.report.page import render
    from sinks.analysis.report.wording import selection_in_words

    refuse_existing(out, overwrite)
    logs, select = as_list(logs), select or Selection()
    before = logs[:1] * (len(logs) == 2) if baseline is None else as_list(baseline)
    if select.backend or select.phase:
        raise UsageError("a report shows whole runs; choose a backend or phase in a summary instead")
    if before and selection_in_words(select):
        raise UsageError("a report compares whole logs; leave out the selection, or report on each log alone")
    after = [log for log in logs if abspath(log) not in map(abspath, before)]  # noqa: PTH100, for URIs too
    describe_baseline = bool(before) and baseline is None
    page = render(
        after or logs, before, ranges, select, describe_baseline=describe_baseline, show_private=show_private
    )
    with written_atomically(out, overwrite=overwrite) as draft:
        draft.write_text(page, encoding="utf-8")
