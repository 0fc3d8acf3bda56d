"""A comparison in words: what differs, and then the verdict."""

import json
import re
from itertools import groupby, zip_longest
from pathlib import Path

from guard.core.text import plural
from guard.verify.findings import CheckpointComparison, Comparison, Difference, TensorDifference
from guard.views.text import Cell, clipped, indented, styled, table
from guard.views.wording import place

_MAX_ROWS = 12  # of any one list; the JSON has the rest
_MAX_TENSORS = 5
_VALUE_CELLS = 40
_FIELD_CHARACTERS = 56
_OUTCOMES = {
    "identical_bytes": Cell("identical bytes", "green"),
    "identical_tensors": Cell("identical tensors", "green"),
    "different": Cell("different", "red"),
    "undecided": Cell("only by hash", "yellow"),
}
_AGREEMENTS = {
    "identical_bytes": "identical in bytes",
    "identical_tensors": "identical in tensors, though the bytes differ",
    "identical_metrics": "identical in final metrics; neither has a checkpoint",
}


def comparison_lines(found: Comparison) -> list[str]:
    first = found.first_difference
    changed = (c for c in reversed(found.checkpoints) if c.values)
    detailed = first or next(changed, None)
    return [
        f"{styled(found.a, 'bold')} → {styled(found.b, 'bold')}",
        *_section("Inputs", _difference_rows(found.inputs)),
        *_section("Final metrics", _difference_rows(found.metrics)),
        *_section("Checkpoints", _checkpoint_rows(found)),
        *(_details(detailed) if detailed else []),
        *indented(styled(f"Note: {note}", "yellow") for note in found.notes),
        *(styled(line, "green" if found.ok else "red") for line in _verdict(found)),
    ]


def _section(title: str, rows: list[list[Cell]]) -> list[str]:
    return indented([styled(title, "dim"), *indented(table(rows))]) if rows else []


def _shortened(rows: list[list[Cell]], total: int, most: int = _MAX_ROWS) -> list[list[Cell]]:
    if total <= most:
        return rows
    return [*rows[:most], [Cell(f"and {total - most:,} more", "dim"), Cell("")]]


def _difference_rows(differences: list[Difference], total: int = 0) -> list[list[Cell]]:
    rows = [
        [Cell(_field(d)), Cell(_change(d))]
        if d.counts
        else [Cell(_field(d), "dim"), Cell(f"{_change(d)} (not counted)", "dim")]
        for d in sorted(differences, key=lambda d: not d.counts)
    ]
    return _shortened(rows, total or len(rows))


def _field(difference: Difference) -> str:
    """A long name loses its middle, which says the least."""
    name, half = difference.field, _FIELD_CHARACTERS // 2
    return name if len(name) <= _FIELD_CHARACTERS else f"{name[: half - 1]}…{name[-half:]}"


def _change(difference: Difference) -> str:
    a, b = _value(difference.a), _value(difference.b)
    if max(len(a), len(b)) > _VALUE_CELLS:  # show the part that differs
        alike = next((i for i, (x, y) in enumerate(zip_longest(a, b)) if x != y), 0)
        start = max(0, alike - _VALUE_CELLS // 4)
        a, b = (clipped("…" * bool(start) + text[start:], _VALUE_CELLS) for text in (a, b))
    return f"{a} → {b}"


def _value(value: object) -> str:
    if isinstance(value, str):
        return value[:12] if re.fullmatch(r"[0-9a-f]{40,64}", value) else value
    return "(none)" if value is None else json.dumps(value, ensure_ascii=False)


def _where(found: CheckpointComparison) -> str:
    return Path(found.a).name if found.step is None else f"step {found.step}"


def _checkpoint_rows(found: Comparison) -> list[list[Cell]]:
    """Neighbours with the same outcome share a row."""
    rows = []
    for (outcome, why), alike in groupby(found.checkpoints, lambda c: (c.outcome, c.hash_only)):
        group = list(alike)
        parts = [[group[0]], group[1:]] if group[0] is found.first_difference else [group]
        for part in filter(None, parts):
            where = " to ".join(dict.fromkeys(map(_where, (part[0], part[-1]))))
            where += f" ({len(part):,})" * (len(part) > 1)
            detail = f"the bytes differ, and {why}" if why else _extent(part)
            rows.append([Cell(where), _OUTCOMES[outcome], Cell(detail)])
    for side, label in (("a", found.a), ("b", found.b)):
        alone = [u for u in found.unpaired if u.side == side]
        names = [place(Path(u.path)) if u.step is None else f"step {u.step}" for u in alone]
        if names:
            where = ", ".join(names) if len(names) < 4 else f"{names[0]} … {names[-1]}"
            rows.append([Cell(where), Cell("not compared", "yellow"), Cell(f"only in {label}")])
    return rows


def _extent(group: list[CheckpointComparison]) -> str:
    last = group[-1]
    if not last.tensors_differing:
        return ""
    count = f"{last.tensors_differing:,} of {plural(last.tensors_compared, 'tensor')}"
    return count + " by the last" * (len(group) > 1)


def _details(found: CheckpointComparison) -> list[str]:
    rows = [[Cell(_tensor_name(tensor)), Cell(_how(tensor))] for tensor in found.tensors]
    rows = _shortened(rows, found.tensors_differing, _MAX_TENSORS)
    rows += _difference_rows(found.values, found.values_differing)
    return _section(f"At {_where(found)}", rows)


def _tensor_name(tensor: TensorDifference) -> str:
    return f"{tensor.name} in {tensor.file}" if tensor.file else tensor.name


def _how(tensor: TensorDifference) -> str:
    if tensor.problem:
        return tensor.problem
    parts = [f"{tensor.differing_elements:,} of {plural(tensor.elements or 0, 'element')}"]
    if tensor.max_abs_difference is not None:
        parts.append(f"by up to {tensor.max_abs_difference:.3g}")
    if tensor.non_finite_elements:
        parts.append(f"{tensor.non_finite_elements:,} of them NaN or infinite")
    return ", ".join(parts)


def _verdict(found: Comparison) -> list[str]:
    lines = [_headline(found)]
    earlier = found.checkpoints
    if found.first_difference:
        earlier = earlier[: earlier.index(found.first_difference)]
    if unknown := [_where(c) for c in earlier if c.outcome == "undecided"]:
        lines.append(f"Compared only by hash, which differs: {_some(unknown)}.")
    if parting := found.first_metric_difference:
        values = f"{_value(parting.a)} → {_value(parting.b)}"
        lines.append(f"The metrics first differ at step {parting.step}: {parting.name} {values}.")
    for kind, differences in (("Inputs", found.inputs), ("Final metrics", found.metrics)):
        if names := [d.field for d in differences if d.counts]:
            lines.append(f"{kind} that differ: {_some(names)}. See --ignore.")
    return lines


def _headline(found: Comparison) -> str:
    if found.verdict in _AGREEMENTS:
        agreement = _AGREEMENTS[found.verdict]
        return f"{'They are' if found.ok else 'They do not agree, though'} {agreement}."
    if found.verdict == "nothing_to_compare":
        return "Nothing to compare: they have no checkpoint or final metric in common."
    if found.verdict == "undecided":
        return "Undecided: they do not end with checkpoints whose tensors can be compared."
    first = found.first_difference
    if first is None:
        return "They differ in their final metrics, and have no checkpoint in common."
    if first.tensors:
        what = f"tensor {_tensor_name(first.tensors[0])}: {_how(first.tensors[0])}"
    elif first.hash_only:
        what = "by hash alone"
    else:
        what = f"{first.values[0].field}: {_change(first.values[0])}"
    return f"They first differ at {_where(first)}, {what}."


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_ROWS:,} more" * (len(names) > _MAX_ROWS)
    return ", ".join(names[:_MAX_ROWS]) + more
