"""Generation on distilgpt2 under `optap run`: its figures against a streamer's, and what it costs."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Result
from optap.live.settings import DEFAULT_BUDGET

MODEL = "distilbert/distilgpt2"
TIMED_GENERATIONS, TIMED_TOKENS, LONG_TOKENS = 7, 20, 200
_ROOT = Path(__file__).resolve().parents[1]


class Stopwatch:
    """A streamer. The first thing that it gets is the prompt."""

    def __init__(self):
        self.times_s = [time.perf_counter()]

    def put(self, tokens):
        self.times_s.append(time.perf_counter())

    def end(self):
        start_s, _, first_s, *later_s = self.times_s
        self.first_token_s, self.tokens_per_second = first_s - start_s, len(later_s) / (later_s[-1] - first_s)


def load():
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    return torch, AutoModelForCausalLM.from_pretrained(MODEL).eval()


def program():
    """An untouched program, which prints the medians of its own stopwatch."""
    (torch, model), watches = load(), []
    for length in range(40, 40 + TIMED_GENERATIONS):
        prompt, tokens = torch.arange(100, 100 + length)[None], TIMED_TOKENS
        watches.append(Stopwatch())
        model.generate(
            prompt, min_new_tokens=tokens, max_new_tokens=tokens, streamer=watches[-1], pad_token_id=0
        )
    names = "first_token_s", "tokens_per_second"
    print(json.dumps([statistics.median(getattr(watch, name) for watch in watches) for name in names]))


def accuracy():
    import optap

    with tempfile.TemporaryDirectory() as log:
        command = ["-m", "optap", "run", "--out", log, "--", sys.executable, "-m", __name__]
        done = subprocess.run([sys.executable, *command], cwd=_ROOT, check=True, capture_output=True)
        (row,) = optap.summarize(log).generation.to_pylist()
    first_token_s, tokens_per_second = json.loads(done.stdout)
    for case, ours, theirs, unit in (
        ("first token", row["first_token_ns"] / 1e6, first_token_s * 1e3, "ms"),
        ("tokens a second", row["tokens_per_second"], tokens_per_second, "a second"),
    ):
        note = f"optap {ours:.1f}, streamer {theirs:.1f} {unit}"
        yield Result(
            f"{case}, the larger over the smaller", max(ours, theirs) / min(ours, theirs), 1.05, note
        )


def cost():
    """A padded batch, so that the mask which each layer gets grows with every token.

    A bare generation takes seconds, in which a machine's speed drifts. So each observed one lies between two.
    """
    import optap

    torch, model = load()
    ids = torch.arange(100, 140).reshape(2, 20)
    mask = torch.ones_like(ids)
    mask[0, :5] = 0

    def cpu_s(tokens, finish=lambda: None):
        start_s = time.process_time()
        model.generate(ids, attention_mask=mask, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)
        finish()
        return time.process_time() - start_s

    with_kernels = optap.TracingObserver.mask | optap.EventType.DELEGATE_OPERATOR_INVOKE_EVENT
    cpu_s(3)
    before_s = cpu_s(LONG_TOKENS)
    for case, sampler in ("the defaults", optap.Budget(DEFAULT_BUDGET)), ("every call", optap.Every(1)):
        with tempfile.TemporaryDirectory() as folder:
            with optap.tap(model) as tap, optap.ArrowSink(folder) as log:
                tap.attach(optap.TracingObserver(log, mask=with_kernels), sample=sampler)
                observed_s = cpu_s(LONG_TOKENS, log.flush)
            size_bytes = sum(file.stat().st_size for file in Path(folder).rglob("*.arrow"))
            events = optap.read_events(folder).num_rows
        after_s = cpu_s(LONG_TOKENS)
        bare_s, before_s = (before_s + after_s) / 2, after_s
        yield Result(f"{LONG_TOKENS} tokens, {case}, CPU", observed_s / bare_s, note=f"bare {bare_s:.1f} s")
        note = f"{size_bytes:,} bytes in all; {size_bytes / events:.1f} for each of {events:,} events"
        yield Result(
            f"{LONG_TOKENS} tokens, {case}, log kB a token", size_bytes / 1e3 / LONG_TOKENS, note=note
        )


def run():
    yield from accuracy()
    yield from cost()


if __name__ == "__main__":
    program()
