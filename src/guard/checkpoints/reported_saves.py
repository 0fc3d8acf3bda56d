"""The saves that the agent saw a run's own trainers make, and at which step."""

import os
from collections import deque

from guard.checkpoints.grouping import CheckpointKey, DiskState
from guard.checkpoints.names import final_name
from guard.core.paths import within
from guard.runs.agent_reports import Report, ReportReader, SavedReport
from guard.runs.records import Manifest
from guard.runs.run import RunFolder

_MAX_REMEMBERED = 2000
_EARLY_NS = 50 * 10**6  # a file that was passed in open is written to once more, as it is closed
_LATE_NS = 5 * 10**9


class ReportedSaves:
    def __init__(self, run: RunFolder, manifest: Manifest) -> None:
        self._saves: deque[SavedReport] = deque(maxlen=_MAX_REMEMBERED)
        self._reader = ReportReader(run, manifest.attempts[-1].number, self._take)
        # A plain loop's steps are counted from 0 again if the script resumes by its own means.
        is_branch = manifest.parent is not None and manifest.parent.kind != "replay"
        self._counts_all = not is_branch and all(a.from_snapshot for a in manifest.attempts[1:])

    def find(self, key: CheckpointKey, on_disk: DiskState) -> SavedReport | None:
        """The report of this very version of a checkpoint, if there is one."""
        self._reader.read()
        files = {key.file_path(name): file for name, file in on_disk.files.items()}
        for save in reversed(self._saves):
            if save.at_ns >= on_disk.saved_ns - _EARLY_NS:
                own = (f for p, f in files.items() if f.inode == save.inode or _is_at(p, save.path))
                if any(-_EARLY_NS <= save.at_ns - file.modified_ns <= _LATE_NS for file in own):
                    return save
        return None

    def step_of(self, key: CheckpointKey, on_disk: DiskState) -> int | None:
        save = self.find(key, on_disk) if self._counts_all else None
        return save.step if save else None

    def _take(self, _: int, report: Report) -> None:
        if isinstance(report, SavedReport):
            self._saves.append(report)


def _is_at(file: str, saved: str) -> bool:
    """Whether a file is what was saved, is in it, or is that under its final name."""
    folder, name = os.path.split(saved)
    return within(file, saved) or within(file, f"{folder}/{final_name(name)}")
