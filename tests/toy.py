"""An engine written with public names only. A model is the line "toy", then numpy functions, one a line."""

from time import perf_counter_ns

import numpy as np

import optap

MODEL = b"toy\nnegative\ntanh\nreciprocal"


class ToyPlan(optap.Plan):
    is_thread_safe = True

    def __init__(self, names):
        self.steps = optap.Steps(optap.Step(n, i, optap.OperatorInfo(n, "toy")) for i, n in enumerate(names))
        self.group = optap.TensorGroup([optap.TensorInfo(n, 0, i, 0, n, id=i) for i, n in enumerate(names)])

    def run(self, request, probe):
        values, times_ns = list(request[1]), []
        if np.isnan(values[0]).any():
            raise optap.InferenceError("the input holds a NaN")
        for step in self.steps:
            start_ns = perf_counter_ns()
            values.append(getattr(np, step.tag)(values[-1]))
            times_ns += start_ns, perf_counter_ns()
        if probe:
            probe.spans(self.steps, times_ns)
            probe.tensors(self.group, values[1:])
        return values[-1:]


class ToyEngine(optap.Engine):
    def __init__(self, name, functions):
        self.name, self.functions = name, functions
        spec = optap.TensorSpec("x", np.dtype(np.float32), (1, 4), (-1, 4))
        self.signatures = {None: optap.Signature((spec,), (spec,))}

    @classmethod
    def open(cls, file):
        return cls(file.name, file.content.decode().split()[1:]) if file.content[:4] == b"toy\n" else None

    def describe(self):
        operators = [
            optap.OperatorDescription(0, i, name, name, "toy") for i, name in enumerate(self.functions)
        ]
        return optap.ModelDescription(self.name, "", operators, [optap.BackendDescription("toy")])

    def build(self, name):
        return ToyPlan(self.functions)
