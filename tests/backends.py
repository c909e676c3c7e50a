"""A user's backend, for tests and benchmarks."""

import time

import numpy as np

from runtime import Backend, Kernel

FUNCTIONS = {"NEG": np.negative, "ABS": np.abs, "TANH": np.tanh}


def toy_backend(backend_name, *, slow_on=(), delay_s=0.002, on_run=None):
    """Runs NEG, ABS and TANH, and really dawdles over the types in `slow_on`."""

    class ToyKernel(Kernel):
        def __init__(self, operator_type):
            self.type = operator_type

        def run(self):
            if on_run:
                on_run(self.type, self._inputs)
            deadline = time.perf_counter() + delay_s * (self.type in slow_on)
            while time.perf_counter() < deadline:
                pass
            return [FUNCTIONS[self.type](self._inputs[0])]

    class ToyBackend(Backend):
        name = backend_name

        def supports(self, region):
            return region.operators[0].type in FUNCTIONS

        def compile(self, region):
            return ToyKernel(region.operators[0].type)

    return ToyBackend
