"""Opens a model for a command."""

from __future__ import annotations

from pathlib import Path

from runtime import Config, Session


def open_session(model: Path, config: Config) -> Session:
    """Open and prepare a session, so that a model that cannot run is refused before anything is written."""
    session = Session(model, config)
    session.prepare()
    return session
