"""Opens a model for a command."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

from runtime import Config, Session

_STDERR = 2


def open_session(model: Path, config: Config) -> Session:
    """Open and prepare a session, so that a model that cannot run is refused before anything is written."""
    session = Session(model, config)
    prepare_quietly(session)
    return session


def prepare_quietly(session: Session) -> None:
    with engine_banner_hidden():
        session.prepare()


@contextmanager
def engine_banner_hidden() -> Iterator[None]:
    """LiteRT announces its delegate on the process's stderr, and has no switch for that."""
    sys.stderr.flush()
    with os.fdopen(os.dup(_STDERR), "w") as real, Path(os.devnull).open("w") as null, redirect_stderr(real):
        os.dup2(null.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(real.fileno(), _STDERR)
