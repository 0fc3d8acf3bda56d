"""Making a run's folder."""

import os
import re
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from guard.core.errors import GuardError
from guard.runs.folder import RunFolder
from guard.runs.lookup import RUNS_DIR_NAME


class IdTakenError(GuardError):
    """By another guard just now, or by something that is no run."""


def create_run(runs_dir: Path, name: str, commit: str | None, undo: ExitStack) -> RunFolder:
    """Claim a new id by `mkdir`, so that runs started together differ.

    Unwinding `undo` removes the run again, and the runs folder if nothing else is in it.
    """
    start = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
    run_id = f"{start}__{slug(name)}__{commit[:7] if commit else 'nogit'}"
    make_runs_dir(runs_dir)
    for number in count(1):
        run = RunFolder(runs_dir / (run_id if number == 1 else f"{run_id}-{number}"))
        with suppress(FileExistsError):
            run.path.mkdir()
            break
    undo.callback(_discard, run)
    furnish(run)
    return run


def slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "run"


def create_named_run(runs_dir: Path, run_id: str, undo: ExitStack) -> RunFolder:
    """As `create_run`, under an id that the user chose."""
    run = RunFolder(runs_dir / run_id)
    make_runs_dir(runs_dir)
    try:
        run.path.mkdir()
    except FileExistsError:
        raise IdTakenError(f"{run.path} is there already; choose another --run-id") from None
    undo.callback(_discard, run)
    furnish(run)
    return run


def _discard(run: RunFolder) -> None:
    import shutil

    shutil.rmtree(run.path, ignore_errors=True)
    with suppress(OSError):
        if run.runs_dir.name == RUNS_DIR_NAME and os.listdir(run.runs_dir) == [".gitignore"]:
            (run.runs_dir / ".gitignore").unlink()
            run.runs_dir.rmdir()


def furnish(run: RunFolder) -> None:
    """Make whichever of the run's folders are missing, and hide them from git."""
    run.output_dir.mkdir(parents=True, exist_ok=True)
    run.inputs_dir.mkdir(exist_ok=True)
    # --runs-dir may name a folder with the user's own files, which git must go on seeing.
    (run.path / ".gitignore").write_text("*\n")
    make_runs_dir(run.runs_dir)


def make_runs_dir(runs_dir: Path) -> None:
    runs_dir.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), open(runs_dir / ".gitignore", "x") as ignore:
        ignore.write("/.gitignore\n/.store/\n/latest\n")


def mark_latest(run: RunFolder) -> None:
    draft = run.path / ".latest"
    with suppress(OSError):  # some filesystems have no links, and lookup does without
        os.symlink(run.id, draft)
        os.replace(draft, run.runs_dir / "latest")
