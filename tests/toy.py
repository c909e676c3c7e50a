"""An engine written with public names only, for a `Session` and for `tap`.

A model's file is the line "toy", then numpy functions, one a line. The library that runs it is `Model`.
"""

import threading
import weakref
from time import perf_counter_ns

import numpy as np

import optap

MODEL = b"toy\nnegative\ntanh\nreciprocal"

clock = threading.local()
"""While a thread's `tape` is a list, the library appends each function's start, end and output to it."""


class Model:
    def __init__(self, content):
        self.functions = content.decode().split()[1:]

    def predict(self, x):
        if np.isnan(x).any():
            raise ValueError("the input holds a NaN")
        tape = getattr(clock, "tape", None)
        for name in self.functions:
            start_ns, x = perf_counter_ns(), getattr(np, name)(x)
            if tape is not None:
                tape.append((start_ns, perf_counter_ns(), x))
        return x


class ToyRecorder(optap.Recorder):
    def __init__(self, names):
        self.steps = optap.Steps(optap.Step(n, i, optap.OperatorInfo(n, "toy")) for i, n in enumerate(names))
        self.group = optap.TensorGroup([optap.TensorInfo(n, 0, i, 0, n, id=i) for i, n in enumerate(names)])

    def input_shapes(self, inputs):
        return (inputs.shape,)

    def start(self, probe, inputs):
        clock.tape = []
        return clock.tape

    def stop(self, probe, token, result, error):
        clock.tape = None
        if token and error is None:
            probe.spans(self.steps, [time_ns for entry in token for time_ns in entry[:2]])
            probe.tensors(self.group, [output for _, _, output in token])


class ToyPlan(optap.Plan):
    is_thread_safe = True

    def __init__(self, model):
        self.model, self.recorder = model, ToyRecorder(model.functions)

    def run(self, request, probe):
        (x,) = request[1]
        try:
            return [probe.record(self.recorder, x, self.model.predict, x) if probe else self.model.predict(x)]
        except ValueError as error:
            raise optap.InferenceError(str(error)) from error


class ToyAdoption(optap.Adoption):
    def __init__(self, model):
        self.model, self.functions = weakref.ref(model), model.functions
        self.recorder = ToyRecorder(model.functions)

    def identify(self):
        return "toy", ""

    def describe(self):
        return description_of("toy", self.functions)

    def install(self, publisher):
        self.model().predict = lambda x: publisher.observe(self.recorder, x, Model.predict, self.model(), x)

    def remove(self):
        if model := self.model():
            del model.predict


class ToyEngine(optap.Engine):
    adopts = "a toy Model"

    def __init__(self, file):
        self.name, self.content = file.name, file.content
        spec = optap.TensorSpec("x", np.dtype(np.float32), (1, 4), (-1, 4))
        self.signatures = {None: optap.Signature((spec,), (spec,))}

    @classmethod
    def open(cls, file):
        return cls(file) if file.content[:4] == b"toy\n" else None

    @classmethod
    def adopt(cls, target):
        return ToyAdoption(target) if isinstance(target, Model) else None

    def describe(self):
        return description_of(self.name, self.content.decode().split()[1:])

    def build(self, name):
        return ToyPlan(Model(self.content))


def description_of(name, functions):
    operators = [optap.OperatorDescription(0, i, each, each, "toy") for i, each in enumerate(functions)]
    return optap.ModelDescription(name, "", operators, [optap.BackendDescription("toy")])
