"""What the agents in a run's processes report, as typed values. agent/protocol.py has the files."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from guard.agent import protocol
from guard.core import jsonio, procfs
from guard.runs import markers
from guard.runs.run import RunFolder


class _Report(Struct, tag_field="kind"):
    pass


class TrainerReport(_Report, tag="trainer"):
    """The process trains. It may say so again, with a new `problem`."""

    rank: int = 0
    world_size: int = 1
    framework: str | None = None  # None for a plain loop
    problem: str | None = None  # why it cannot save a snapshot
    handles_stop: bool = False
    reports_exit: bool = False  # it will send an ExitedReport, unless it crashes


class ExitedReport(_Report, tag="exited"):
    pass


class SettingsReport(_Report, tag="settings"):
    settings: dict[str, Any]


class SeedReport(_Report, tag="seed"):
    seed: int
    process: str = "0"


class SavedReport(_Report, tag="saved"):
    """The script has saved a file or folder of its own."""

    path: str
    step: int
    at_ns: int
    inode: int | None = None  # by which a file is known after it has been renamed


class SavingReport(_Report, tag="saving"):
    """The trainer has begun to write its part of a snapshot."""

    request: str


class AnswerReport(_Report, tag="answer"):
    """The trainer has written its part of a snapshot, or will not."""

    request: str
    problem: str | None = None
    declined: bool = False  # the script handles the stop signal itself
    traceback: str | None = None


class ResumedReport(_Report, tag="resumed"):
    step: int
    inexact_because: list[str] = []
    parts: int = 1  # how many trainers are to report this


class InexactReport(_Report, tag="inexact"):
    because: str


class RefusedReport(_Report, tag="refused"):
    """The process cannot resume, and is about to exit."""

    why: str


class WarningReport(_Report, tag="warning"):
    topic: str
    message: str


class OffReport(_Report, tag="off"):
    """A fault has turned the agent off in this process."""

    problem: str
    traceback: str | None = None


class SelfResumingReport(_Report, tag="self_resuming"):
    """The script has looked for a checkpoint of its own."""


Report = (
    TrainerReport
    | ExitedReport
    | SettingsReport
    | SeedReport
    | SavedReport
    | SavingReport
    | AnswerReport
    | ResumedReport
    | InexactReport
    | RefusedReport
    | WarningReport
    | OffReport
    | SelfResumingReport
)


class TrainerProgress(Struct):
    """A trainer's newest step. Times are by the monotonic clock, which all processes share."""

    step: int
    at_s: float
    wait_s: float = 0.0  # for data, since it began
    longest_gap_s: float = 0.0  # between two steps
    done_fraction: float | None = None


def report_files(folder: Path | str) -> dict[int, str]:
    """By pid, the path of each file of reports in an attempt's agent folder."""
    with suppress(OSError):
        stems = {name.removesuffix(protocol.REPORTS_SUFFIX): name for name in os.listdir(folder)}
        return {int(stem): f"{folder}/{name}" for stem, name in stems.items() if stem.isdecimal()}
    return {}


class ReportReader:
    """Follows the reports in an attempt's agent folder. Any thread may call it."""

    def __init__(
        self,
        run: RunFolder,
        attempt: int,
        on_report: Callable[[int, Report], None] = lambda *_: None,
    ) -> None:
        self.run, self.folder, self._on_report = run, run.agent_dir(attempt), on_report
        self.newest_trainer: int | None = None  # its pid
        self.is_self_resuming = False  # as the script has shown in any attempt, by the last read
        self._lock = threading.Lock()
        self._read_bytes: dict[int, int] = {}  # by pid
        self._trainers: dict[int, TrainerReport] = {}
        self._off_pids: set[int] = set()
        self._exit_due: set[int] = set()  # the pids of trainers that have yet to report theirs
        self._replies: dict[str, dict[int, SavingReport | AnswerReport]] = {}

    def read(self) -> None:
        """Give each new report to `on_report`, with its sender's pid."""
        with self._lock:
            self.is_self_resuming |= markers.is_self_resuming(self.run.path)
            for pid, path in report_files(self.folder).items():
                with suppress(OSError):
                    if os.path.getsize(path) > self._read_bytes.get(pid, 0):
                        self._read_file(pid, path)

    def live_trainers(self) -> dict[int, TrainerReport]:
        """By pid, lowest rank first, the trainers that have not exited."""
        with self._lock:
            live = [pair for pair in self._trainers.items() if procfs.running(pair[0])]
            self._trainers = dict(live)
        return dict(sorted(live, key=lambda pair: pair[1].rank))

    def has_trainer_crashed(self, child: int | None) -> bool:
        """Once all have ended. A shell may exit with 0 after a crash, as with `| tee`."""
        with self._lock:
            return bool(self._exit_due - {child})

    def replies_to(self, request: str) -> dict[int, SavingReport | AnswerReport]:
        """By pid, what each trainer last said about a request for a snapshot."""
        with self._lock:
            return dict(self._replies.get(request, {}))

    def progress_of(self, pid: int) -> TrainerProgress | None:
        with suppress(ValueError):  # it has none, or is just writing it
            data = procfs.read(f"{self.folder}/{pid}{protocol.PROGRESS_SUFFIX}")
            return jsonio.decode(data, TrainerProgress)
        return None

    def _read_file(self, pid: int, path: str) -> None:
        any_report: Any = Report
        with open(path, "rb") as file:
            file.seek(self._read_bytes.get(pid, 0))
            while (line := file.readline()).endswith(b"\n"):
                self._read_bytes[pid] = file.tell()
                with suppress(ValueError):  # metrics, which the collector reads, or a cut line
                    self._take(pid, jsonio.decode(line, any_report))

    def _take(self, pid: int, report: Report) -> None:
        if isinstance(report, TrainerReport) and pid not in self._off_pids:
            self._trainers[pid], self.newest_trainer = report, pid
            self._exit_due |= {pid} if report.reports_exit else set()
        elif isinstance(report, ExitedReport):
            self._exit_due.discard(pid)
        elif isinstance(report, SelfResumingReport):
            self.is_self_resuming = True
            with suppress(OSError):
                (self.run.path / markers.SELF_RESUMING).touch()
        elif isinstance(report, OffReport):
            self._trainers.pop(pid, None)
            self._off_pids.add(pid)
        elif isinstance(report, SavingReport | AnswerReport):
            self._replies.setdefault(report.request, {})[pid] = report
        self._on_report(pid, report)
