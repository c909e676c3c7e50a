"""How the page writes numbers and names, and its own sentences on how runs were observed, at what cost."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime

from sinks.analysis.facts import Shapes
from sinks.analysis.selection import Selection
from sinks.analysis.wording import duration, shortened, subject_of
from sinks.arrow.catalog import Row
from sinks.text import counted

_UNITS_NS = {"s": 10**9, "ms": 10**6, "µs": 10**3}
_PREFIXES = {"T": 10**12, "G": 10**9, "M": 10**6, "k": 10**3}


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


_NAME_CHARACTERS = 52


def change(duration_ns: float) -> str:
    return "+" * (duration_ns > 0) + duration(duration_ns)


def round_duration(duration_ns: float) -> str:
    """Write a duration without trailing zeros, as an axis does."""
    name, unit_ns = next((unit for unit in _UNITS_NS.items() if abs(duration_ns) >= unit[1]), ("µs", 10**3))
    return f"{duration_ns / unit_ns:,g} {name}" if duration_ns else "0"


def amount(value: float) -> str:
    """Write a number to four digits, a large one as in "12.5 M"."""
    if not 10_000 <= abs(value) < 10**15:
        return f"{value:,.4g}"
    prefix, factor = next(pair for pair in _PREFIXES.items() if abs(value) >= pair[1])
    return f"{value / factor:,.4g} {prefix}"


def moment(epoch_ns: float) -> str:
    return f"{datetime.fromtimestamp(epoch_ns / 1e9, UTC):%Y-%m-%d %H:%M:%S} UTC"


def shapes(input_shapes: list[list[int]]) -> str:
    return Shapes.of(input_shapes).text


def title_of(section: Row) -> str:
    if section["model"] is not None:
        return str(section["name"])
    return "Whole requests" if section["count"] or section["failed_runs"] else "Scopes outside runs"


def plan_in_words(plan: str) -> str:
    """Explain the known parts of a plan's name, such as "tapped-timed"."""
    return "; ".join(_PLANS[part] for part in plan.split("-") if part in _PLANS)


def selection_in_words(select: Selection) -> str:
    """Return what is asked for, as in "host edge-1, where tenant=eu", or nothing for all runs."""

    def written(value: object) -> str:
        if isinstance(value, Mapping):
            return ", ".join(f"{key}={wanted}" for key, wanted in value.items())
        return ", ".join(map(str, value)) if isinstance(value, list | tuple | set) else str(value)

    chosen = {name: written(value) for name, value in vars(select).items() if value is not None}
    return ", ".join(f"{name} {text}" for name, text in chosen.items() if text)


def own_findings(sections: list[Row]) -> list[str]:
    """Return what the page adds to a summary's findings: failed runs, and the cost of observing."""
    failures = {section["model"]: section["unobserved_failed_runs"] or 0 for section in sections}
    for section in sections:
        failures[section["model"]] += section["failed_runs"]
    sentences = [
        f"{counted(count, 'run')} of {subject_of(section)} failed; the figures leave failures out."
        for section in sections
        if (count := failures[section["model"]])
    ]
    timed = [section for section in sections if section["count"]]
    # The program's runs hold those of its models, so they would state the same cost again.
    sentences += [s["cost"]["sentence"] for s in timed if s["model"] is not None or len(timed) == 1]
    return list(dict.fromkeys(sentences))


def cost_of_observing(section: Row) -> Row:
    """Return `ratio`, of an observed run to an unobserved one if the log tells it, and a `sentence`."""
    observed_ns, unobserved_ns = (
        section["felt_median_ns"] or section["median_ns"],
        section["unobserved_median_ns"],
    )
    name = subject_of(section)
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
    plan = f" with the {section['plan']} plan" * section["has_other_plans"]
    sentence = (
        f"Observing {name}{plan} {cost}. At the median, callers waited {duration(observed_ns)} "
        f"for an observed run and {duration(unobserved_ns)} for an unobserved one. "
        f"{observed:,} of {observed + unobserved:,} runs were observed."
    )
    if not section["warm_runs"]:
        sentence += " The observed runs were all cold, so this is too high."
    elif min(observed, unobserved) < _FEW_RUNS:
        sentence += " That is too few runs to rely on."
    elif len(section["sizes"]) > 1:
        sentence += " Input sizes vary, so this is rough."
    return {"ratio": ratio, "sentence": sentence}


def with_short_names(rows: list[Row]) -> list[Row]:
    """Return the rows with `short_name` added, which keeps what tells a name from the others."""
    short = shortened((row["name"] or "" for row in rows), _NAME_CHARACTERS)
    return [row | {"short_name": short[row["name"] or ""]} for row in rows]


def operator_label(operator: Row) -> str:
    """Name an operator by its type and its number in the model's file, if it has one."""
    phase = f" ({operator['phase']})" if operator["phase"] not in ("", "forward", None) else ""
    if operator["index"] < 0:
        return f"{operator['type']}{phase}, unmapped"
    subgraph = f" of subgraph {operator['subgraph']}" if operator["subgraph"] else ""
    return f"{operator['type']} #{operator['index']}{subgraph}{phase}"
