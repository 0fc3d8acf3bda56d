"""guard verify: whether a run's files are still the ones that it recorded."""

from collections import Counter
from functools import partial
from pathlib import Path

import click

from guard.cli.common import json_option, print_json, run_argument, runs_dir_option, say
from guard.cli.layout import Cell, emit, styled, table
from guard.cli.progress import progress_bar
from guard.cli.wording import place
from guard.core.text import plural
from guard.runs.folder import RunFolder
from guard.runs.lookup import find_run
from guard.runs.records import LIVE_STATES
from guard.supervisor.recovery import current_manifest
from guard.workflows import verify as workflow
from guard.workflows.verify import FileCheck


@click.command()
@run_argument
@json_option
@runs_dir_option
def verify(reference: str | None, as_json: bool, runs_dir: Path) -> None:
    """Check a run's files against the hashes in its manifest.

    RUN is an id, a unique prefix, a name or a folder. Left out, it is the newest run. Exits 1 if a
    file has changed, is missing or cannot be read.

    \b
    Example:
      guard verify baseline && cp out/final.pt /mnt/release/
    """
    run = find_run(runs_dir, reference)
    manifest = current_manifest(run)
    with progress_bar() as report:
        checks = workflow.verify(run, manifest, partial(report, "Verifying"))
    ok = all(check.outcome == "matches" for check in checks)
    if as_json:
        print_json({"run_id": run.id, "ok": ok, "files": checks})
    else:
        rows = [_row(run, check) for check in checks if check.outcome != "matches" or check.torn]
        emit([*table(rows), _verdict(run, checks, has_checkpoints=bool(manifest.artifact_hashes))])
    if not ok:
        if manifest.state in LIVE_STATES:
            say("the run is still live, so it may have just replaced or pruned these itself")
        raise click.exceptions.Exit(1)


def _row(run: RunFolder, check: FileCheck) -> list[Cell]:
    path = place(run.resolve(check.path))
    if check.outcome == "matches":
        return [Cell("torn", "yellow"), Cell(f"{path} (unchanged, but it was never whole)")]
    return [
        Cell(check.outcome, "red"),
        Cell(f"{path} ({check.problem})" if check.problem else path),
    ]


def _verdict(run: RunFolder, checks: list[FileCheck], *, has_checkpoints: bool) -> str:
    faults = Counter(check.outcome for check in checks if check.outcome != "matches")
    files = plural(len(checks), "file")
    if faults:
        counts = ", ".join(f"{count:,} {outcome}" for outcome, count in faults.items())
        verdict = styled(f"of {files}, {counts}", "red")
    elif has_checkpoints:
        verdict = styled(f"{files} unchanged", "green")
    elif checks:
        verdict = f"no checkpoints to check; {plural(len(checks), 'other file')} unchanged"
    else:
        verdict = "nothing to check: it records no files"
    return f"{styled(run.id, 'bold')}  {verdict}"
