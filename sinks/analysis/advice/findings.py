"""What a summary's tables come to, in a few sentences."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from sinks.analysis.wording import duration, operator, part, shortened, subject_of, times
from sinks.arrow.catalog import Row
from sinks.layer_names import NO_LAYER

_MAX_MODELS = 3
_LONG_TAIL = 2
_RUNS_FOR_A_TAIL = 20
_RUNS_TO_COMPARE_TAILS = 200  # ten then lie beyond p95, so that one or two stalls do not decide it
_RUNS_FOR_A_MEDIAN = 5
_FAR_SLOWER = 3
_NOTABLE_RATIO = 1.25
_NOTABLE_SHARE = 0.1
_MOST_OF_A_MODEL = 0.7
_NAME_WIDTH = 40
_CAUSES = {
    "input": "a larger input",
    "scope": "a slow scope",
    "waiting": "waiting",
    "collection": "garbage collection",
    "operators": "slow operators",
    "cold": "a cold start",
    "unknown": "no clear cause",
}


def findings(tables: Mapping[str, list[Row]]) -> tuple[str, ...]:
    """Speak of the models that took the most time in all, each on the plan that ran most."""
    plans: dict[tuple[int | None, str], list[Row]] = defaultdict(list)
    for section in tables["sections"]:
        if section.get("count"):
            plans[section["model"], section["plan"]].append(section)
    detailed = {row["section"] for row in tables["operators"]}
    models: dict[int | None, list[Row]] = {}
    for sections in sorted(plans.values(), key=lambda found: -sum(row["count"] for row in found)):
        known = models.setdefault(sections[0]["model"], sections)
        if sections[0]["section"] in detailed and known[0]["section"] not in detailed:
            models[sections[0]["model"]] = sections
    in_order = sorted(
        models.values(), key=lambda found: (found[0]["model"] is None, -sum(map(_total_ns, found)))
    )
    sentences = list(_slowest(tables["slowest"]))
    for sections in in_order[:_MAX_MODELS]:
        # A program's own runs enclose those of its models, and would mostly say the same again.
        is_outer = sections[0]["model"] is None and len(in_order) > 1
        if is_outer and sum(map(_total_ns, sections)) < _NOTABLE_RATIO * sum(map(_total_ns, in_order[0])):
            continue
        if len(sections) > 1:
            sentences += _groups(sections)
            continue
        (section,) = sections
        own = {
            name: [row for row in tables[name] if row["section"] == section["section"]]
            for name in ("sizes", "types", "operators", "layers", "scopes")
        }
        sizes = [] if is_outer else own["sizes"]
        tail = _tail(section, sizes, is_outer or bool(tables["slowest"]))
        sentences += [_latency(section), *tail, *_time(own)]
    return tuple(sentences)


def _total_ns(row: Row) -> int:
    return int(row["mean_ns"] * row["count"])


def _latency(section: Row) -> str:
    state = "" if section["warm_runs"] else "cold "
    text = f"A {state}run of {subject_of(section)} takes {duration(section['median_ns'])} at the median"
    has_tail = section["count"] >= _RUNS_FOR_A_TAIL
    return f"{text} and {duration(section['p99_ns'])} at p99." if has_tail else f"{text}."


def _tail(section: Row, sizes: Sequence[Row], is_explained: bool) -> Iterator[str]:
    """Say whether the slow runs are those with large inputs, or else how to find out about them."""
    slow_ns = max(_LONG_TAIL * section["median_ns"], section["p99_ns"] / _LONG_TAIL**2)
    left = sum(row["count"] for row in sizes) / 2
    usual = next((at for at, row in enumerate(sizes) if (left := left - row["count"]) <= 0), 0)
    large = [row for row in sizes[usual + 1 :] if row["median_ns"] >= slow_ns]
    if large and (count := sum(row["count"] for row in large)) > 1:
        shapes = large[0]["smallest"] + " and up" * (large[0]["smallest"] != sizes[-1]["largest"])
        ratio = sum(row["median_ns"] * row["count"] for row in large) / count / max(1, section["median_ns"])
        yield (
            f"Larger inputs are slower: runs with {shapes} ({part(count / section['count'])} of all) take "
            f"{times(ratio)} as long as the median."
        )
    elif section["count"] >= _RUNS_FOR_A_TAIL and section["p99_ns"] >= slow_ns > 0 and not is_explained:
        ratio = section["p99_ns"] / max(1, section["median_ns"])
        yield f"p99 is {times(ratio)} the median; `optap summary --slowest 5` says why."


def _time(own: Mapping[str, list[Row]]) -> Iterator[str]:
    if own["types"]:
        kind, worst = own["types"][0], max(own["operators"], key=_total_ns)
        type = operator(-1, kind["type"], kind["phase"]) or "Unnamed work"
        text = f"{type} takes {part(kind['share'])} of the time"
        named = operator(worst["index"], worst["type"], worst["phase"])
        yield (
            text
            + f"; the costliest operator is {named} ({part(worst['share'])})" * (len(own["operators"]) > 1)
            + "."
        )
    layers = [
        row
        for row in own["layers"]
        if row["repeats"] == 1 and row["operators"] > 1 and NO_LAYER not in row["name"]
        if _NOTABLE_SHARE <= row["share"] <= _MOST_OF_A_MODEL * sum(each["share"] for each in own["types"])
    ]
    if layers:
        layer = max(layers, key=lambda row: (row["share"], row["depth"]))
        name = shortened([row["name"] for row in layers], _NAME_WIDTH)[layer["name"]]
        yield f"The costliest layer is {name} ({part(layer['share'])})."
    if own["scopes"] and (scope := max(own["scopes"], key=_total_ns))["share"] >= _NOTABLE_SHARE:
        yield f"The scope '{scope['name']}' takes {duration(scope['per_run_ns'])} per run."


def _groups(sections: Sequence[Row]) -> Iterator[str]:
    """Compare the groups by their medians or, if those are alike, by their slow runs."""
    usual_ns = max(sections, key=lambda section: section["count"])["median_ns"]
    # A few runs differ by chance, so a small group counts only if it is far slower than the largest.
    warm = [
        section
        for section in sections
        if section["warm_runs"] >= _RUNS_FOR_A_MEDIAN or section["median_ns"] >= _FAR_SLOWER * usual_ns
        if section["warm_runs"]
    ]
    if len(warm) < 2:
        yield f"Runs of {subject_of(sections[0])} fall into {len(sections):,} groups, too small to compare."
        return
    subject, compared = subject_of(sections[0]), warm
    for column, name in (("median_ns", "the median"), ("p95_ns", "p95")):
        quick, *_, slow = sorted(compared, key=lambda section: section[column])
        if (ratio := slow[column] / max(1, quick[column])) >= _NOTABLE_RATIO:
            yield (
                f"Runs of {subject} are slowest with {slow['group']}: {duration(slow[column])} at {name}, "
                f"{times(ratio)} as long as with {quick['group']}."
            )
            return
        compared = [section for section in compared if section["count"] >= _RUNS_TO_COMPARE_TAILS]
        if len(compared) < 2:
            break
    yield f"Runs of {subject} take about as long in each of {len(warm):,} groups."


def _slowest(rows: Sequence[Row]) -> Iterator[str]:
    if len(rows) == 1:
        took, cause = duration(rows[0]["duration_ns"]), _CAUSES[rows[0]["cause_kind"]]
        yield f"The slowest request took {took}; its likeliest cause: {cause}."
    elif rows:
        counts = Counter(row["cause_kind"] for row in rows).most_common()
        causes = ", ".join(f"{_CAUSES[kind]} ({count:,})" for kind, count in counts)
        yield f"The likeliest causes of the {len(rows):,} slowest requests: {causes}."
