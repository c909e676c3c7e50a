"""Records a model's ranges on inputs that are at hand."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import sinks
from instrument import MinMaxRecorder
from runtime.graph.model import Array
from runtime.session import Session
from sinks.files import StrPath


def calibrate(
    session: Session, samples: Iterable[Sequence[Array]], out: StrPath, *, signature: str | None = None
) -> int:
    """Run each sample, a list of inputs, and append its extremes to the file `out`. Returns how many.

    It raises rather than lose a run.
    """
    session.prepare()
    with sinks.MinMaxSink(out, on_full="block") as sink, session.attach(MinMaxRecorder(sink)) as tap:
        for sample in samples:
            if tap.error:
                break
            session.run(*sample, signature=signature)
    if error := tap.error or sink.statistics().error:
        raise error
    return tap.runs
