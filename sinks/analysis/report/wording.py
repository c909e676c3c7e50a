"""The page's own sentences: how runs were observed, and what that cost."""

from __future__ import annotations

from sinks.analysis.report.units import duration
from sinks.arrow.catalog import Row

_PLANS = {
    "fused": "whole runs only",
    "timed": "operators timed as the model served",
    "kernels": "the engine's kernels timed",
    "tapped": "tensors read from a copy of the model",
    "stepwise": "a copy of the model run operator by operator",
    "profiling": "each operator tried on each backend",
    "live": "an observer called before each operator",
    "training": "training steps",
}
_FEW_RUNS = 5


def title_of(section: Row) -> str:
    return "Whole requests" if section["model"] is None else str(section["name"])


def plan_in_words(plan: str) -> str:
    """Explain the known parts of a plan's name, such as "tapped-timed"."""
    return "; ".join(_PLANS[part] for part in plan.split("-") if part in _PLANS)


def cost_of_observing(section: Row) -> Row:
    """Return `ratio`, of an observed run to an unobserved one if the log tells it, and a `sentence`."""
    observed_ns, unobserved_ns = (
        section["felt_median_ns"] or section["median_ns"],
        section["unobserved_median_ns"],
    )
    name = "whole requests" if section["model"] is None else section["name"]
    if not observed_ns or not unobserved_ns:
        sentence = (
            f"The cost of observing {name} is not known, because the log has no "
            f"{'unobserved' if observed_ns else 'successful observed'} run to compare with."
        )
        return {
            "ratio": None,
            "sentence": sentence + " Observe a sample of the runs to measure it." * bool(observed_ns),
        }
    ratio, unobserved = observed_ns / unobserved_ns, section["unobserved_count"]
    observed = section["warm_runs"] + section["cold_runs"]
    cost = (
        f"cost {duration(observed_ns - unobserved_ns)} a run ({ratio - 1:+.1%})"
        if ratio > 1
        else "had no measurable cost"
    )
    sentence = (
        f"Observing {name} {cost}. At the median, callers waited {duration(observed_ns)} for an observed run "
        f"and {duration(unobserved_ns)} for an unobserved one. "
        f"{observed:,} of {observed + unobserved:,} runs were observed."
    )
    if not section["warm_runs"]:
        sentence += " The observed runs were all cold, so this is too high."
    elif min(observed, unobserved) < _FEW_RUNS:
        sentence += " That is too few runs to rely on."
    elif len(section["sizes"]) > 1:
        sentence += " Input sizes vary, so this is rough."
    return {"ratio": ratio, "sentence": sentence}
