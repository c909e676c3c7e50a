"""Charts as SVG text, drawn here so that the page needs no chart library."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import altair as alt
import numpy as np
import pyarrow as pa
import vl_convert

from sinks.analysis.histogram import Histogram
from sinks.analysis.report.bins import TimeBins
from sinks.analysis.report.study import Timeline
from sinks.analysis.report.units import unit_for
from sinks.arrow.catalog import Row
from sinks.text import printable

_ACCENT, _MUTED, _RULE = "#1f6f8b", "#66717c", "#e6e9ec"
_DISTRIBUTION_BARS = 48
_LANE_PX = 20
_MAX_LANES = 14


def latency_over_time(bins: TimeBins) -> str:
    name, unit_ns = unit_for(bins.highs.max())
    return _svg(_over_time(bins, f"latency ({name})", unit_ns), 640, 200)


def counter_over_time(bins: TimeBins, units: str) -> str:
    return _svg(_over_time(bins, printable(units), 1), 330, 150)


def distribution(latency: Histogram) -> str:
    """Draw latencies on a logarithmic axis, so that one stall does not squeeze the rest into one bar."""
    name, unit_ns = unit_for(latency.quantile_ns(0.5))
    values = np.maximum(latency.sums_ns / latency.counts, 1) / unit_ns
    edges = np.geomspace(values.min() * 0.97, values.max() * 1.03, _DISTRIBUTION_BARS + 1)
    counts, _ = np.histogram(values, edges, weights=latency.counts)
    rows = _rows(low=edges[:-1], high=edges[1:], runs=counts)
    ticks = sorted({float(f"{tick:.2g}") for tick in np.geomspace(edges[2], edges[-3], 5)})
    x = alt.X("low:Q", title=f"latency ({name}, log scale)").scale(type="log", nice=False)
    bars = _chart(rows).mark_rect(color=_ACCENT)
    y = alt.Y("runs:Q").axis(tickMinStep=1)
    chart = bars.encode(x.axis(values=ticks, format=",~f", grid=False), y, x2="high", y2=alt.datum(0))
    return _svg(chart, 380, 200)


def timeline(run: Timeline, end_ns: int) -> str:
    """Draw a run with a lane per operator type. Types beyond `_MAX_LANES` share one more lane."""
    name, unit_ns = unit_for(end_ns)
    lanes = list(dict.fromkeys(span["tag"] for span in run.spans))[:_MAX_LANES]
    rows = [
        {"lane": printable(span["tag"]) if span["tag"] in lanes else "others"}
        | {"start": span["start_ns"] / unit_ns, "end": (span["start_ns"] + span["duration_ns"]) / unit_ns}
        for span in run.spans
    ]
    x = alt.X("start:Q", title=f"time in the run ({name})").scale(domain=[0, end_ns / unit_ns], nice=False)
    y = alt.Y("lane:N", title=None, sort=None).scale(paddingInner=0.3).axis(labelLimit=170)
    bars = _chart(rows).mark_rect(color=_ACCENT, fillOpacity=0.7, stroke=_ACCENT, strokeWidth=0.6)
    return _svg(bars.encode(x, y, x2="end"), 1040, 44 + _LANE_PX * len({row["lane"] for row in rows}))


def _over_time(bins: TimeBins, title: str, divisor: int) -> Any:
    """Draw each bin's mean as a dot, on a line from its lowest value to its highest."""
    starts_s = (bins.starts_ns - bins.starts_ns[0]) / 1e9
    name, unit_s = next((n, s) for n, s in (("hours", 3600), ("minutes", 60), ("seconds", 1))
                        if starts_s[-1] > 3 * s or s == 1)  # fmt: skip
    began = datetime.fromtimestamp(bins.starts_ns[0] / 1e9, UTC)
    means = bins.sums / bins.counts
    rows = _rows(
        time=starts_s / unit_s, mean=means / divisor, low=bins.lows / divisor, high=bins.highs / divisor
    )
    x = alt.X("time:Q", title=f"{name} since {began:%Y-%m-%d %H:%M:%S} UTC").scale(nice=False)
    base = _chart(rows).encode(x.axis(grid=False))
    y = alt.Y("low:Q", title=title).axis(format="~s" if bins.highs.max() / divisor >= 10_000 else ",~f")
    spread = base.mark_rule(color=_ACCENT, opacity=0.25, strokeWidth=2).encode(y, y2="high")
    return spread + base.mark_circle(color=_ACCENT, size=12, opacity=1).encode(alt.Y("mean:Q", title=title))


def _rows(**columns: Any) -> list[Row]:
    return [dict(zip(columns, map(float, row), strict=True)) for row in zip(*columns.values(), strict=True)]


def _chart(rows: Sequence[Row]) -> Any:
    return alt.Chart(pa.Table.from_pylist(rows))


def _svg(chart: Any, width_px: int, height_px: int) -> str:
    axis = {"labelColor": _MUTED, "titleColor": _MUTED, "titleFontWeight": "normal", "gridColor": _RULE}
    axis_layout = {"domain": False, "ticks": False, "labelPadding": 6, "labelFontSize": 11, "tickCount": 5}
    config = {"font": "Helvetica, Arial, sans-serif", "axis": axis | axis_layout, "view": {"stroke": None}}
    size = {"width": width_px, "height": height_px, "autosize": {"type": "fit", "contains": "padding"}}
    spec = chart.to_dict(validate=False) | size | {"config": config | {"aria": False}}
    return vl_convert.vegalite_to_svg(spec)
