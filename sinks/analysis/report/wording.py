"""How the page writes numbers and names, and its own sentences on how runs were observed."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime

from sinks.analysis.facts import Shapes
from sinks.analysis.selection import Selection
from sinks.analysis.wording import duration, part, shortened, subject_of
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
    "prefill": "the call that reads a prompt",
    "decode": "the calls that each make a later token",
}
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
    return "Whole requests" if section["count"] or section["calls"] else "Scopes outside runs"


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


def own_findings(models: list[Row]) -> list[str]:
    """Return what the page adds to a summary's findings: failed runs, and the cost of observing."""
    sentences = [f"{counted(m['failed'], 'run')} of {subject_of(m)} failed." for m in models if m["failed"]]
    # The program's runs hold those of its models, so they would state the same cost again.
    return sentences + [m["cost_text"] for m in models if m["model"] is not None or len(models) == 1]


def outside_operators(section: Row) -> str:
    """Say what a run does outside its operators, and how much of that time is the cost of observing."""
    outside_ns, run_ns = section["unattributed_ns"], section["typical_ns"]
    if outside_ns is None or outside_ns <= 0:
        return ""
    text = (
        f"A run spent {duration(outside_ns)} ({part(outside_ns / max(1, run_ns))}) outside operators: to "
        "copy inputs and outputs, to get from one operator to the next, and to be timed by optap."
    )
    if section["rounding_ns"]:
        text += f" About {duration(section['rounding_ns'])} of it is operators' time lost in rounding to µs."
    model = {} if section["has_other_plans"] else section["calls"] or {}  # a cost is that of all plans
    if model.get("cost") is None:
        return f"{text} The log cannot tell how much of it is the cost of observing."

    def added(cost: float) -> str:
        added_ns = run_ns * cost / (1 + cost)
        return "all" if added_ns >= outside_ns else duration(added_ns)

    if model["cost_low"] > 0:
        return (
            f"{text} Observing made these runs {model['cost']:.1%} longer, which may explain "
            f"{added(model['cost'])} of it. Runs that are not observed do not pay that."
        )
    most = f"; it could explain up to {added(model['cost_high'])} of it" if model["cost_high"] > 0 else ""
    return f"{text} The cost of observing cannot be told from chance{most}."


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
