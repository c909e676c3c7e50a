"""Runs the named groups of benchmarks, or all, and prints each ratio beside its bar."""

import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import CORPUS

_MODULES = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
GROUPS = tuple(name for name in _MODULES if name != "harness" and not name.startswith("_"))


def main(groups):
    if unknown := set(groups) - set(GROUPS):
        sys.exit(f"there is no group {unknown.pop()!r}; choose from {', '.join(GROUPS)}")
    if not CORPUS.is_dir() and groups != ["bus"]:
        sys.exit(f"the models are not in {CORPUS}; set BENCHMARK_CORPUS as docs/benchmarks.md describes")
    if len(groups) == 1:
        return report(*groups)
    # A process for each, so that no group runs on the heap and threads that another has left.
    runs = [subprocess.run([sys.executable, "-m", "benchmarks", group]) for group in groups or GROUPS]
    return any(run.returncode for run in runs)


def report(group):
    print(f"\n{group}", flush=True)
    for result in importlib.import_module(f"benchmarks.{group}").run():
        verdict = ""
        if result.bar is not None:
            verdict = f"{'within' if result.meets(result.bar) else 'MISSES'} {result.bar:g}"
        if result.goal is not None:
            verdict += f", {'at' if result.meets(result.goal) else 'short of'} goal {result.goal:g}"
        print(f"  {result.case:<62} {result.ratio:7.3f}  {verdict:<32} {result.note}", flush=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
