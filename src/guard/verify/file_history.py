"""Telling, by its times, whether a file in the project was there for a run or was made by one."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Literal

from guard.checkpoints.names import is_part_of_a_save
from guard.core.birth import birth_ns
from guard.core.clock import epoch_ns
from guard.core.errors import GuardError
from guard.launch.restore import place_of
from guard.provenance.code import CONFIG_AND_TEMPLATE_SUFFIXES, is_script
from guard.runs.checkpoints import files_of, recorded_checkpoints
from guard.runs.lookup import all_runs
from guard.runs.records import Manifest
from guard.runs.run import RunFolder

Origin = Literal[
    "unchanged",  # as the run found it
    "changed",  # it was there, and has been written to since
    "output",  # this run or a later one made it
    "later",  # something else has made it since, as when data is fetched again
]


class FileHistory:
    """The origins of files, as seen from the start of one run."""

    def __init__(self, run: RunFolder, manifest: Manifest) -> None:
        self.began_ns = epoch_ns(manifest.started_at)
        self._pinned_ns = epoch_ns(manifest.pinned_at or manifest.started_at)
        self._ended_ns = epoch_ns(manifest.ended_at) if manifest.ended_at else math.inf
        checkpoints = recorded_checkpoints(run, manifest)
        self._saved = {path for c in checkpoints for path in files_of(run, c)}
        self._save_folders = {place_of(run, checkpoint) for checkpoint in checkpoints}
        self._above_saves = {folder for path in self._saved for folder in path.parents}
        self._attempts = _attempt_times(manifest)
        for other in all_runs(run.runs_dir):
            with suppress(GuardError, OSError):  # damaged, or another user's
                theirs = other.read_manifest()
                if not (theirs.parent and theirs.parent.kind == "replay"):
                    self._attempts += _attempt_times(theirs)

    def origin(self, path: Path) -> Origin:
        modified_ns = path.lstat().st_mtime_ns
        if self.is_checkpoint(path):
            return "output"
        read_ns = self._pinned_ns if is_script(str(path)) else self.began_ns
        if modified_ns < read_ns:
            return "unchanged"
        if path.parent in self._save_folders and is_part_of_a_save(str(path), []):
            return "output"
        if (made_ns := birth_ns(path) or modified_ns) < read_ns:
            return "changed"
        is_output = any(start_ns <= made_ns <= end_ns for start_ns, end_ns in self._attempts)
        return "output" if is_output else "later"

    def is_as_found(self, path: Path) -> bool:
        """Whether the file has not been touched since the run began, or since it was pinned."""
        is_source = is_script(str(path)) or path.name.endswith(CONFIG_AND_TEMPLATE_SUFFIXES)
        read_ns = self._pinned_ns if is_source else self.began_ns
        return path.exists() and path.stat().st_ctime_ns < read_ns

    def is_checkpoint(self, path: Path) -> bool:
        return path in self._saved

    def holds_checkpoints(self, folder: Path) -> bool:
        """Whether the run saved in the folder, or below it."""
        return folder in self._above_saves

    def was_written_by_run(self, path: Path) -> bool:
        return self.began_ns <= path.lstat().st_mtime_ns <= self._ended_ns


def _attempt_times(manifest: Manifest) -> list[tuple[int, float]]:
    return [
        (epoch_ns(a.started_at), epoch_ns(a.ended_at) if a.ended_at else math.inf)
        for a in manifest.attempts
    ]
