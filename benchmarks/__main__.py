"""Runs the named groups of benchmarks, or all, and prints each ratio beside its bar."""

import importlib
import sys

from benchmarks.harness import CORPUS

GROUPS = (
    "bus",
    "tracing",
    "numpy_backend",
    "executors",
    "scheduler",
    "ranges",
    "quantization",
    "minilm",
    "kernels",
    "watching",
    "training",
    "scale",
    "peers",
    "stepping",
    "calibrators",
    "diff",
)


def main(groups):
    if unknown := set(groups) - set(GROUPS):
        sys.exit(f"there is no group {unknown.pop()!r}; choose from {', '.join(GROUPS)}")
    if not CORPUS.is_dir() and groups != ["bus"]:
        sys.exit(f"the models are not in {CORPUS}; set BENCHMARK_CORPUS as docs/benchmarks.md describes")
    for group in groups or GROUPS:
        print(f"\n{group}")
        for result in importlib.import_module(f"benchmarks.{group}").run():
            verdict = ""
            if result.bar is not None:
                verdict = f"{'within' if result.ratio <= result.bar else 'OVER'} {result.bar:g}"
            print(f"  {result.case:<62} {result.ratio:7.3f}  {verdict:<12} {result.note}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
