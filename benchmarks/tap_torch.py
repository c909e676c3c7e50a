"""What a tap costs MiniLM on PyTorch, against the same module untapped."""

import copy
from functools import partial

from benchmarks.harness import compare, repeated, seconds
from benchmarks.tracing import traced
from runtime import tap

TRACING_BARS = {16: 1.15, 128: 1.05}
"""By the number of tokens."""


def own_profiler(case, bare, *, runs=2):
    """Its runs, and the reading of their events."""
    from torch.profiler import ProfilerActivity, profile

    def profiled():
        with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
            seconds(bare, runs)
        profiler.key_averages()

    return compare(case, lambda: seconds(profiled), lambda: seconds(bare, runs), rounds=3)


def run():
    import torch
    from transformers import AutoModel

    torch.set_num_threads(1)
    peer = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    # The two share their weights, so that neither pushes the other's out of the processor's cache.
    model = copy.deepcopy(peer, {id(weight): weight for weight in peer.parameters()})
    with torch.inference_mode(), tap(model) as tapped:
        for tokens, bar in TRACING_BARS.items():
            ids = torch.randint(1000, 30000, (1, tokens), generator=torch.Generator().manual_seed(0))
            feeds = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            request, bare = partial(model, **feeds), partial(peer, **feeds)
            case = f"PyTorch MiniLM, {tokens} tokens"
            idle = repeated(request, 1), repeated(bare, 1)
            yield compare(f"{case}, tapped and idle", *idle, 1.03, rounds=41).toward(1.01)
            yield from traced(f"{case}, every run traced", tapped, request, bare, bar, round_s=2)
            yield own_profiler(f"{case}, torch.profiler with reading", bare)
