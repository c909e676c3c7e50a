"""Faults to plant in a quantizer. The sandbox's process imports this module by name."""

import os
import time
from dataclasses import replace

import numpy as np

from runtime.quantization import Sandbox
from runtime.quantization.sandbox import time_limit
from runtime.quantization.trial import Trial


class FaultySandbox(Sandbox):
    """Its quantizer commits `fault` whenever the operator `place` is quantized, or always if that is None."""

    fault, place = None, None

    def hold(self, make, *arguments):
        super().hold(faulty_trial, self.fault, self.place, arguments)


def faulty_trial(fault, place, arguments):
    trial = Trial(*arguments)
    sound = trial.format.quantize
    if fault:
        trial.format.quantize = lambda r: sound(r) if place in r.keep_float else fault(sound, r, place)
    return trial


def abort(quantize, recipe, place):
    os.abort()


def exception(quantize, recipe, place):
    raise KeyError("lost")


def truncation(quantize, recipe, place):
    quantized = quantize(recipe)
    return quantized._replace(content=quantized.content[:200])


def garbage(quantize, recipe, place):
    return quantize(replace(recipe, bias_shifts={place: np.resize(np.float32([9, -9]), 8)}))


def integer_ends(quantize, recipe, place):
    return quantize(replace(recipe, float_io=False))


def spin(_):
    with time_limit(0.05):
        sum(range(10**15))


def wait(_, progress):
    progress(os.getpid(), 0, "")
    time.sleep(600)
