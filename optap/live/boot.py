"""What each Python process under `optap run` does at start-up. It imports no numpy and no engine."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from optap.live.farewell import Farewell
from optap.live.faults import contained
from optap.live.forks import guard_forks
from optap.live.hooks import hooks
from optap.live.loading import load_with_the_program
from optap.live.settings import Settings, hold_metrics

if TYPE_CHECKING:
    from optap.live.run_log import RunLog
    from runtime import Session, Tap


def start() -> None:
    """Watch for models, and open the control socket."""
    process = _Process(Settings.inherited())
    guard_forks()
    if process.settings.metrics:
        with contained("the metrics are not served"):
            hold_metrics(process.settings.metrics)
    if process.settings.records:
        from sinks.process.endings import call_at_end

        call_at_end(process.finish)
        os.register_at_fork(after_in_child=lambda: call_at_end(process.finish))
    hooks().install(process.tap, process.record)
    load_with_the_program(process.settings)
    with contained("`optap record` cannot reach this process"):
        from optap.live.control import listen

        listen()


class _Process:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._log: RunLog | None = None
        self._farewell = Farewell(settings.out) if settings.out else None

    def tap(self, model: object, *arguments: object) -> None:
        with contained("a model is not observed"):
            from optap.live.agent import agent

            agent().tap(model, *arguments)

    def record(self, model: Session | Tap, *_: object) -> None:
        """Each session and each model's first tap comes here, whether the program or the agent made it."""
        with contained("a model is not recorded"):
            from optap.live.agent import agent

            agent().meet(model)
            if self.settings.records and getattr(model, "is_first", True):
                from optap.live.run_log import RunLog

                self._log = self._log or RunLog(self.settings)
                self._log.record(model)

    def finish(self) -> None:
        with contained("the last runs may be missing"):
            if self._log:
                self._log.seal()
        with contained("there is no summary"):
            if self._farewell:
                self._farewell.say(has_models=self._log is not None)
