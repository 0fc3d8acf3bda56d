"""Compares two sides and reaches a verdict: the entry points of `guard verify` and `guard diff`.

Verifying checks each run's files against its own record, and then compares each with the first.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from guard.core import __version__, clock
from guard.core.errors import UsageError
from guard.core.paths import real_path
from guard.core.progress import OnProgress
from guard.launch.selection import is_pruned
from guard.runs.run import RunFolder
from guard.verify.checkpoints import compare_checkpoints, pair_checkpoints
from guard.verify.differences import (
    compare_inputs,
    final_metric_differences,
    first_metric_difference,
    shares_results,
)
from guard.verify.fields import FieldFilter
from guard.verify.findings import (
    CheckpointComparison,
    Comparison,
    UnpairedCheckpoint,
    Verdict,
    VerifiedRun,
    VerifyReport,
)
from guard.verify.hashes import FileCheck, check_files, check_run_files
from guard.verify.plain_folders import read_plain_folder
from guard.verify.sides import Side, last_checkpoint_of, side_named, side_of_run

_AGREEING_VERDICTS = ("identical_bytes", "identical_tensors", "identical_metrics")


def check_fields(fields: FieldFilter, sides: list[Side]) -> None:
    """Raise UsageError for a `--match` or `--ignore` pattern that fits none of the sides."""
    names = [name for side in sides for name in side.inputs | side.metrics]
    fields.check(names, [root for side in sides for root in side.fields])


def compare(
    a: Side, b: Side, fields: FieldFilter, on_progress: OnProgress, *, with_diff: bool = False
) -> Comparison:
    """Compare inputs, checkpoints and final metrics. `with_diff` adds the diff of the code."""
    inputs = compare_inputs(a, b, fields, with_diff=with_diff)
    pairs, unpaired = pair_checkpoints(a.checkpoints, b.checkpoints)
    if a.is_single and b.is_single:
        pairs, unpaired = list(zip(a.checkpoints, b.checkpoints, strict=False)), []
    checkpoints = [compare_checkpoints((a, x), (b, y), fields, on_progress) for x, y in pairs]
    metrics = final_metric_differences(a, b, fields)
    if any(metric.counts and None not in (metric.a, metric.b) for metric in metrics):
        verdict = _verdict(checkpoints, unpaired, by_metrics="different")
    else:
        agree = shares_results(a, b, fields)
        verdict = _verdict(
            checkpoints, unpaired, "identical_metrics" if agree else "nothing_to_compare"
        )
    if verdict in _AGREEING_VERDICTS and (a.last_is_unusable or b.last_is_unusable):
        verdict = "undecided"
    ok = verdict in _AGREEING_VERDICTS and not any(d.counts for d in inputs.differences + metrics)
    return Comparison(
        a=a.label,
        b=b.label,
        ok=ok,
        verdict=verdict,
        first_difference=next((c for c in checkpoints if c.outcome == "different"), None),
        first_metric_difference=None
        if ok or a.is_single
        else first_metric_difference(a, b, fields),
        inputs=inputs.differences,
        metrics=metrics,
        checkpoints=checkpoints,
        unpaired=unpaired,
        notes=list(dict.fromkeys(a.notes + b.notes + inputs.notes)),
        code_diff=inputs.code_diff,
    )


def _verdict(
    checkpoints: list[CheckpointComparison], unpaired: list[UnpairedCheckpoint], by_metrics: Verdict
) -> Verdict:
    """The verdict on the checkpoints, or `by_metrics` if no pair of them was compared."""
    outcomes = {checkpoint.outcome for checkpoint in checkpoints}
    if "different" in outcomes:
        return "different"
    if not checkpoints:
        return "undecided" if unpaired and by_metrics == "identical_metrics" else by_metrics
    # An undecided step is excused if the last step agrees.
    last_step = max((c.step for c in checkpoints if c.step is not None), default=None)
    at_the_end = (c.outcome for c in checkpoints if c.step in (None, last_step))
    if "undecided" in at_the_end or any(checkpoint.last for checkpoint in unpaired):
        return "undecided"
    return "identical_bytes" if outcomes == {"identical_bytes"} else "identical_tensors"


def diff_named(
    runs_dir: Path, first: str, second: str, fields: FieldFilter, on_progress: OnProgress
) -> Comparison:
    """Compare two runs or checkpoints, named as `guard diff` takes them, with the code diff."""
    a, b = (side_named(runs_dir, name, on_progress) for name in (first, second))
    if a.is_single != b.is_single:
        a, b = map(last_checkpoint_of, (a, b))
    check_fields(fields, [a, b])
    return compare(a, b, fields, on_progress, with_diff=True)


def verify_runs(
    runs: Sequence[RunFolder], fields: FieldFilter, on_progress: OnProgress
) -> VerifyReport:
    """Check each run's files, and compare each run after the first with the first."""
    _refuse_repeats([run.path for run in runs])
    sides = [side_of_run(run) for run in runs]
    check_fields(fields, sides)
    checked = []
    for run, side in zip(runs, sides, strict=True):
        assert side.manifest
        files = check_run_files(run, side.manifest, on_progress)
        checked.append(_verified_run(side, run.path, run.manifest_file, files))
        checked[-1].pruned = sum(is_pruned(run, c) for c in side.manifest.checkpoints)
    return _report(sides, checked, fields, on_progress)


def verify_folders(
    folders: Sequence[Path], record: str, fields: FieldFilter, on_progress: OnProgress
) -> VerifyReport:
    """As `verify_runs`, for folders made without guard, each with a JSON file named `record`."""
    if Path(record).is_absolute():
        raise UsageError("--record takes the name that the record has in each folder, not a path")
    _refuse_repeats([real_path(folder) for folder in folders])
    records = [read_plain_folder(folder, record) for folder in folders]
    sides = [side for side, _ in records]
    check_fields(fields, sides)
    checked = []
    for folder, (side, hashes) in zip(map(Path.absolute, folders), records, strict=True):
        files = check_files(folder, hashes, f"Verifying {side.label}", on_progress)
        checked.append(_verified_run(side, folder, folder / record, files))
    return _report(sides, checked, fields, on_progress)


def _refuse_repeats(paths: list[Path]) -> None:
    if repeated := next((path for path in paths if paths.count(path) > 1), None):
        raise UsageError(f"{repeated.name} is named twice, and agreeing with itself proves nothing")


def _verified_run(side: Side, folder: Path, record: Path, files: list[FileCheck]) -> VerifiedRun:
    """Sum up a side's file checks, and cache their hashes so that no file is hashed twice."""
    side.current_hashes.update({folder / file.path: file.sha256 for file in files})
    return VerifiedRun(
        run_id=side.label,
        folder=str(folder),
        manifest=str(record),
        manifest_sha256=hashlib.sha256(record.read_bytes()).hexdigest(),
        ok=all(file.outcome == "matches" for file in files),
        files=files,
    )


def _report(
    sides: list[Side], checked: list[VerifiedRun], fields: FieldFilter, on_progress: OnProgress
) -> VerifyReport:
    comparisons = [compare(sides[0], other, fields, on_progress) for other in sides[1:]]
    return VerifyReport(
        guard_version=__version__,
        created_at=clock.stamp(),
        ok=all(run.ok for run in checked) and all(comparison.ok for comparison in comparisons),
        match=fields.match,
        ignore=fields.ignore,
        runs=checked,
        comparisons=comparisons,
    )
