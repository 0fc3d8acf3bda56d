"""Charts as static/chart.js takes them."""

from collections.abc import Iterable

import msgspec
import numpy as np

from guard.core.text import printable
from guard.web.charts import Chart, Line
from guard.web.curves import Floats

_DIGITS = 7  # all that a float32 has; more would double what is sent


def charts_json(charts: Iterable[Chart]) -> bytes:
    """NaN becomes null."""
    return msgspec.json.encode(list(map(_chart, charts)))


def _chart(chart: Chart) -> dict[str, object]:
    return {
        "title": printable(chart.title),
        "axis": chart.axis,
        "unit": chart.unit,
        "limit": chart.limit,
        "x": chart.x.round(3).tolist(),
        "width": chart.width,
        "lines": list(map(_line, chart.lines)),
        "marks": [(kind, float(start), float(end)) for kind, start, end in chart.marks],
        "notes": list(map(printable, chart.notes)),
    }


def _line(line: Line) -> dict[str, object]:
    subject, values = line
    has_band = bool(np.any(values.high > values.low))
    return {
        "label": printable(subject.label),
        "colour": subject.colour,
        "kind": subject.kind,
        "values": _rounded(values.middle),
        "low": _rounded(values.low) if has_band else None,
        "high": _rounded(values.high) if has_band else None,
        "counts": None if values.counts is None else values.counts.astype(int).tolist(),
        "gaps": np.flatnonzero(values.is_point & np.isnan(values.middle)).tolist(),
    }


def _rounded(values: Floats) -> list[float]:
    decimals = _DIGITS - 1 - np.floor(np.log10(np.fmax(np.abs(values), 1e-100)))
    scale = 10.0 ** np.maximum(decimals, 0)
    return list((np.round(values * scale) / scale).tolist())
