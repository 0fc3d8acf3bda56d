"""The runs that a server shows, and the key by which an address names each."""

import os
import time
from contextlib import suppress
from pathlib import Path
from zlib import crc32

from guard.core.errors import GuardError
from guard.runs.lookup import all_runs
from guard.runs.nodes import other_nodes
from guard.runs.records import LIVE_STATES
from guard.runs.register import registered
from guard.runs.run import RunFolder
from guard.views.projects import found_runs_dirs
from guard.views.run_view import RunView, view_run
from guard.views.table.summaries import Summary, UnreadableRun, oldest_first, summarize

_LISTING_S = 0.3  # a page and its charts are asked for together
_RECORD_SUFFIXES = (".json", ".jsonl", ".log", ".log.1")
_UNDER_WAY = LIVE_STATES - {"queued"}

_Version = tuple[int, int, int]


class UnknownRunError(GuardError):
    """No run that is served has this key."""


class Catalog:
    """It reads a run's manifest again only if that has changed, or the run is under way."""

    def __init__(self, runs_dir: Path, *, all_projects: bool) -> None:
        self.runs_dir, self.all_projects = runs_dir, all_projects
        self._found = sorted(found_runs_dirs(runs_dir)) if all_projects else []
        self._known: dict[tuple[str, str], tuple[_Version | None, Summary]] = {}
        self._listed: list[Summary] = []
        self._listed_at_s = float("-inf")

    def runs_dirs(self) -> list[Path]:
        others = [*registered(), *self._found] if self.all_projects else []
        return list(dict.fromkeys([self.runs_dir, *others]))

    def summaries(self) -> list[Summary]:
        """Oldest first."""
        if time.monotonic() - self._listed_at_s > _LISTING_S:
            known, self._known = self._known, {}
            for folder in self.runs_dirs():
                with suppress(OSError):  # another user's
                    for run in all_runs(folder):
                        key = str(folder), run.id
                        self._known[key] = _up_to_date(run, key[0], known.get(key))
            self._listed = oldest_first(summary for _, summary in self._known.values())
            self._listed_at_s = time.monotonic()
        return self._listed

    def key(self, runs_dir: Path | str | None, run_id: str) -> str:
        """Its id, which is unique only within a project."""
        if not self.all_projects:
            return run_id
        return f"{run_id}~{crc32(os.fsencode(runs_dir or '')):08x}"

    def path_of(self, run: RunFolder) -> str | None:
        """That of the run's page, if it is served."""
        is_served = self.all_projects or run.runs_dir == self.runs_dir
        return f"/runs/{self.key(run.runs_dir, run.id)}" if is_served else None

    def find(self, key: str) -> RunFolder:
        """Only a key that a listing has leads to a folder. Raises UnknownRunError."""
        for folder in self.runs_dirs():
            with suppress(OSError):
                for run in all_runs(folder):
                    if key.startswith(run.id) and self.key(folder, run.id) == key:
                        return run
        raise UnknownRunError(f"there is no run {key}; it may have been removed")


def read_only_view(run: RunFolder) -> RunView:
    """Raises GuardError if the run is damaged, or one of its records is a link."""
    if problem := _why_not_read(run):
        raise GuardError(problem)
    return view_run(run, read_only=True)


def _up_to_date(
    run: RunFolder, runs_dir: str, known: tuple[_Version | None, Summary] | None
) -> tuple[_Version | None, Summary]:
    version = None
    with suppress(OSError):
        folder, manifest = os.stat(run.path), os.stat(f"{run.path}/manifest.json")
        version = folder.st_mtime_ns, manifest.st_ino, manifest.st_ctime_ns
    if known and version and version == known[0] and known[1].state not in _UNDER_WAY:
        return known
    if problem := _why_not_read(run):
        return None, UnreadableRun(run_id=run.id, problem=problem, runs_dir=runs_dir)
    return version, summarize(run, runs_dir, read_only=True)


def _why_not_read(run: RunFolder) -> str | None:
    """guard makes none of a run's records a link, and one could lead to any file of the user's."""
    for folder in (run, *other_nodes(run).values()):
        with suppress(OSError), os.scandir(folder.path) as entries:
            for entry in entries:
                if entry.is_symlink() and entry.name.endswith(_RECORD_SUFFIXES):
                    return f"{entry.path} is a link, which guard serve does not follow"
    return None
