"""The supervisor's end of the agent: reading its reports, and recording what they say."""

import threading
from typing import assert_never

from guard.core import procfs
from guard.policy.readings import Readings
from guard.runs import agent_reports as reports
from guard.runs.command_line import line_for
from guard.runs.records import Reason
from guard.supervisor.hangs import Hangs
from guard.supervisor.isolation import ErrorBoundary
from guard.supervisor.messages import AgentReported, Post, ReportsRead, Stepped
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.reported_settings import ReportedSettings
from guard.supervisor.snapshots import Snapshots
from guard.supervisor.start import StartedAttempt
from guard.supervisor.workers import Workers
from guard.watch.changes import Changes

_READ_EVERY_S = 1.0
_READ_WHILE_RESUMING_S = 0.1  # after a refusal, a shell must not get far with its next command


class AgentLink:
    """A thread puts the reports on the loop's queue. Only the loop's thread calls the methods."""

    def __init__(
        self, started: StartedAttempt, record: LiveRecord, workers: Workers, post: Post
    ) -> None:
        self._started, self._record, self._post = started, record, post
        self._errors = ErrorBoundary(post)
        self._reader = reports.ReportReader(started.folder, record.attempt, self._forward)
        self.settings = ReportedSettings(started, record)
        self.hangs = Hangs(self._reader, started.keeper.tree, record, post)
        self.snapshots = Snapshots(started, self._reader, record, workers, post)
        self._is_resuming = bool(started.job.snapshot or started.job.agent_loads_checkpoint)
        self._is_training = False
        self._resumed_count = 0
        self._last_stepped: Stepped | None = None
        self._refusing_pid: int | None = None
        self.refusal: Reason | None = None
        self.is_retraining = False  # a finished training runs again, on the way to the resume
        self.has_read_all = False  # set by the loop, at `ReportsRead`
        self._closing, self._changes = threading.Event(), Changes()
        threading.Thread(target=self._read_until_closed, daemon=True).start()

    @property
    def has_refused(self) -> bool:
        """Whether a process has refused to resume, and has had the time to put its files back."""
        return self._refusing_pid is not None and not procfs.running(self._refusing_pid)

    def on_report(self, pid: int, report: reports.Report) -> None:
        record = self._record
        match report:
            case reports.TrainerReport():
                self._on_trainer(report)
                self.settings.on_trainer(pid, report.rank)
            case reports.SettingsReport() | reports.SeedReport():
                self.settings.add(pid, report)
            case reports.ResumedReport(step, reasons, parts):
                self._is_resuming = False
                self._resumed_count += 1
                if reasons or self._resumed_count >= parts:
                    self._on_resumed(step, reasons)
            case reports.InexactReport(because):
                self._on_resumed(record.manifest.attempts[-1].resumed_step or 0, [because])
            case reports.RefusedReport(why):
                self._refusing_pid = self._refusing_pid or pid
                self.refusal = self.refusal or Reason("refused", f"it cannot resume, because {why}")
            case reports.WarningReport(topic, message):
                self.is_retraining |= topic == "retraining"
                record.warn(f"agent:{topic}", message)
            case reports.OffReport(problem, traceback):
                text = f"guard's agent met an error ({problem}), and is off in process {pid}."
                record.warn("agent_off", f"{text} The script runs on without it.", traceback)
            case reports.SelfResumingReport() | reports.ExitedReport():
                pass  # the reader has noted it
            case reports.SavedReport() | reports.SavingReport() | reports.AnswerReport():
                pass  # for the tracker, and for a SnapshotRequest
            case _:
                assert_never(report)

    def on_step(self, stepped: Stepped) -> None:
        record = self._record
        self._is_training = stepped.is_live
        if stepped.progress.step != record.manifest.attempts[-1].last_step:
            self.hangs.on_step()
        record.set_last_step(stepped.progress.step)
        long_pauses_s = record.paused_s - record.held_s
        record.pace.add(stepped.pid, stepped.progress, record.active_s, long_pauses_s)
        if record.pace.mostly_waits_for_data:
            text = f"the run waits for data {record.pace.data_wait_fraction:.0%} of the time."
            record.warn("data_wait", f"{text} More loader workers, or a faster disk, may help.")

    def each_second(self, readings: Readings) -> None:
        """Call while the run is neither paused nor ending."""
        record = self._record
        if self._is_training and record.pace.has_ceased(record.active_s):
            step = record.manifest.attempts[-1].last_step  # the agent reports one each second
            self.hangs.record(f"its steps ceased within a second of step {step}")
        elif self._is_training and record.manifest.unresumable_because is None:
            self.snapshots.ask_if_due(readings)

    def close(self) -> None:
        """The tree has ended. Its last reports go on the queue, and then `ReportsRead`."""
        self._closing.set()
        self._changes.wake()

    def finish(self, *, completed: bool) -> None:
        """Call when the last reports have been handled."""
        is_unused = self._is_resuming and self._started.job.snapshot and not self.refusal
        if is_unused and completed:
            because = "no process took the snapshot, so the script ran as if from the start"
            self._record.update_attempt(exact=False, inexact_because=[because])
            self._record.warn("snapshot_unused", f"{because}. The snapshot is kept.")
        elif is_unused:
            self._record.console.info("it ended before it had used the snapshot, which is kept.")
        has_crashed = completed and self._reader.has_trainer_crashed(self._started.keeper.child_pid)
        if has_crashed and self._record.manifest.snapshot and not is_unused:
            line = line_for("resume", self._started.folder, "snapshot")
            text = "the command exited with 0, but a trainer crashed, so its snapshot is kept."
            self._record.warn("trainer_crashed", f"{text} To resume from that: {line}")
        self.snapshots.finish(completed=completed and not (is_unused or has_crashed))

    def _on_trainer(self, trainer: reports.TrainerReport) -> None:
        record = self._record
        if trainer.handles_stop and not record.manifest.handles_stop and self.snapshots.are_wanted:
            text = "the script handles the stop signal, so a stop leaves the saving to it."
            record.console.info(f"{text} guard snapshot saves it at any time.")
        record.update(
            framework=trainer.framework,
            handles_stop=trainer.handles_stop,
            unresumable_because=trainer.problem,
        )
        if trainer.problem and self.snapshots.are_wanted:
            text = f"guard can save no snapshot of this run, because {trainer.problem}."
            record.warn("unresumable", f"{text} It will not be resumable but from its own saves.")

    def _on_resumed(self, step: int, new_reasons: list[str]) -> None:
        """Each rank reports, and the resume is exact only if all say so."""
        record, attempt = self._record, self._record.manifest.attempts[-1]
        reasons = list(dict.fromkeys([*attempt.inexact_because, *new_reasons]))
        if attempt.exact is not None and reasons == attempt.inexact_because:
            return
        record.update_attempt(resumed_step=step, exact=not reasons, inexact_because=reasons)
        if reasons:
            message = f"resumed at step {step}, but not exactly: {'; '.join(reasons)}"
            record.console.warn(f"{message}.")
        else:
            message = f"resumed exactly, at step {step}"
            record.console.info(f"{message}.")
        record.event("restored", message)

    def _forward(self, pid: int, report: reports.Report) -> None:
        if isinstance(report, reports.SettingsReport):
            report = self.settings.redacted(report)
        self._post(AgentReported(pid, report))

    def _read_until_closed(self) -> None:
        is_last = False
        while not is_last:
            try:
                self._await_reports()
            except Exception as error:
                self._errors.report("the wait for the agent's reports", error)
                self._closing.wait(_READ_EVERY_S)
            is_last = self._closing.is_set()
            with self._errors.around("the reading of the agent's reports"):
                self._reader.read()
                self._read_progress()
        self._changes.close()
        self._post(ReportsRead())

    def _await_reports(self) -> None:
        every_s = _READ_WHILE_RESUMING_S if self._is_resuming else _READ_EVERY_S
        if self._started.job.settings.no_agent:
            self._closing.wait()
        elif self._last_stepped and self._last_stepped.is_live:  # no file tells of a crash
            self._changes.close()
            self._closing.wait(every_s)
        else:
            folder = str(self._reader.folder)
            self._changes.wait([folder, *reports.report_files(folder).values()], every_s)

    def _read_progress(self) -> None:
        """That of the live trainer with the lowest rank, or else of the last one to begin."""
        live = next(iter(self._reader.live_trainers()), None)
        pid = live or self._reader.newest_trainer
        if pid and (progress := self._reader.progress_of(pid)):
            stepped = Stepped(pid, progress, is_live=live is not None)
            if stepped != self._last_stepped:
                self._last_stepped = stepped
                self._post(stepped)
