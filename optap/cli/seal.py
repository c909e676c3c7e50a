"""`optap seal`."""

from __future__ import annotations

from optap.cli.options import LogsArgument
from optap.cli.tables import say, terminal
from sinks import FormatError
from sinks.files import without_keys
from sinks.text import counted


def seal(logs: LogsArgument) -> None:
    """Seal the segments that dead writers left open, so that pyarrow and duckdb read them."""
    from sinks.arrow.sealing import seal_log

    console, damage = terminal(), []
    for log in logs:
        done = seal_log(log)
        damage += done.damage
        sealed = f"sealed {counted(done.segments, 'segment')} of {counted(done.dead_writers, 'dead writer')}"
        say(console, f"{without_keys(log)}: {sealed if done.dead_writers else 'nothing to seal'}.")
        if done.live_writers:
            say(console, f"Left alone: {counted(done.live_writers, 'writer')} still running.")
        if done.unknown_writers:
            say(
                console,
                f"Left alone: {counted(done.unknown_writers, 'writer')} that cannot be checked from here. "
                "Such a writer counts as dead after 20 minutes of silence.",
            )
    if damage:
        raise FormatError(f"{'; '.join(damage)}; use `optap export` to save the runs before the damage")
