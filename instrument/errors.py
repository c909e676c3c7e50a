"""The root of every error that optap raises on purpose, and the errors that it must never swallow."""

import inspect
import traceback


class OptapError(Exception):
    """The message names the cause and, where there is one, the fix."""


class UsageError(OptapError, ValueError):
    """An argument is out of range, or a call came at the wrong time."""


def raise_if_interruption(error: BaseException | None) -> None:
    """If a signal handler raised `error` or one of its causes, raise that exception again.

    Call it before blaming an error on the code that was running. A request's timeout, say, is an ordinary
    exception that appears in whatever Python happens to run, and it belongs to the caller.
    """
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        # The first frame caught it. Reading that one's locals would tie it, and its callers, into a cycle.
        for frame, _ in traceback.walk_tb(error.__traceback__ and error.__traceback__.tb_next):
            # Python calls a handler with the frame that it interrupts, which no ordinary call passes.
            arguments = inspect.getargvalues(frame)
            rest = arguments.locals.get(arguments.varargs or "")
            values = [*map(arguments.locals.get, arguments.args), *(rest if type(rest) is tuple else ())]
            if frame.f_back and any(value is frame.f_back for value in values):
                raise error from error.__cause__
        error = error.__cause__
