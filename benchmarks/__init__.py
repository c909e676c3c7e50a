"""Speed and memory, as ratios beside a peer. `python -m benchmarks` runs them all."""

import os

# Before any engine or BLAS library is loaded: every case is measured on one thread.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
