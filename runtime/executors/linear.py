"""The linear executor."""

from runtime.executors.base import Executor


class LinearExecutor(Executor):
    """Runs the jobs in the order of the model file."""

    def _run_jobs(self) -> None:
        for job in self.jobs:
            self._run_job(job)
