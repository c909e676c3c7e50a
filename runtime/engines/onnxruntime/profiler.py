"""Profiles single runs of any live InferenceSession."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from os import getpid
from typing import Any

import numpy as np

from instrument import raise_if_interruption
from runtime.engines.onnxruntime.captures import Capture, FolderCapture, MemoryCapture, sweep_folders
from runtime.engines.onnxruntime.profile import Profile
from runtime.engines.onnxruntime.switch import ProfilingSwitch
from runtime.errors import PlanError

# This is `test (float[2] x) => (float[2] y) { y = Neg(x) }`, serialised, since onnx may not be installed.
_TEST_MODEL = (
    b"\x08\x08:5\n\x0b\n\x01x\x12\x01y\x22\x03Neg\x12\x04test"
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x02"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x02B\x02\x10\x11"
)


class RunProfiler:
    """Lends out RunOptions that profile one run. Any number of threads may use it, also after a fork.

    Making one raises PlanError, with the reason, if this onnxruntime fails the self-test.
    """

    def __init__(self) -> None:
        from onnxruntime import RunOptions

        self.switch, self.capture_type = self_test()
        """With these, `capture_type(switch, options)` captures the runs of somebody else's RunOptions."""
        self._new_options = RunOptions
        self._idle: list[Capture] = []
        sweep_folders()
        if capture := self.begin():  # so that the first request finds one ready
            self.end(capture)

    def begin(self) -> Capture | None:
        """Return a capture whose `options` the caller gives to one run, or None if there is no room now."""
        try:
            capture = self._take_idle() or self.capture_type(self.switch, self._new_options())
            capture.begin()
        except (OSError, PlanError) as error:
            raise_if_interruption(error)
            return None
        return capture

    def end(self, capture: Capture) -> bytes:
        """Return the text of the profile once its run has returned or failed, and take the capture back."""
        content = capture.take()
        self._idle.append(capture)
        return content

    def _take_idle(self) -> Capture | None:
        with suppress(IndexError):
            while (capture := self._idle.pop()).pid != getpid():
                pass  # a forked child would share that file with its parent
            return capture
        return None


@cache
def self_test() -> tuple[ProfilingSwitch, type[Capture]]:
    """Profile a model of one node. Return the way that works, or raise PlanError with the reason."""
    import onnxruntime

    try:
        switch = ProfilingSwitch()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(_TEST_MODEL, options, providers=["CPUExecutionProvider"])
        for capture_type in (MemoryCapture, FolderCapture):
            with suppress(AttributeError, OSError, PlanError, ValueError):  # the first needs Linux
                if _profiles(session, capture_type(switch, onnxruntime.RunOptions())):
                    return switch, capture_type
    except Exception as error:  # onnxruntime's errors derive straight from Exception
        raise_if_interruption(error)
        raise PlanError(str(error)) from error
    raise PlanError("the profile of a test run was missing, or not in the expected format")


def _profiles(session: Any, capture: Capture) -> bool:
    capture.begin()
    try:
        session.run(None, {"x": np.zeros(2, np.float32)}, capture.options)
    finally:
        content = capture.take()
    found = [(call.kernel.type, call.output_shapes) for call in Profile(content).calls()]
    return found == [("Neg", ((2,),))]
