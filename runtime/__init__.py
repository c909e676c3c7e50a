"""Models and their execution. A session publishes events; it opens no log itself."""

from runtime.config import Config
from runtime.session import Session

__all__ = ["Config", "Session"]
