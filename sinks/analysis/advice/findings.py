"""What a summary's tables come to, in a few sentences."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from sinks.analysis.advice.stalls import CAUSES
from sinks.analysis.wording import duration, grouped, operator, part, shortened, subject_of, time_of, times
from sinks.arrow.catalog import Row
from sinks.layer_names import NO_LAYER
from sinks.text import counted

_MAX_MODELS = 3
_MAX_REQUESTS = 2
_RUNS_FOR_A_HUNDREDTH = 100
_NOTABLE_TAIL = 0.05
_MAIN_SHARE = 0.5
_LONG_TAIL = 2
_RUNS_FOR_A_TAIL = 20
_RUNS_TO_COMPARE_TAILS = 200  # ten then lie beyond p95, so that one or two stalls do not decide it
_RUNS_FOR_A_MEDIAN = 5
_FAR_SLOWER = 3
_NOTABLE_RATIO = 1.25
_NOTABLE_SHARE = 0.1
_MOST_OF_A_MODEL = 0.7
_LEAST_LEAD = 0.1  # equal layers differ by this much in one process, through their places in memory
_LEAST_SPREAD = 0.25  # a few runs cannot show their own
_NAME_WIDTH = 40
_LONG_LOAD_NS = 250_000_000


def findings(tables: Mapping[str, list[Row]]) -> tuple[str, ...]:
    """Speak of the requests and then of the models that took the most time in all."""
    sentences, is_explained = list[str](), bool(tables["slowest"])
    generating = [row for row in tables["generation"] if row["first_token_ns"] is not None]
    sentences += map(_generation, generating[:_MAX_MODELS])
    for groups in _by_time(tables["requests"], "name")[:_MAX_REQUESTS]:
        sentences += _groups(groups, "Requests", groups[0]["name"]) if groups[1:] else _request(groups[0])
    called = {row["model"] for row in tables["models"]}
    # Training steps are no calls, so only their events tell of them.
    uncalled: list[Row] = [
        row | {"total_ns": row["mean_ns"] * row["count"], "sizes": []}
        for row in tables["sections"]
        if row.get("count") and row["model"] not in called
    ]
    # The program's blocks are around the calls of its models, and would mostly say the same again.
    models = [row for row in (*tables["models"], *uncalled) if row["model"] is not None]
    for groups in _by_time(models or [*tables["models"], *uncalled], "model")[:_MAX_MODELS]:
        if len({row["group"] for row in groups}) > 1:
            sentences += _groups(groups, "Runs of", subject_of(groups[0]))
            continue
        model = max(groups, key=lambda row: row["count"])
        own = _main_section(tables, model["model"])
        if model.get("prefill_ns") and model.get("decode_ns"):  # its tail is the prefills
            prefill, decode = duration(model["prefill_ns"]), duration(model["decode_ns"])
            sentences += [f"A run of {model['name']} takes {prefill} to prefill and {decode} to decode."]
        else:
            sentences += [_latency(model), *_tail(model, own, is_explained)]
        sentences += _time(own)
    if not any(row["kind"] == "reload" for row in tables["advice"]):
        sentences += _loads(tables["loads"])
    if models:  # the scopes around the calls are in the program's own section
        sentences += _scopes(_main_section(tables, None)["scopes"])
    return (*sentences, *_slowest(tables["slowest"]))


def _by_time(rows: Sequence[Row], key: str) -> list[list[Row]]:
    alike = grouped(rows, lambda row: row[key])
    return sorted(alike.values(), key=lambda found: -sum(row["total_ns"] for row in found))


def _main_section(tables: Mapping[str, list[Row]], model: int | None) -> dict[str, list[Row]]:
    """Return the tables of the model's plan that ran most, of those that have operators."""
    detailed = {row["section"] for row in tables["operators"]}
    sections = [row for row in tables["sections"] if row["model"] == model and row.get("count")]
    sections = sections if len({row["group"] for row in sections}) == 1 else []
    main = max(
        sections, key=lambda row: (row["section"] in detailed, row["count"]), default={"section": None}
    )
    names = "types", "operators", "layers", "scopes"
    return {name: [row for row in tables[name] if row["section"] == main["section"]] for name in names}


def _takes(row: Row) -> str:
    p99 = f" and {duration(row['p99_ns'])} at p99" * (row["count"] >= _RUNS_FOR_A_TAIL)
    return f"takes {duration(row['median_ns'])} at the median{p99}"


def _request(row: Row) -> Iterator[str]:
    where = f"models take {part(row['model_share'])} of that" if row["calls"] else "it calls no model"
    yield f"A request {row['name']} {_takes(row)}; {where}."
    if _has_heavy_tail(row):
        shares = {"in the garbage collector": row["tail_gc_share"], "in models": row["tail_model_share"]}
        shares["outside the models"] = 1 - row["tail_model_share"]
        where = next(where for where, share in shares.items() if share >= _MAIN_SHARE)
        yield f"Its slowest 1% take {part(row['tail_share'])} of all its time, mostly {where}."


def _generation(row: Row) -> str:
    text = f"{row['name']} gives its first token after {duration(row['first_token_ns'])}"
    if rate := row["tokens_per_second"]:
        text += f", and then {rate:,.{0 if rate >= 100 else 1}f} tokens a second"
    sizes, count = counted(row["output_tokens"], "new token"), row["count"] - row["failed"]
    if row["prompt_tokens"] is not None:
        sizes += f" after a prompt of {row['prompt_tokens']:,}"
    if row["batch_size"] > 1:
        sizes += f", for each sequence in a batch of {row['batch_size']:,}"
    return f"{text} ({'medians of ' * (count > 1)}{counted(count, 'generation')}: {sizes})."


def _loads(rows: Sequence[Row]) -> Iterator[str]:
    """Tell of the loads that were long, that recur, or that a request waited for."""
    notable = [
        row for row in rows if row["total_ns"] >= _LONG_LOAD_NS or row["count"] > 1 or row["in_requests"]
    ]
    namesakes = Counter(row["name"] for row in rows)
    for row in notable[:_MAX_MODELS]:
        name = row["path"] if row["path"] and namesakes[row["name"]] > 1 else row["name"]
        place = f" at {row['file']}:{row['line']}" if row["file"] else ""
        took = duration(row["total_ns"])
        if row["count"] > 1:
            inside = f", {row['in_requests']:,} of them in requests" if row["in_requests"] else ""
            yield f"{name} was loaded {row['count']:,} times{place}{inside}: {took} in all."
        else:
            yield f"Loading {name}{place} took {took}{' in a request' * row['in_requests']}."


def _is_all_cold(row: Row) -> bool:
    """The row is that of a section, a model or a request."""
    return not row["warm_runs"] if "warm_runs" in row else bool(row.get("cold") == row["calls"])


def _latency(model: Row) -> str:
    text = f"A {'cold ' * _is_all_cold(model)}run of {subject_of(model)} {_takes(model)}"
    if not model.get("is_first_left_out"):
        return f"{text}."
    if model["cold"] == 1:
        return f"{text}, after a cold first one of {duration(model['cold_ns'])}."
    return f"{text}, after {model['cold']:,} cold first ones of up to {duration(model['cold_ns'])}."


def _has_heavy_tail(row: Row) -> bool:
    return bool(row["count"] >= _RUNS_FOR_A_HUNDREDTH and row.get("tail_share", 0) >= _NOTABLE_TAIL)


def _tail(model: Row, own: Mapping[str, list[Row]], is_explained: bool) -> Iterator[str]:
    """Say whether the slow runs are those with large inputs, or else what is known of them."""
    sizes, slow_ns = model["sizes"], max(_LONG_TAIL * model["median_ns"], model["p99_ns"] / _LONG_TAIL**2)
    left = sum(row["count"] for row in sizes) / 2
    usual = next((at for at, row in enumerate(sizes) if (left := left - row["count"]) <= 0), 0)
    large = [row for row in sizes[usual + 1 :] if row["median_ns"] >= slow_ns]
    hint = "; `optap summary --slowest 5` says why" * (not is_explained)
    if large and (count := sum(row["count"] for row in large)) > 1:
        shapes = large[0]["smallest"] + " and up" * (large[0]["smallest"] != sizes[-1]["largest"])
        ratio = sum(row["median_ns"] * row["count"] for row in large) / count / max(1, model["median_ns"])
        yield (
            f"Larger inputs are slower: runs with {shapes} ({part(count / model['count'])} of all) take "
            f"{times(ratio)} as long as the median."
        )
    elif _has_heavy_tail(model):
        where = "".join(
            f", and slow runs lose most in {operator(row['index'], row['type'], row['phase'])}"
            for row in own["operators"]
            if row.get("tail_share", 0) > _MAIN_SHARE
        )
        yield f"Its slowest 1% take {part(model['tail_share'])} of all its time{where}{hint}."
    elif model["count"] >= _RUNS_FOR_A_TAIL and model["p99_ns"] >= slow_ns > 0 and hint:
        yield f"p99 is {times(model['p99_ns'] / max(1, model['median_ns']))} the median{hint}."


def _time(own: Mapping[str, list[Row]]) -> Iterator[str]:
    if own["types"]:
        kind, worst = own["types"][0], max(own["operators"], key=time_of)
        type = operator(-1, kind["type"], kind["phase"]) or "Unnamed work"
        text = f"{type} takes {part(kind['share'])} of the time"
        named, margin = operator(worst["index"], worst["type"], worst["phase"]), _margin(worst)
        equals = [row for row in own["operators"] if time_of(row) * margin >= time_of(worst)]
        if equals[1:]:
            text += f"; no operator stands out: {_each(equals)}"
        elif own["operators"][1:]:
            text += f"; the costliest operator is {named} ({part(worst['share'])})"
        yield f"{text}."
        yield from _layers(own, margin)
    yield from _scopes(own["scopes"])


def _each(equals: Sequence[Row]) -> str:
    least, *_, most = sorted(row["share"] for row in equals)
    return f"{len(equals):,} take {' to '.join(dict.fromkeys([part(least), part(most)]))} each"


def _margin(row: Row) -> float:
    """Return the ratio by which an operator's time must exceed another's, for that not to be chance."""
    spread = max(_LEAST_SPREAD, (row["p95_ns"] - row["median_ns"]) / max(1, row["median_ns"]))
    runs = row["count"] / max(1, row.get("calls_per_run", 1))
    # From the median to p95 is 1.6 deviations, and a difference of two means needs 2.8 of their errors.
    return 1 + max(_LEAST_LEAD, 2 * float(spread) / math.sqrt(runs))


def _layers(own: Mapping[str, list[Row]], margin: float) -> Iterator[str]:
    most = _MOST_OF_A_MODEL * sum(each["share"] for each in own["types"])
    parts = [
        row for row in own["layers"] if row["repeats"] == 1 and NO_LAYER not in row["name"]
        if row["share"] <= most
    ]  # fmt: skip
    layers = [row for row in parts if row["operators"] > 1 and row["share"] >= _NOTABLE_SHARE]
    if not layers:
        return
    layer = max(layers, key=lambda row: (row["share"], row["depth"]))
    near = {row["name"]: row for row in parts if row["share"] * margin >= layer["share"]}
    equals = [row for row in near.values() if row["parent"] not in near]
    name = shortened([row["name"] for row in layers], _NAME_WIDTH)[layer["name"]]
    if not equals[1:]:
        yield f"The costliest layer is {name} ({part(layer['share'])})."
    elif all(row["share"] <= margin * layer["share"] for row in equals):
        yield f"No layer stands out: {_each(equals)}, such as {name}."


def _scopes(scopes: Sequence[Row]) -> Iterator[str]:
    if scopes and (scope := max(scopes, key=time_of))["share"] >= _NOTABLE_SHARE:
        yield f"The scope '{scope['name']}' takes {duration(scope['per_run_ns'])} per run."


def _groups(sections: Sequence[Row], what: str, name: str) -> Iterator[str]:
    """Compare the groups by their medians or, if those are alike, by their slow runs."""
    usual_ns = max(sections, key=lambda section: section["count"])["median_ns"]
    # A few runs differ by chance, so a small group counts only if it is far slower than the largest.
    warm = [
        section
        for section in sections
        if section["count"] >= _RUNS_FOR_A_MEDIAN or section["median_ns"] >= _FAR_SLOWER * usual_ns
        if not _is_all_cold(section)
    ]
    subject, compared = f"{what} {name}", warm
    if len(warm) < 2:
        yield f"{subject} fall into {len(sections):,} groups, too small to compare."
        return
    for column, where in (("median_ns", "the median"), ("p95_ns", "p95")):
        quick, *_, slow = sorted(compared, key=lambda section: section[column])
        if (ratio := slow[column] / max(1, quick[column])) >= _NOTABLE_RATIO:
            yield (
                f"{subject} are slowest with {slow['group']}: {duration(slow[column])} at {where}, "
                f"{times(ratio)} as long as with {quick['group']}."
            )
            return
        compared = [section for section in compared if section["count"] >= _RUNS_TO_COMPARE_TAILS]
        if len(compared) < 2:
            break
    yield f"{subject} take about as long in each of {len(warm):,} groups."


def _slowest(rows: Sequence[Row]) -> Iterator[str]:
    if len(rows) == 1:
        took, cause = duration(rows[0]["duration_ns"]), CAUSES[rows[0]["cause_kind"]]
        yield f"The slowest request took {took}; its likeliest cause: {cause}."
    elif rows:
        counts = Counter(row["cause_kind"] for row in rows).most_common()
        causes = ", ".join(f"{CAUSES[kind]} ({count:,})" for kind, count in counts)
        yield f"The likeliest causes of the {len(rows):,} slowest requests: {causes}."
