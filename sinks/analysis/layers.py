"""Which layer takes the time, and how much work each operator does. See docs/analysis.md."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from instrument import EventType
from sinks.analysis.identity import Models, OperatorKey
from sinks.analysis.wording import grouped
from sinks.arrow.catalog import Catalog, Row
from sinks.arrow.schema import AMOUNTS
from sinks.layer_names import NO_LAYER, Layer, layer_of_name, shared_start

_OPERATOR = int(EventType.OPERATOR_INVOKE_EVENT)
_UNMAPPED_PREFIXES = "unmapped ", "layout change "
# XNNPACK cuts its times to whole microseconds, so a rate from less than this could be far too high.
_SHORTEST_FOR_RATE_NS = 2000

_TEXT, _INT, _FLOAT = pa.string(), pa.int64(), pa.float64()
OPERATOR_FACT_COLUMNS = {"layer": _TEXT, "dtype": _TEXT, "multiply_adds": _INT, "bytes": _INT}
OPERATOR_FACT_COLUMNS |= {"gflops": _FLOAT, "memory_bytes": _INT}
LAYERS_SCHEMA = pa.schema(
    {"section": _INT, "name": _TEXT, "label": _TEXT, "parent": _TEXT, "depth": _INT, "operators": _INT}
    | {"per_run_ns": _INT, "share": _FLOAT, "own_share": _FLOAT, "repeats": _INT}
    | {"is_repeated": pa.bool_(), "multiply_adds": _INT, "gflops": _FLOAT}
)

_MAX_UNTIMED_PART = 0.05
_NUMBER = re.compile(r"\d+(?![\dA-Za-z])|(?<=block)\d+[a-z]")
_LAST_NUMBER = re.compile(r"(?<=..)[._]?\*$")
_ONLY_NUMBER = re.compile(r"[./][\d*]+")
_BETWEEN_WORDS = re.compile(r"[./](?![\d*])")
_BLOCK_AND_PART = re.compile(r"(.+?(?:\d|block\d+[a-z]))(_[A-Za-z\d].*)")

_Path = tuple[str, ...]
"""Each part starts with the character that joins it to the one before."""


def with_operator_facts(operator_rows: Sequence[Row], catalog: Catalog, models: Models) -> list[Row]:
    """Return copies of a summary's operator rows, with the `OPERATOR_FACT_COLUMNS` added.

    An amount is for one call. Where amounts vary, they are known only for a row that brings `mean_amounts`.
    For `layer_rows`, each row also gets its `path`, and `is_work_unknown` if it does multiply-adds but the
    log does not tell how many.
    """
    described, unmapped = (_by_operator(catalog, table, models) for table in ("operator_facts", "operators"))
    found = [(row, described[_key_of(row)]) for row in operator_rows]
    from_torch = {row["model"] for row, logged in found if logged and _is_module(row, logged[0]["layer"])}
    rows = []
    for row, logged in found:
        covers = [name for each in unmapped[_key_of(row)][:1] for name in each["covers"]]
        layer = tuple(logged[0]["layer"] if logged else ()) or _layer_in_names(row, covers)
        separator = "." if row["model"] in from_torch else "/"
        path = tuple(separator + part for part in layer) or (f"/{NO_LAYER}", f"/{row['type']}")
        dtype = ", ".join(sorted({each["dtype"] for each in logged} - {""})) or None
        rows.append(
            row | {"layer": separator.join(layer), "path": path, "dtype": dtype} | _amounts(row, logged)
        )
    return rows


def gflops(multiply_adds: float | None, duration_ns: float) -> float | None:
    """A multiply-add counts as two operations."""
    return 2 * multiply_adds / duration_ns if multiply_adds and duration_ns >= _SHORTEST_FOR_RATE_NS else None


def _is_module(row: Row, layer: list[str]) -> bool:
    return len(layer) > 1 and ".".join(layer) == row["name"].partition("/")[0]


def _amounts(row: Row, logged: list[Row]) -> Row:
    has_work = any(each["multiply_adds"] or "multiply_adds" in each["varying"] for each in logged)
    means = row.get("mean_amounts") or {name: _steady(logged, name) for name in AMOUNTS}
    is_forward = row["phase"] not in ("backward", "update")  # the amounts describe the forward pass
    multiply_adds, size_bytes, memory_bytes = (means[name] if is_forward else None for name in AMOUNTS)
    return {
        "multiply_adds": multiply_adds or None,
        "bytes": size_bytes or None,
        "memory_bytes": memory_bytes or None,
        "gflops": gflops(multiply_adds, _call_ns(row)),
        "is_work_unknown": has_work and multiply_adds is None,
    }


def _key_of(row: Row) -> OperatorKey:
    return row["model"], row["subgraph"], row["index"], row["phase"], row["type"]


def _by_operator(catalog: Catalog, table: str, models: Models) -> dict[OperatorKey, list[Row]]:
    """Gather the rows in which different processes describe one operator. Of "operators", the unmapped."""
    found = defaultdict(list)
    for (source, model, event_type, subgraph, index, phase, type), row in catalog.tables[table].items():
        if event_type == _OPERATOR and (index < 0 or table != "operators"):
            found[models.of(source, model).number, subgraph, index, phase, type].append(row)
    return found


def _steady(logged: list[Row], amount: str) -> int | None:
    """Return the amount only if every call had the same, since one call's would not fit the mean time."""
    values = {None if amount in row["varying"] else row[amount] for row in logged}
    return values.pop() if len(values) == 1 else None


def _layer_in_names(row: Row, covers: Iterable[str]) -> Layer:
    """A kernel that serves several operators lies in the layer that holds them all."""
    if layers := [layer for name in covers if (layer := layer_of_name(name))]:
        return shared_start(layers)
    name = row["name"] or ""
    for prefix in _UNMAPPED_PREFIXES if row["index"] < 0 else ():
        name = name.removeprefix(prefix)
    return layer_of_name(name, row["type"])


@dataclass
class _Node:
    own: list[Row] = field(default_factory=list)
    children: dict[str, _Node] = field(default_factory=dict)
    repeats: int = 1

    def operators(self) -> list[Row]:
        return self.own + [operator for child in self.children.values() for operator in child.operators()]


def layer_rows(with_facts: Iterable[Row]) -> list[Row]:
    """Return each section's tree, with a parent before its children, and those in the order of the run.

    The rows whose `repeats` is 1 are the tree. The others count its time again, for repeated layers together.
    """
    return [
        {"section": section, **row}
        for section, operators in grouped(with_facts, lambda row: row["section"]).items()
        for row in _rows_below(_tree(operators), None, 0)
    ]


def _tree(operators: list[Row]) -> _Node:
    is_package = len({row["model"] for row in operators}) > 1
    paths = [(f"/model {row['model']}",) * is_package + row["path"] for row in operators]
    root = _Node()
    for path, operator in zip(_with_blocks(paths), operators, strict=True):
        node = root
        for part in (f"/{path[0][1:]}", *path[1:]):
            node = node.children.setdefault(part, _Node())
        node.own.append(operator)
    return root


def _with_blocks(paths: list[_Path]) -> list[_Path]:
    """Keras has no nesting, so put `block_1_expand` and `block_1_project` under a `block_1` of their own."""
    splits = {
        path[: depth + 1]: found.groups()
        for path in set(paths)
        for depth, part in enumerate(path)
        if (found := _BLOCK_AND_PART.fullmatch(part)) and not found[2][1:].isdigit()
    }
    sizes = Counter((*place[:-1], block) for place, (block, _) in splits.items())
    splits = {place: split for place, split in splits.items() if sizes[*place[:-1], split[0]] > 1}
    return [
        tuple(piece for depth, part in enumerate(path) for piece in splits.get(path[: depth + 1], [part]))
        for path in paths
    ]


def _rows_below(node: _Node, name: str | None, depth: int, is_inside_repeated: bool = False) -> Iterator[Row]:
    children = list(node.children.items())
    families = Counter(map(_family, node.children))
    if node.repeats == 1 and not (name or "").endswith(NO_LAYER):
        children += _together([pair for pair in children if families[_family(pair[0])] > 1], 1).items()
    for part, child in children:
        is_repeated = is_inside_repeated or (child.repeats == 1 and families[_family(part)] > 1)
        label, inner = part, child
        while len(inner.children) == 1 and not _has_own_time(inner) and not label.endswith(NO_LAYER):
            ((next_part, only),) = inner.children.items()
            if only.repeats != inner.repeats:
                break
            label, inner = label + next_part, only
        whole = label[1:] if name is None else name + label
        if name and _ONLY_NUMBER.fullmatch(part):  # "mlp.1.0" says more than "0"
            label = f"/{_BETWEEN_WORDS.split(name)[-1]}{label}"
        place = {
            "name": whole,
            "label": label[1:],
            "parent": name,
            "depth": depth,
            "is_repeated": is_repeated,
        }
        yield place | _totals(child, inner)
        yield from _rows_below(inner, whole, depth + 1, is_repeated)


def _has_own_time(node: _Node) -> bool:
    return any(row["mean_ns"] for row in node.own)


def _family(part: str) -> str:
    """Keras gives the first of a kind no number, so dense, dense_1 and dense_2 are one family."""
    return _LAST_NUMBER.sub("", _NUMBER.sub("*", part))


def _together(children: Iterable[tuple[str, _Node]], least_repeats: int) -> dict[str, _Node]:
    """Merge the layers whose names differ only in their numbers, and likewise all that is inside them."""
    merged = {}
    for family in grouped(children, lambda pair: _family(pair[0])).values():
        parts = {part for part, _ in family}
        name = max(_NUMBER.sub("*", part) for part in parts) if len(parts) > 1 else family[0][0]
        repeats = max(least_repeats, len(family))
        inside = [pair for _, child in family for pair in child.children.items()]
        own = [operator for _, child in family for operator in child.own]
        merged[name] = _Node(own, _together(inside, repeats), repeats)
    return merged


def _totals(node: _Node, innermost: _Node) -> Row:
    """`innermost` is the end of the chain of only children that is shown as one row."""
    operators = node.operators()
    per_run_ns = sum(row.get("per_run_ns") or 0 for row in operators)
    worked_ns = sum(_call_ns(row) * _calls_per_run(row) for row in operators)
    is_known = not any(row["is_work_unknown"] for row in operators)
    work = [(row, (row["multiply_adds"] or 0) * _calls_per_run(row) * is_known) for row in operators]
    multiply_adds = sum(amount for _, amount in work)
    # An operator with no time of its own was timed in another layer, or was too quick for the clock.
    is_timed = sum(amount for row, amount in work if not row["mean_ns"]) <= _MAX_UNTIMED_PART * multiply_adds
    return {
        "operators": len(operators),
        "per_run_ns": per_run_ns,
        "share": sum(row.get("share") or 0.0 for row in operators),
        "own_share": sum(row.get("share") or 0.0 for row in innermost.own),
        "repeats": node.repeats,
        "multiply_adds": round(multiply_adds) or None,
        "gflops": gflops(multiply_adds, worked_ns) if is_timed else None,
    }


def _call_ns(row: Row) -> float:
    """Return the mean time of one call of an operator, without stalls where the row says which those are."""
    return float(row.get("typical_ns") or row["mean_ns"])


def _calls_per_run(row: Row) -> float:
    return float(row.get("calls_per_run", 0))
