"""The rules about the process as a whole: its threads and cores, its collector, and its own Python code."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import median_low

from sinks.analysis.advice.view import Advice, LogView, Place
from sinks.analysis.histogram import STALL_RATIO, USUAL_FRACTION
from sinks.analysis.wording import duration, part
from sinks.arrow.catalog import Row
from sinks.text import counted

_MOST = 0.7  # of the readings, so that a passing neighbour or one slow step gives no advice
_CROWDED, _CROWDED_BY_MANY = 1.35, 1.7  # threads ready for each core, with one caller and with several
_WAITING_SHARE = 0.55  # over a half, which one neighbour on a shared machine can take
_THROTTLED_SHARE = 0.25
_SATURATED = 0.75
_LEAST_READ_NS = 400_000_000
_LEAST_PAUSES = 3
_CHURN_SHARE = 0.3
_MAIN_SHARE = 0.5
_FUNCTION_SHARE = 0.4
_DOMINANT_SHARE = 0.75
_LEAST_OUTSIDE_NS = 1_000_000
_SWITCH_NS = 5_000_000  # how long Python lets a thread compute before the sampler gets its turn
_IDLE_STATES = "waiting", "awaiting"
_LEAST_SAMPLES = 4
_LEAST_REQUESTS = 10
_LIBRARY = re.compile(r"-packages[/\\]|[/\\]lib[/\\]python|^<frozen ")
_TRAINING = "torch.autograd", "torch.optim"

_THREAD_SETTINGS = {
    "onnxruntime": "options.intra_op_num_threads = {}",
    "torch": "torch.set_num_threads({})",
    "litert": "Interpreter(..., num_threads={})",
}
_NO_SPINNING = 'options.add_session_config_entry("session.intra_op.allow_spinning", "0")'


def threads(view: LogView) -> Iterator[Advice]:
    """The engines' pools keep more threads ready to run than there are cores, or than the quota pays for."""
    if not (view.models and (crowded := _lasting(view.usage, _is_crowded))):
        return
    last = crowded[-1]
    total = _sums(crowded) | {"cores": last["cores"]}
    pool, cores = median_low(each["pool_threads"] for each in crowded), max(1, math.floor(_capacity(last)))
    ready = _ready(total)
    evidence = f"{counted(pool, 'pool thread')} ran beside the callers, on {_described(last)}."
    if _is_throttled(total):
        evidence += f" The quota stopped the process for {part(_throttled_share(total))} of its time."
        lost = _throttled_share(total)
    else:
        waited = total["pool_wait_ns"] / (total["pool_cpu_ns"] + total["pool_wait_ns"])
        evidence += (
            f" {ready:.1f} threads were ready to run at once, and the pool waited {part(waited)} of the time."
        )
        lost = 1 - cores / ready
    cause, cure = _crowding(view, last["source"], cores, _callers(total))
    place = view.models[0].loaded_at if view.models[0].engine != "torch" else view.models[0].called_at
    yield Advice("threads", cause, evidence, cure, lost * view.model_ns).at(place)


def starved(view: LogView) -> Iterator[Advice]:
    """The calling threads wait for cores that other processes have, or the quota stops them."""
    if _lasting(view.usage, _is_crowded):
        return
    if throttled := _lasting(view.usage, _is_throttled):
        share, last = _throttled_share(_sums(throttled)), throttled[-1]
        yield Advice(
            "starved",
            "The process uses up its CPU quota, and is then stopped until the next period.",
            f"It was stopped for {part(share)} of its working time, on {_described(last)}.",
            f"Raise the CPU limit, as with `docker run --cpus {math.floor(_capacity(last)) + 1}` or "
            "`resources.limits.cpu`.",
            share * view.work_ns,
        )
    elif waiting := _lasting(view.usage, lambda each: _is_displaced(each, _sampled_wait(view, each))):
        total, last = _sums(waiting), waiting[-1]
        share = _wait_share(total, _sampled_wait(view, last))
        evidence = f"The calling threads were ready to run, but had no core, for {part(share)} of their time."
        workers = {view.process_of(each) for each in waiting}
        workers = {worker for worker in workers if worker[0] == view.process_of(last)[0]}
        if len(workers) > 1 and last["pool_threads"]:
            cause = f"{len(workers):,} processes each have a pool of threads, on {_described(last)}."
            cure = _fewer(view, max(1, last["cores"] // len(workers)))
            yield Advice("threads", cause, evidence, cure, share * view.work_ns)
        else:
            cause = f"Other work on the machine takes the {_described(last)} that this process may use."
            cure = (
                "Run fewer processes here, or give it cores of its own, as with `taskset` or `--cpuset-cpus`."
            )
            yield Advice("starved", cause, evidence, cure, share * view.work_ns, 1 / (1 - min(share, 0.99)))


def collection(view: LogView) -> Iterator[Advice]:
    """Python's garbage collector pauses the program for long, or very often."""
    total, requests = _sums(view.usage), _served(view)
    share = total["gc_ns"] / max(1, total["covered_ns"] + max(0, total["outside_ns"]), total["gc_ns"])
    if requests:  # a collection between requests holds up nobody
        share = sum(row["gc_ns"] for row in requests) / sum(row["duration_ns"] for row in requests)
    is_long = total["long_pauses_ns"] * total["calls"] >= total["long_pauses"] * _busy_ns(total)
    if total["long_pauses"] >= _LEAST_PAUSES and is_long and 2 * total["long_pauses_ns"] > total["gc_ns"]:
        cause = "Full garbage collections walk a large heap, and every thread stands still meanwhile."
        mean = duration(total["long_pauses_ns"] / total["long_pauses"])
        evidence = f"{total['long_pauses']:,} pauses took {mean} each. "
        cure = "gc.freeze(), once the models and data are loaded; and no gc.collect() while serving"
    elif share >= _CHURN_SHARE and total["time_ns"] >= _LEAST_READ_NS:
        cause, evidence = "The garbage collector runs very often.", ""
        cure = "gc.set_threshold(50_000), or make fewer lists and dicts; and no gc.collect() while serving"
    else:
        return
    evidence += f"The collector ran for {part(share)} of the working time."
    cost_ns = share * view.work_ns
    yield Advice("collection", cause, evidence, cure, cost_ns, view.gain_of(cost_ns))


def outside_model(view: LogView) -> Iterator[Advice]:
    """Most of the work is the program's own code around its models."""
    requests, work_ns = _main_part(view)
    share, each_ns, unit = _outside_in(view, requests) if requests else _outside_between_calls(view)
    if share < _MAIN_SHARE or each_ns < _LEAST_OUTSIDE_NS:
        return
    entries = [entry for rows in (view.usage, requests) for row in rows for entry in row["stacks"] or ()]
    entries = [entry for entry in entries if not _is_behind(entry)]
    if any((entry["leaf"] or entry["function"]).startswith(_TRAINING) for entry in entries):
        return
    evidence = f"{duration(each_ns)} for each {unit}, or {part(share)} of the work, is outside the models."
    own, count = _busiest_function(entries), sum(entry["samples"] for entry in entries)
    # A web server's own work shows in its own files, or as the line that started it.
    if requests and own and (own[0]["function"] == "<module>" or _LIBRARY.search(own[0]["file"])):
        return
    if each_ns < _SWITCH_NS:  # such samples show where the interpreter lock is let go, however briefly
        entries = [entry for entry in entries if entry.get("state") in _IDLE_STATES]
        own = _busiest_function(entries)
    found = sum(entry["samples"] for entry in own)
    if found >= _LEAST_SAMPLES and share * found / count >= _FUNCTION_SHARE:
        top, cost_ns = own[0], share * found / count * work_ns
        evidence += f" {found:,} of {count:,} stack samples there were in {top['function']}"
        stated = [entry for entry in own if entry.get("state")]  # only requests have states
        idle = sum(entry["samples"] for entry in stated if entry["state"] in _IDLE_STATES)
        if 2 * idle > sum(entry["samples"] for entry in stated):
            # A thread that yields its core for a moment looks asleep until it gets one back.
            if _wait_share(_sums(view.usage), 0) >= _WAITING_SHARE / 2:
                return
            cure = "It sleeps or waits for I/O: cache what it fetches, or fetch while the model runs."
        elif top["leaf"]:
            cure = f"Call {top['leaf']} less often or on less data, or keep its result between requests."
        else:
            cure = (
                "Work on whole arrays with numpy, not in Python loops, or keep the result between requests."
            )
        cause = f"Most of the time goes to {top['function']}, and not to a model."
        evidence += f", inside {top['leaf']}." if top["leaf"] else "."
        yield Advice("outside-model", cause, evidence, cure, cost_ns, view.gain_of(cost_ns)).at(Place.of(top))
    elif share >= _DOMINANT_SHARE and each_ns >= 2 * _LEAST_OUTSIDE_NS and view.models:
        names = ", ".join(list(dict.fromkeys(entry["function"] for entry in [*own, *entries]))[:3])
        cause = "Most of the time goes to the code around the models."
        evidence += f" Stack samples found {names}." * bool(names)
        cure = "Speed up what prepares the inputs and reads the outputs: a faster model would hardly help."
        yield Advice("outside-model", cause, evidence, cure, share * work_ns).at(view.models[0].called_at)


def _sums(readings: Sequence[Row]) -> Row:
    total: Row = defaultdict(int)
    for reading in readings:
        for name, value in reading.items():
            if isinstance(value, int):
                total[name] += value
    return total


def _lasting(readings: Sequence[Row], test: Callable[[Row], bool]) -> list[Row]:
    """Return the readings that pass a test if they hold most of the calls, and otherwise none."""
    passed = list(filter(test, readings))
    own, everything = _sums(passed), _sums(readings)
    is_most = any(own[name] >= _MOST * everything[name] for name in ("calls", "calls_ns"))
    return passed if is_most and own["time_ns"] >= _LEAST_READ_NS else []


def _capacity(reading: Row) -> float:
    return float(min(reading["cores"], reading["quota"] or math.inf))


def _described(reading: Row) -> str:
    quota = f" with a quota of {reading['quota']:g}" if _capacity(reading) < reading["cores"] else ""
    return counted(reading["cores"], "core") + quota


def _busy_ns(reading: Row) -> int:
    """Return for how long the process had work, so that the idle time of a service dilutes nothing."""
    return int(max(1, min(reading["time_ns"], reading["covered_ns"] + max(0, reading["outside_ns"]))))


def _callers(reading: Row) -> int:
    """Return how many calls ran at once."""
    return max(1, round(float(reading["calls_ns"] / max(1, reading["covered_ns"]))))


def _ready(reading: Row) -> float:
    """Return how many threads were ready to run. Callers that queue for the cores are no fault of a pool."""
    # A calling thread that has ended leaves no figures, so its calls stand for it.
    callers_ns = reading["caller_cpu_ns"] + reading["caller_wait_ns"] or reading["calls_ns"]
    pool_ns, busy_ns = reading["pool_cpu_ns"] + reading["pool_wait_ns"], _busy_ns(reading)
    return float(min(callers_ns / busy_ns, reading["cores"]) + pool_ns / busy_ns)


def _throttled_share(reading: Row) -> float:
    """The system adds up the time that each core was stopped."""
    return float(reading["throttled_ns"] / max(1, reading["throttled_ns"] + reading["cpu_ns"]))


def _is_throttled(reading: Row) -> bool:
    return _throttled_share(reading) >= _THROTTLED_SHARE


def _is_crowded(reading: Row) -> bool:
    """Only a process with more threads at work than cores can crowd itself, however busy the machine is."""
    if _is_throttled(reading):
        return bool(reading["pool_threads"] + 1 > math.ceil(_capacity(reading)))
    callers = min(_callers(reading), reading["cores"])
    least = _CROWDED if callers == 1 else _CROWDED_BY_MANY
    return bool(
        reading["pool_threads"] + callers > reading["cores"]
        and _ready(reading) >= least * reading["cores"]
        and reading["pool_wait_ns"] >= (_CROWDED - 1) * _busy_ns(reading)
    )


def _crowding(view: LogView, source: str, cores: int, callers: int) -> tuple[str, str]:
    """Return the cause and the cure: one pool is too large, or else there are several."""
    each = max(1, cores // callers)
    pooled = [model for model in view.models if model.facts.get("threads") != 1]
    calls = [call for model in pooled for call in model.calls if call["source"] == source]
    pools = max(len({call["model"] for call in calls}), sum(call["cold"] for call in calls))
    spins = any(model.facts.get("spinning") for model in pooled)
    if any(model.facts.get("threads", 0) > each for model in pooled) or not pooled:
        cause = "There are more threads than cores, so they wait for one another."
        if callers > 1:
            cause = f"{callers} calls run at once, each with several threads, on too few cores."
        return cause, _fewer(view, each) + f", and {_NO_SPINNING}" * (spins and pools > 1 and each > 1)
    owners = f"{pools:,} models" if pools > 1 else "The engine and another library"
    cause = f"{owners} each have a pool of threads, and the idle ones take cores from the one at work."
    return cause, f"{_NO_SPINNING} for each session" if spins else _fewer(view, max(1, each // max(2, pools)))


def _sampled_wait(view: LogView, reading: Row) -> float:
    """Where each request has a thread of its own, only its stack samples tell of its wait for a core."""
    if 2 * (reading["caller_cpu_ns"] + reading["caller_wait_ns"]) > reading["covered_ns"]:
        return 0
    sampled = [row for row in view.requests if row["stacks"]]
    waits_ns = [entry["time_ns"] for row in sampled for entry in row["stacks"] if entry["state"] == "core"]
    return float(sum(waits_ns) / max(1, sum(row["duration_ns"] for row in view.requests)))


def _wait_share(reading: Row, sampled: float) -> float:
    ready_ns = max(reading["caller_cpu_ns"] + reading["caller_wait_ns"], reading["covered_ns"], 1)
    return float(max(sampled, reading["caller_wait_ns"] / ready_ns))


def _is_displaced(reading: Row, sampled: float) -> bool:
    """A process that keeps its cores busy waits only for itself, and more cores are all that would help."""
    is_saturated = reading["cpu_ns"] >= _SATURATED * reading["cores"] * reading["time_ns"]
    is_queueing = reading["calls_ns"] > reading["cores"] * reading["covered_ns"] * _CROWDED
    return _wait_share(reading, sampled) >= _WAITING_SHARE and not (is_saturated or is_queueing)


def _fewer(view: LogView, count: int) -> str:
    """Return the settings of the engines whose models do not already have one thread."""
    engines = [model.engine for model in view.models if model.facts.get("threads") != 1]
    lines = [line.format(count) for engine, line in _THREAD_SETTINGS.items() if engine in engines]
    return ", and ".join(lines) or f"OMP_NUM_THREADS={count} OPENBLAS_NUM_THREADS={count} in the environment"


def _served(view: LogView) -> list[Row]:
    """Return the program's own requests that used a model, if there are enough to tell what is typical."""
    rows = [row for row in view.requests if row["outer"] is None and row["calls"] and not row["model_name"]]
    return rows if len(rows) >= _LEAST_REQUESTS else []


def _main_part(view: LogView) -> tuple[list[Row], float]:
    """Return the ordinary or the slow requests, whichever took more time, and their part of the work.

    Slow requests get far more stack samples for their time, so the two kinds must not be counted together.
    """
    if not (rows := _served(view)):
        return [], view.work_ns
    rows.sort(key=lambda row: row["duration_ns"])
    times_ns = [row["duration_ns"] for row in rows]
    cut = bisect_right(times_ns, STALL_RATIO * times_ns[int(USUAL_FRACTION * len(rows))])
    slow_share = sum(times_ns[cut:]) / max(1, sum(times_ns))
    if slow_share > _MAIN_SHARE and len(rows) - cut >= _LEAST_REQUESTS:
        return rows[cut:], slow_share * view.work_ns
    return rows[:cut], (1 - slow_share) * view.work_ns


def _generating_ns(view: LogView) -> Counter[int | None]:
    """Return the time between the steps of generations, which is the library's, by the request around."""
    times_ns = Counter[int | None]()
    for row in view.requests:
        if row["model_name"]:
            times_ns[row["outer"]] += row["duration_ns"] - row["model_ns"]
    return times_ns


def _outside_in(view: LogView, requests: Sequence[Row]) -> tuple[float, float, str]:
    """Return the share and the time outside the models, in a typical request."""
    generating_ns, shares = _generating_ns(view), []
    for row in requests:
        excused_ns = row["model_ns"] + row["gc_ns"] + (row["load_ns"] or 0) + generating_ns[row["request"]]
        shares.append((1 - excused_ns / row["duration_ns"], row["duration_ns"] - excused_ns))
    share, each_ns = median_low(shares)
    entries = [entry for row in requests for entry in row["stacks"] or ()]
    behind_ns = sum(entry["time_ns"] for entry in entries if _is_behind(entry))
    is_behind = 2 * behind_ns > sum(entry["time_ns"] for entry in entries)
    return _outside_between_calls(view) if is_behind else (share, each_ns, "request")


def _is_behind(entry: Row) -> bool:
    """A wait for a core or the loop is no function's. One for the interpreter lock is its holder's."""
    return entry.get("state") in ("core", "loop") or not entry["function"]


def _outside_between_calls(view: LogView) -> tuple[float, float, str]:
    """Return the share and the CPU time that calling threads spend between calls. Idle time has none."""
    began_ns = view.calls[0]["start_ns"] if view.calls else 0
    loading_ns = sum(row["duration_ns"] for row in view.loads if row["start_ns"] > began_ns)
    calls_ns = max(1, sum(call["duration_ns"] or 0 for call in view.calls))
    excused = (loading_ns + _generating_ns(view).total()) / calls_ns

    def outside_ns(reading: Row) -> float:
        return float(reading["outside_ns"] - reading["gc_ns"] - excused * reading["calls_ns"])

    def share(reading: Row) -> float:
        return outside_ns(reading) / max(1, reading["calls_ns"] + reading["outside_ns"])

    total = _sums(_lasting(view.usage, lambda reading: share(reading) >= _MAIN_SHARE))
    return share(total), outside_ns(total) / max(1, total["calls"]), "call"


def _busiest_function(entries: Sequence[Row]) -> list[Row]:
    """Return the entries of the function with the most samples, led by one of its busiest line."""
    functions, lines = Counter[tuple[str, str]](), Counter[tuple[str, int, str]]()
    for entry in entries:
        functions[entry["file"], entry["function"]] += entry["samples"]
        lines[entry["file"], entry["line"], entry["leaf"]] += entry["samples"]
    busiest = max(functions, key=functions.__getitem__, default=None)
    own = [entry for entry in entries if (entry["file"], entry["function"]) == busiest]
    return sorted(own, key=lambda e: (-lines[e["file"], e["line"], e["leaf"]], -e["samples"]))
