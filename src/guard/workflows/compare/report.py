"""Verifying: each run against its own record, and then against the first."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from guard import __version__
from guard.core import clock
from guard.core.errors import UsageError
from guard.core.project import real_path
from guard.runs.folder import RunFolder
from guard.workflows.compare.comparison import check_fields, compare
from guard.workflows.compare.fields import Fields
from guard.workflows.compare.findings import Checked, Report
from guard.workflows.compare.plain import of_record
from guard.workflows.compare.runs import of_run
from guard.workflows.compare.subjects import Subject
from guard.workflows.selection import OnProgress
from guard.workflows.verify import FileCheck, check_files, verify


def verify_runs(runs: Sequence[RunFolder], fields: Fields, on_progress: OnProgress) -> Report:
    _refuse_repeats([run.path for run in runs])
    subjects = [of_run(run) for run in runs]
    check_fields(fields, subjects)
    checked = []
    for run, subject in zip(runs, subjects, strict=True):
        assert subject.manifest
        files = verify(run, subject.manifest, partial(on_progress, f"Verifying {run.id}"))
        checked.append(_checked(subject, run.path, run.manifest_file, files))
    return _report(subjects, checked, fields, on_progress)


def verify_folders(
    folders: Sequence[Path], record: str, fields: Fields, on_progress: OnProgress
) -> Report:
    if Path(record).is_absolute():
        raise UsageError("--record takes the name that the record has in each folder, not a path")
    _refuse_repeats([real_path(folder) for folder in folders])
    records = [of_record(folder, record) for folder in folders]
    subjects = [subject for subject, _ in records]
    check_fields(fields, subjects)
    checked = []
    for folder, (subject, hashes) in zip(map(Path.absolute, folders), records, strict=True):
        files = check_files(folder, hashes, partial(on_progress, f"Verifying {subject.label}"))
        checked.append(_checked(subject, folder, folder / record, files))
    return _report(subjects, checked, fields, on_progress)


def _refuse_repeats(paths: list[Path]) -> None:
    if repeated := next((path for path in paths if paths.count(path) > 1), None):
        raise UsageError(f"{repeated.name} is named twice, and agreeing with itself proves nothing")


def _checked(subject: Subject, folder: Path, record: Path, files: list[FileCheck]) -> Checked:
    subject.hashes_now.update({folder / file.path: file.sha256 for file in files})
    return Checked(
        run_id=subject.label,
        folder=str(folder),
        manifest=str(record),
        manifest_sha256=hashlib.sha256(record.read_bytes()).hexdigest(),
        ok=all(file.outcome == "matches" for file in files),
        files=files,
    )


def _report(
    subjects: list[Subject], checked: list[Checked], fields: Fields, on_progress: OnProgress
) -> Report:
    comparisons = [compare(subjects[0], other, fields, on_progress) for other in subjects[1:]]
    return Report(
        guard_version=__version__,
        created_at=clock.stamp(),
        ok=all(run.ok for run in checked) and all(comparison.ok for comparison in comparisons),
        match=fields.match,
        ignore=fields.ignore,
        runs=checked,
        comparisons=comparisons,
    )
