"""Adds operators' times up into a tree of layers."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from sinks.analysis.identity import Models
from sinks.analysis.layers.facts import Facts, facts_of, gflops
from sinks.arrow.catalog import Catalog, Row
from sinks.layer_names import NO_LAYER

_TEXT, _INT, _FLOAT = pa.string(), pa.int64(), pa.float64()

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
_Operator = tuple[Row, Facts]


@dataclass
class _Node:
    own: list[_Operator] = field(default_factory=list)
    children: dict[str, _Node] = field(default_factory=dict)
    repeats: int = 1

    def operators(self) -> list[_Operator]:
        return self.own + [operator for child in self.children.values() for operator in child.operators()]


def layer_rows(operator_rows: Iterable[Row], catalog: Catalog, models: Models) -> list[Row]:
    """Return each section's tree, with a parent before its children, and those in the order of the run.

    The rows whose `repeats` is 1 are the tree. The others count its time again, for repeated layers together.
    """
    sections: dict[int, list[_Operator]] = defaultdict(list)
    for row, facts in facts_of(operator_rows, catalog, models):
        sections[row.get("section", 0)].append((row, facts))
    return [
        {"section": section, **row}
        for section, operators in sections.items()
        for row in _rows_below(_tree(operators), None, 0)
    ]


def _tree(operators: list[_Operator]) -> _Node:
    is_package = len({row["model"] for row, _ in operators}) > 1
    paths: list[_Path] = []
    for row, facts in operators:
        parts = [facts.separator + part for part in facts.layer] or [f"/{NO_LAYER}", f"/{row['type']}"]
        paths.append((f"/model {row['model']}",) * is_package + tuple(parts))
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
    return any(row["mean_ns"] for row, _ in node.own)


def _family(part: str) -> str:
    """Keras gives the first of a kind no number, so dense, dense_1 and dense_2 are one family."""
    return _LAST_NUMBER.sub("", _NUMBER.sub("*", part))


def _together(children: Iterable[tuple[str, _Node]], least_repeats: int) -> dict[str, _Node]:
    """Merge the layers whose names differ only in their numbers, and likewise all that is inside them."""
    families: dict[str, list[tuple[str, _Node]]] = defaultdict(list)
    for part, child in children:
        families[_family(part)].append((part, child))
    merged = {}
    for family in families.values():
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
    per_run_ns = sum(row.get("per_run_ns") or 0 for row, _ in operators)
    is_known = not any(facts.is_work_unknown for _, facts in operators)
    work = [(row, (facts.multiply_adds or 0) * _calls_per_run(row) * is_known) for row, facts in operators]
    multiply_adds = sum(amount for _, amount in work)
    # An operator with no time of its own was timed in another layer, or was too quick for the clock.
    is_timed = sum(amount for row, amount in work if not row["mean_ns"]) <= _MAX_UNTIMED_PART * multiply_adds
    return {
        "operators": len(operators),
        "per_run_ns": per_run_ns,
        "share": sum(row.get("share") or 0.0 for row, _ in operators),
        "own_share": sum(row.get("share") or 0.0 for row, _ in innermost.own),
        "repeats": node.repeats,
        "multiply_adds": round(multiply_adds) or None,
        "gflops": gflops(multiply_adds, per_run_ns) if is_timed else None,
    }


def _calls_per_run(row: Row) -> float:
    return float((row.get("per_run_ns") or 0) / row["mean_ns"]) if row["mean_ns"] else 1.0
