"""The output of `guard verify`, `replay`, `diff` and `which`."""

import json
import re
from collections import Counter
from itertools import groupby, zip_longest
from pathlib import Path

from guard.core.paths import shown
from guard.core.text import plural
from guard.verify.findings import (
    CheckpointComparison,
    Comparison,
    Difference,
    TensorDifference,
    VerifiedRun,
    VerifyReport,
)
from guard.verify.hashes import FileCheck
from guard.verify.which import FileOrigin
from guard.views.text import Cell, clipped, indented, section, styled, table
from guard.views.wording import (
    NAN_WEIGHTS,
    OWNER_GUESSED,
    OWNER_UNKNOWN,
    ago,
    epoch_label,
    step_label,
)

_MAX_ROWS = 12  # of any one list; the JSON has the rest
_MAX_TENSORS = 5
_VALUE_CELLS = 40
_FIELD_CHARACTERS = 56
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan", "d": "bold"}
_OUTCOMES = {
    "identical_bytes": Cell("identical bytes", "green"),
    "identical_tensors": Cell("identical tensors", "green"),
    "different": Cell("different", "red"),
    "undecided": Cell("only by hash", "yellow"),
}
_AGREEMENTS = {  # the verdict in words: if all else agrees too, and if it does not
    "identical_bytes": ("They are identical in bytes.", "Their checkpoints are identical."),
    "identical_tensors": (
        "They are identical in tensors, though the bytes differ.",
        "Their checkpoints hold identical tensors, in different bytes.",
    ),
    "identical_metrics": (
        "They are identical in final metrics; neither has a checkpoint.",
        "The final metrics that both have are identical; neither has a checkpoint.",
    ),
}


def verify_lines(report: VerifyReport) -> list[str]:
    """Each run's files against its record, then each comparison, then the check of resuming."""
    lines = [line for checked in report.runs for line in _file_lines(checked)]
    for comparison in report.comparisons:
        lines += ["", *_comparison_lines(comparison)]
    runs_agree = report.comparisons and all(comparison.ok for comparison in report.comparisons)
    if runs_agree and not all(run.ok for run in report.runs):
        lines.append(styled("But the files are not all as they were recorded.", "red"))
    return [*lines, *_resume_lines(report)]


def diff_lines(comparison: Comparison) -> list[str]:
    """The comparison, then the diff of the two runs' code."""
    patch = (comparison.code_diff or "").removesuffix("\n").split("\n")
    code = [styled(line.expandtabs(), _DIFF_STYLES.get(line[0])) for line in patch if line]
    return [*_comparison_lines(comparison), *section("Code", code)]


def which_lines(origins: list[FileOrigin]) -> list[str]:
    return table([_origin_row(origin) for origin in origins])


def _origin_row(origin: FileOrigin) -> list[Cell]:
    caveats = [
        "torn" if origin.state == "torn" else None,
        NAN_WEIGHTS if origin.finite is False else None,
        None if origin.owner_known else OWNER_UNKNOWN,
        OWNER_GUESSED if origin.owner_guessed else None,
        "pruned" if origin.pruned else None,
    ]
    return [
        Cell(origin.run_id, "bold"),
        Cell(step_label(origin.step) or epoch_label(origin.epoch)),
        Cell(shown(origin.path)),
        Cell(ago(origin.written_at) if origin.written_at else ""),
        Cell(", ".join(filter(None, caveats)), "yellow"),
    ]


def _resume_lines(report: VerifyReport) -> list[str]:
    if report.resume is None:
        return []
    if report.resume.unproven:
        return [styled(f"Resuming is not proven: {report.resume.unproven}.", "red")]
    step = report.resume.from_step
    what = "Interrupted and resumed" + ("" if step is None else f" from step {step}")
    if report.ok:
        return [styled(f"{what}: the script resumes exactly.", "green")]
    first = report.comparisons[0].first_difference
    if first and first.step is not None and step is not None and first.step <= step:
        return [f"{what}, but it differed by then, so the run itself does not repeat."]
    return [f"{what}. If a replay without --interrupt agrees, the resume is to blame."]


def _file_lines(checked: VerifiedRun) -> list[str]:
    faulty = [c for c in checked.files if c.outcome != "matches" or c.torn or c.nan_weights]
    rows = [_file_row(Path(checked.folder), check) for check in faulty]
    summary = _files_summary(checked.files)
    if checked.pruned:
        summary += styled(f"; {plural(checked.pruned, 'checkpoint')} pruned", "yellow")
    return [*table(rows), f"{styled(checked.run_id, 'bold')}  {summary}"]


def _file_row(folder: Path, check: FileCheck) -> list[Cell]:
    path = shown(folder / check.path)
    if check.outcome == "matches" and check.nan_weights:
        return [Cell("NaN", "yellow"), Cell(f"{path} (unchanged, but saved with {NAN_WEIGHTS})")]
    if check.outcome == "matches":
        return [Cell("torn", "yellow"), Cell(f"{path} (unchanged, but it was never whole)")]
    return [
        Cell(check.outcome, "red"),
        Cell(f"{path} ({check.problem})" if check.problem else path),
    ]


def _files_summary(checks: list[FileCheck]) -> str:
    faults = Counter(check.outcome for check in checks if check.outcome != "matches")
    files = plural(len(checks), "file")
    if faults:
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in faults.items())
        return styled(f"of {files}, {counts}", "red")
    if any(check.artifact for check in checks):
        return styled(f"{files} unchanged", "green")
    if checks:
        return f"no checkpoints to check; {plural(len(checks), 'other file')} unchanged"
    return "nothing to check: it records no files"


def _comparison_lines(found: Comparison) -> list[str]:
    """What differs between two runs, and then the verdict."""
    first = found.first_difference
    changed = (c for c in reversed(found.checkpoints) if c.values)
    detailed = first or next(changed, None)
    return [
        f"{styled(found.a, 'bold')} → {styled(found.b, 'bold')}",
        *_subsection("Inputs", _difference_rows(found.inputs)),
        *_subsection("Final metrics", _difference_rows(found.metrics)),
        *_subsection("Checkpoints", _checkpoint_rows(found)),
        *(_details(detailed) if detailed else []),
        *indented(styled(f"Note: {note}", "yellow") for note in found.notes),
        *(styled(line, "green" if found.ok else "red") for line in _verdict_lines(found)),
    ]


def _subsection(title: str, rows: list[list[Cell]]) -> list[str]:
    return indented([styled(title, "dim"), *indented(table(rows))]) if rows else []


def _shortened(rows: list[list[Cell]], total: int, most: int = _MAX_ROWS) -> list[list[Cell]]:
    """At most `most` of the `total` rows, and a row that counts the rest."""
    if total <= most:
        return rows
    return [*rows[:most], [Cell(f"and {total - most:,} more", "dim"), Cell("")]]


def _difference_rows(differences: list[Difference], total: int = 0) -> list[list[Cell]]:
    rows = [
        [Cell(_field_name(d)), Cell(_change(d))]
        if d.counts
        else [Cell(_field_name(d), "dim"), Cell(f"{_change(d)} (not counted)", "dim")]
        for d in sorted(differences, key=lambda d: not d.counts)
    ]
    return _shortened(rows, total or len(rows))


def _field_name(difference: Difference) -> str:
    """The field's name. A long one is cut in the middle, which says the least."""
    name, half = difference.field, _FIELD_CHARACTERS // 2
    return name if len(name) <= _FIELD_CHARACTERS else f"{name[: half - 1]}…{name[-half:]}"


def _change(difference: Difference) -> str:
    """ "old → new". Long values are cut around their first difference."""
    a, b = _value(difference.a), _value(difference.b)
    if max(len(a), len(b)) > _VALUE_CELLS:  # show the part that differs
        alike = next((i for i, (x, y) in enumerate(zip_longest(a, b)) if x != y), 0)
        start = max(0, alike - _VALUE_CELLS // 4)
        ellipsis = "…" if start else ""
        a, b = (clipped(ellipsis + text[start:], _VALUE_CELLS) for text in (a, b))
    return f"{a} → {b}"


def _value(value: object) -> str:
    """A value as text. A hash is cut to 12 digits."""
    if isinstance(value, str):
        return value[:12] if re.fullmatch(r"[0-9a-f]{40,64}", value) else value
    return "(none)" if value is None else json.dumps(value, ensure_ascii=False)


def _checkpoint_label(found: CheckpointComparison) -> str:
    return step_label(found.step) or Path(found.a).name


def _outcome(found: CheckpointComparison) -> Cell:
    has_no_tensors = not found.tensors_compared and not Path(found.a).is_dir()
    if found.outcome == "identical_tensors" and has_no_tensors:
        return Cell("no difference that counts", "green")
    return _OUTCOMES[found.outcome]


def _checkpoint_rows(found: Comparison) -> list[list[Cell]]:
    """The checkpoints' outcomes. Consecutive ones with the same outcome share a row."""
    rows = []
    for (outcome, why), alike in groupby(found.checkpoints, lambda c: (_outcome(c), c.hash_only)):
        group = list(alike)
        parts = [[group[0]], group[1:]] if group[0] is found.first_difference else [group]
        for part in filter(None, parts):
            where = " to ".join(dict.fromkeys(map(_checkpoint_label, (part[0], part[-1]))))
            if len(part) > 1:
                where += f" ({len(part):,})"
            detail = f"the bytes differ, and {why}" if why else _tensor_count(part)
            rows.append([Cell(where), outcome, Cell(detail)])
    for side, label in (("a", found.a), ("b", found.b)):
        unpaired = [u for u in found.unpaired if u.side == side]
        names = [step_label(u.step) or shown(u.path) for u in unpaired]
        if names:
            where = ", ".join(names) if len(names) < 4 else f"{names[0]} … {names[-1]}"
            rows.append([Cell(where), Cell("not compared", "yellow"), Cell(f"only in {label}")])
    return rows


def _tensor_count(group: list[CheckpointComparison]) -> str:
    last = group[-1]
    if not last.tensors_differing:
        return ""
    count = f"{last.tensors_differing:,} of {plural(last.tensors_compared, 'tensor')}"
    return f"{count} by the last" if len(group) > 1 else count


def _details(found: CheckpointComparison) -> list[str]:
    rows = [[Cell(_tensor_name(tensor)), Cell(_tensor_change(tensor))] for tensor in found.tensors]
    rows = _shortened(rows, found.tensors_differing, _MAX_TENSORS)
    rows += _difference_rows(found.values, found.values_differing)
    return _subsection(f"At {_checkpoint_label(found)}", rows)


def _tensor_name(tensor: TensorDifference) -> str:
    return f"{tensor.name} in {tensor.file}" if tensor.file else tensor.name


def _tensor_change(tensor: TensorDifference) -> str:
    if tensor.problem:
        return tensor.problem
    parts = [f"{tensor.differing_elements:,} of {plural(tensor.elements or 0, 'element')}"]
    if tensor.max_abs_difference is not None:
        parts.append(f"by up to {tensor.max_abs_difference:.3g}")
    if tensor.non_finite_elements:
        parts.append(f"{tensor.non_finite_elements:,} of them NaN or infinite")
    return ", ".join(parts)


def _verdict_lines(found: Comparison) -> list[str]:
    lines = [_headline(found)]
    earlier = found.checkpoints
    if found.first_difference:
        earlier = earlier[: earlier.index(found.first_difference)]
    if unknown := [_checkpoint_label(c) for c in earlier if c.outcome == "undecided"]:
        lines.append(f"Compared only by hash, which differs: {_first_names(unknown)}.")
    if metric := found.first_metric_difference:
        values = f"{_value(metric.a)} → {_value(metric.b)}"
        lines.append(f"The metrics first differ at step {metric.step}: {metric.name} {values}.")
    for kind, names in _counted_differences(found).items():
        lines.append(f"{kind} that differ: {_first_names(names)}. See --ignore.")
    return lines


def _counted_differences(found: Comparison) -> dict[str, list[str]]:
    """By kind, the fields outside the checkpoints that make the runs disagree."""
    kinds = {"Inputs": found.inputs, "Final metrics": found.metrics}
    names = {kind: [d.field for d in some if d.counts] for kind, some in kinds.items()}
    return {kind: fields for kind, fields in names.items() if fields}


def _headline(found: Comparison) -> str:
    if found.verdict in _AGREEMENTS:
        agreeing, alike = _AGREEMENTS[found.verdict]
        if found.ok:
            return agreeing
        kinds = " and ".join(kind.lower() for kind in _counted_differences(found))
        return f"They differ in their {kinds}. {alike}"
    if found.verdict == "nothing_to_compare":
        return "Nothing to compare: they have no checkpoint or final metric in common."
    if found.verdict == "undecided":
        return "Undecided: they do not end with checkpoints whose tensors can be compared."
    first = found.first_difference
    if first is None:
        return "They differ in their final metrics, and have no checkpoint in common."
    if first.tensors:
        what = f"tensor {_tensor_name(first.tensors[0])}: {_tensor_change(first.tensors[0])}"
    elif first.hash_only:
        what = "by hash alone"
    else:
        what = f"{first.values[0].field}: {_change(first.values[0])}"
    return f"They first differ at {_checkpoint_label(first)}, {what}."


def _first_names(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_ROWS:,} more" if len(names) > _MAX_ROWS else ""
    return ", ".join(names[:_MAX_ROWS]) + more
