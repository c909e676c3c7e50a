"""The rules about work that should be done once, before serving: loading a model, and warming it up."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import Any

from sinks.analysis.advice.view import Advice, LogView, ModelView, Place
from sinks.analysis.facts import facts_of
from sinks.analysis.wording import duration, grouped, part
from sinks.arrow.catalog import Row
from sinks.text import counted

_LEAST_RELOADS = 4
_RELOAD_SHARE = 0.12
_FIRST_CALLS = 3
_STEADY_CALL = 128
_SLOW_RATIO = 4
_LEAST_EXCESS_NS = 5_000_000
_MANY_SLOW_CALLS, _MANY_SLOW_SHARE = 6, 0.15
_LONG_WARM_UP_NS, _LONG_WARM_UP_SHARE = 1_000_000_000, 0.25

_WARM_UPS = {
    "torch": "for _ in range(3): model(example)",
    "onnxruntime": "session.run(None, example)",
    "litert": "interpreter.invoke()",
}


def reload(view: LogView) -> Iterator[Advice]:
    """A process keeps loading a model that it has loaded before."""
    opens = [load for load in view.loads if load["step"] == "open"]
    by_model = grouped(opens, lambda load: (load["model_name"], load["path"]))
    for row in view.tables["loads"] if view.calls else ():
        loads = by_model.get((row["name"], row["path"]), [])
        alike = grouped(loads, lambda load: (view.process_of(load), view.name_of(load)))
        repeats = sorted(
            (load for own in alike.values() for load in own[1:]), key=lambda load: load["start_ns"]
        )
        # A pool of instances is filled early on, while reloading never ends.
        middle_ns = view.calls[len(view.calls) // 2]["start_ns"]
        if len(repeats) < _LEAST_RELOADS or sum(load["start_ns"] > middle_ns for load in repeats) < 2:
            continue
        cost_ns = row["total_ns"] * len(repeats) / len(loads)
        work_ns = max(view.work_ns, view.model_ns + row["total_ns"])
        if cost_ns >= _RELOAD_SHARE * work_ns:
            ((place, _),) = Counter(map(Place.of, repeats)).most_common(1)
            yield Advice(
                "reload",
                f"{view.name_of(repeats[-1])} is loaded again and again while the program serves.",
                f"{row['count']:,} loads took {duration(row['total_ns'] / row['count'])} each, "
                f"which is {part(row['total_ns'] / work_ns)} of the work.",
                "Load it once and keep it: at the module's top level, or with @functools.cache.",
                cost_ns,
                work_ns / (work_ns - cost_ns),
                view.name_of(repeats[-1]),
            ).at(place)


def warm_up(view: LogView) -> Iterator[Advice]:
    """The first calls of instances or of shapes are far slower than later ones, and are served to users."""
    found = {model: list(_slow_first_calls(model)) for model in view.models}
    slow = [pair for pairs in found.values() for pair in pairs]
    cost_ns = sum(call["duration_ns"] - usual_ns for call, usual_ns in slow)
    is_often = len(slow) >= _MANY_SLOW_CALLS and cost_ns >= _MANY_SLOW_SHARE * view.work_ns
    if is_often or cost_ns >= max(_LONG_WARM_UP_NS, _LONG_WARM_UP_SHARE * view.work_ns):
        model = max(found, key=lambda model: sum(call["duration_ns"] for call, _ in found[model]))
        first_ns, usual_ns = median_low((call["duration_ns"], usual_ns) for call, usual_ns in slow)
        yield Advice(
            "warm-up",
            f"Requests pay for the first calls of {model.name}, while the engine prepares it.",
            f"{counted(len(slow), 'first call')} took about {duration(first_ns)}, and later ones "
            f"{duration(usual_ns)}. That is {duration(cost_ns)} in all.",
            f"Before serving, for each instance and shape of input: {_WARM_UPS.get(model.engine, 'call it')}",
            cost_ns,
            model=model.name,
        )


def _slow_first_calls(model: ModelView) -> Iterator[tuple[Row, int]]:
    """Yield each with the usual time of its shapes, unless the program made it just to warm the model up."""
    sound = [call for call in model.calls if call["duration_ns"] and not call["status"]]
    firsts, later_ns = list[Row](), defaultdict[str, list[int]](list)
    for calls in grouped(sound, lambda call: (call["source"], call["model"])).values():
        first_calls = _FIRST_CALLS * sum(call["cold"] for call in calls)  # instances of one file share rows
        inspections = [facts_of(call.get("inspection")) for call in calls]
        serving, known, seen = _serving_callers(inspections), dict[str, Any](), set[str]()
        for number, (call, own, following) in enumerate(
            zip(calls, inspections, [*inspections[1:], {}], strict=True)
        ):
            shapes, known = str(call["input_shapes"]), own or known
            callers = known.get("callers")
            compile_ns = following.get("compile_ns", 0) - known.get("compile_ns", 0)
            if call["duration_ns"] / 2 < compile_ns < 2 * call["duration_ns"]:
                if callers in serving and call["duration_ns"] >= _SLOW_RATIO * model.median_ns:
                    yield call, model.median_ns
            elif number >= first_calls and shapes in seen:
                later_ns[shapes].append(call["duration_ns"])
            elif calls[0]["cold"] and callers in serving:
                firsts.append(call)
            seen.add(shapes)
    usual = {shapes: median_low(times_ns) for shapes, times_ns in later_ns.items()}
    for call in firsts:
        usual_ns = usual.get(str(call["input_shapes"]))
        own_ns = call["duration_ns"] - (call["gc_ns"] or 0)
        has_computed = not call["cpu_ns"] or call["cpu_ns"] >= 2 * (usual_ns or 0)
        if usual_ns and has_computed and own_ns >= max(_SLOW_RATIO * usual_ns, usual_ns + _LEAST_EXCESS_NS):
            yield call, usual_ns


def _serving_callers(inspections: Sequence[Row]) -> list[Any]:
    """Return the program's stacks from which an instance's late calls came."""
    known = [(number, found["callers"]) for number, found in enumerate(inspections) if found.get("callers")]
    late = [callers for number, callers in known if number >= min(_STEADY_CALL, known[-1][0])]
    return late if known and known[-1][0] >= _FIRST_CALLS else []
