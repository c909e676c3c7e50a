"""What a tap costs MiniLM on PyTorch, against the same module under PyTorch's own `Module.__call__`."""

from functools import partial

from benchmarks.harness import compare, repeated, seconds
from benchmarks.tracing import traced
from instrument import EventType, TracingObserver
from runtime import tap

TRACING_BARS = {16: 1.15, 128: 1.06}
"""By the number of tokens."""
WITH_KERNELS = TracingObserver.mask | EventType.DELEGATE_OPERATOR_INVOKE_EVENT


def own_profiler(case, bare, *, runs=4):
    """Its runs, without the reading of their events, and without the time that it takes to start and stop."""
    from torch.profiler import ProfilerActivity, profile

    def profiled():
        with profile(activities=[ProfilerActivity.CPU]):
            return seconds(bare, runs)

    return compare(case, profiled, lambda: seconds(bare, runs), rounds=15)


def called_through(call, model, feeds):
    """optap wraps the calls of all modules, so an untapped copy would pay too, and would be no bare peer."""
    from torch.nn import Module

    if Module.__call__ is not call:
        Module.__call__ = call
    return model(**feeds)


def run():
    import torch
    from transformers import AutoModel

    torch.set_num_threads(1)
    model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    with torch.inference_mode(), tap(model) as tapped:
        ours, theirs = torch.nn.Module.__call__, torch.nn.Module._wrapped_call_impl
        try:
            for tokens, bar in TRACING_BARS.items():
                ids = torch.randint(1000, 30000, (1, tokens), generator=torch.Generator().manual_seed(0))
                feeds = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
                request, bare = (partial(called_through, call, model, feeds) for call in (ours, theirs))
                case = f"PyTorch MiniLM, {tokens} tokens"
                idle = repeated(request, 3), repeated(bare, 3)
                yield compare(f"{case}, tapped and idle", *idle, 1.02, rounds=61).toward(1.01)
                both = tapped, request, bare
                yield from traced(f"{case}, modules traced", *both, bar, round_s=2)
                yield from traced(
                    f"{case}, modules and operators traced", *both, bar, mask=WITH_KERNELS, round_s=2
                )
                yield own_profiler(f"{case}, torch.profiler without reading", bare)
        finally:
            torch.nn.Module.__call__ = ours
