"""What all engines find out in the same way when a call is inspected. Only numbers about inputs are kept.

Inspections leave no generator unfinished, since a signal's exception would be lost as that is closed.

An inspection leaves out a key that is unknown or does not apply.
On every engine:
- `engine`, `threads`, `session`: `threads` is the number in effect; `session` is true for optap's own
  `Session`.
- `cpu_arithmetic`: which of `float16` and `bfloat16` the processor computes in, on Linux.
- `callers`: the `file`, `line` and `function` of up to eight of the program's frames, the innermost first.
- `loop`: the innermost of those that is in a loop. `is_repeated` if a frame further out is in one too;
  `is_carried` if its bytecode reads a variable before the call and changes it afterwards, as with a model's
  state.
- `mask_rows`, `mask_length`, `mask_longest`, `mask_tokens`: an attention mask's shape, its longest row, and
  its positions that count. A mask has zeros and ones, the shape of another input's first two axes, and at
  most 131,072 values. It is padded at the end or, with `mask` in its name, at either side.
- `strided_input`, `strided_bytes`, `listed_input`: the largest input that is not contiguous, the size of all
  such, and an input that is a Python list.
On onnxruntime and LiteRT:
- `is_batch_free`: whether the first axis of every input may have any size.
On onnxruntime:
- `threads_by_default`, `inter_threads`, `spinning`, `parallel`, `providers`, `overridable_weights`: its
  options, and how many weights are also inputs. A default number of threads is given as that of the physical
  cores.
- `optimization`: `none`, `basic`, `extended`, `layout` or `all`.
On LiteRT:
- `resolver`, `has_own_delegates`, `delegated_operators`: the `OpResolverType`, if optap saw one given, and
  whether the program also gave delegates; how many operators delegates took.
- `copy_ns`: how long it took to set the strided inputs, which is before the call.
On PyTorch:
- `device`, `dtype`, `autocast`, `training`, `use_cache`: `dtype` is that of the largest weight. Of a large
  model, only the first and last 24 modules are read.
- `grad`, `has_gradients`, `weights_version`, `input_needs_grad`, `differentiates`: whether autograd records;
  and the signs of training: a weight has a gradient, the count of the weights' changes, an input asks for a
  gradient, or a caller's code names `backward` or `grad`.
- `compiled`, `compilations`, `compile_ns`: `script` or `compile`; and the graphs that `torch.compile` has
  made in the process so far, with their time.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from runtime.model.graph import Array

Facts = dict[str, Any]

MAX_MASK_SIZE = 1 << 17
"""To read a larger one would slow the request."""

_ARITHMETIC_FLAGS = {
    "float16": {"avx512_fp16", "amx_fp16", "asimdhp"},
    "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
}
_FIRST_PROCESSOR_BYTES = 8192


def array_facts(inputs: Mapping[str, Any]) -> Facts:
    """Describe the inputs of an engine that takes numpy arrays, and copies those that are not contiguous."""
    arrays = {name: value for name, value in inputs.items() if type(value) is np.ndarray}
    facts = mask_facts({name: array.shape for name, array in arrays.items()}, arrays)
    facts |= strided_facts(
        {name: each.nbytes for name, each in arrays.items() if not each.flags.c_contiguous}
    )
    if lists := [name for name, value in inputs.items() if type(value) is list]:
        facts["listed_input"] = lists[0]
    return facts


def strided_facts(sizes_bytes: Mapping[str, int]) -> Facts:
    """Name the largest of the inputs that are not contiguous, given the size of each."""
    if not sizes_bytes:
        return {}
    return {
        "strided_input": max(sizes_bytes, key=sizes_bytes.__getitem__),
        "strided_bytes": sum(sizes_bytes.values()),
    }


def may_be_mask(name: str, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Say whether an input has the shape of a batch of sequences, as another input has too."""
    shape = shapes[name]
    if len(shape) != 2 or shape[1] < 2 or not 0 < shape[0] * shape[1] <= MAX_MASK_SIZE:
        return False
    return shape in [other[:2] for key, other in shapes.items() if key != name]


def mask_facts(shapes: Mapping[str, tuple[int, ...]], arrays: Mapping[str, Array]) -> Facts:
    """Say how full the attention mask is, if one of the arrays is that. `shapes` are those of all inputs."""
    named = [name for name in arrays if "mask" in name.lower()]
    for name in named or arrays:
        kept = kept_positions(name, arrays[name]) if may_be_mask(name, shapes) else None
        if kept is not None and (_is_padded_at_end(kept) or _is_padded_at_end(kept[:, ::-1])):
            lengths = kept.sum(1)
            sizes = *kept.shape, int(lengths.max()), int(lengths.sum())
            return dict(zip(("mask_rows", "mask_length", "mask_longest", "mask_tokens"), sizes, strict=True))
    return {}


def kept_positions(name: str, array: Array) -> Array | None:
    """Return which positions of a batch of sequences count, or None if this input is no attention mask.

    A mask has only zeros and ones. Without `mask` in its name, each row must have its ones first.
    """
    if array.ndim != 2 or not array.size or array.dtype.kind not in "biuf":
        return None
    name = name.lower()
    # PyTorch's own layers mark what to leave out, also with minus infinity. Keras marks the rest.
    if "padding_mask" in name and not array[:, 0].all():
        kept: Array = array == 0
    elif not ((kept := array == 1) | (array == 0)).all():
        return None
    return kept if kept.any() and ("mask" in name or _is_padded_at_end(kept)) else None


def _is_padded_at_end(kept: Array) -> bool:
    return bool(kept[:, 0].all() and (kept[:, 1:] <= kept[:, :-1]).all())


@functools.cache
def processor_facts() -> Facts:
    """List the narrow types that the processor computes in by itself, if the system says."""
    with suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as file:
        words = set(file.read(_FIRST_PROCESSOR_BYTES).split())
        return {"cpu_arithmetic": [kind for kind, flags in _ARITHMETIC_FLAGS.items() if flags & words]}
    return {}


@functools.cache
def physical_cores() -> int:
    """Count the machine's cores, with the hardware threads of each as one."""
    threads = os.cpu_count() or 1
    with suppress(OSError):
        if Path("/sys/devices/system/cpu/smt/active").read_text().strip() == "1":
            return max(1, threads // 2)
    return threads
