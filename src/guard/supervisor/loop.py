"""The loop: messages in, signals and records out.

Only this changes a run's state, and nothing in it may block: drivers, disks and readers of output
are all behind threads or processes of their own.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from guard.checkpoints.notices import Places, Recorded, Saving
from guard.policy.gpus import unenforceable
from guard.policy.judge import Judge
from guard.policy.readings import Readings
from guard.runs.records import Checkpoint, Reason
from guard.sensors.tree_usage import TreeUsage
from guard.supervisor import systemd
from guard.supervisor.control import Request
from guard.supervisor.course import Cause, Course
from guard.supervisor.crew import Crew
from guard.supervisor.helpers import Diverged, Logged
from guard.supervisor.inbox import Inbox, Signalled
from guard.supervisor.journal import Journal
from guard.supervisor.launch import Launched
from guard.supervisor.parking import Moved, Moving
from guard.supervisor.requests import Requests
from guard.supervisor.sampling import Measured, MemorySample, Sampler
from guard.supervisor.signals import Signals

if TYPE_CHECKING:
    from guard.supervisor.nodes import Nodes

_GPU_OPTIONS = {"gpu-pause-temp", "gpu-abort-temp", "max-vram"}
_LATE_READING_S = 0.1  # the loop turns with each reading, and by itself only if none comes
_WITH_TERMINAL_LENT_S = 0.1
_BREATH_S = 0.01
_EVIDENCE_S = 60  # torchrun can outlive a killed rank by 30 s


class Loop:
    def __init__(self, run: Launched, inbox: Inbox, journal: Journal) -> None:
        self._run, self._inbox, self._journal = run, inbox, journal
        self._limits, settings = run.manifest.limits, run.job.settings
        self._gpu_limits = {name for name in _GPU_OPTIONS & {*settings.given} if settings[name]}
        self._judge = Judge(self._limits)
        self._usage = usage = TreeUsage(run.keeper.roots, run.held_bytes)
        folder = str(run.folder.path)
        self._sampler = Sampler(self._limits, run.system, usage, run.cgroup, folder, inbox.post)
        run.gpus.pids, run.gpus.wake = lambda: usage.pids, lambda: inbox.post(None)
        run.keeper.listen(inbox.post)
        self.readings = Readings()
        self.systemd = systemd.Systemd(systemd.own_variables())
        self.crew = Crew(run, journal, inbox.post)
        self.course = Course(run, journal, self.crew, self.readings, inbox.post)
        self.signals = Signals(self.course, journal)
        self._requests = Requests(self.course, journal, self.crew, self.readings)
        self.nodes = self._meet_nodes()
        self._heard_at_s = 0.0  # the last output, metric or checkpoint, in active time
        self._was_short_of_ram = False
        self._recent_pids: deque[list[int]] = deque(maxlen=_EVIDENCE_S)

    @property
    def last_pids(self) -> set[int]:
        return {self.course.child}.union(*self._recent_pids)

    def run(self) -> None:
        """Return once the whole tree is gone."""
        course = self.course
        self.systemd.ready(self._one_line())
        while not (course.stop and course.stop.done):
            wait_s = self._journal.status_due_in_s + _LATE_READING_S
            if course.terminal.lent:
                wait_s = min(wait_s, _WITH_TERMINAL_LENT_S)
            self.hear(self._inbox.take(max(wait_s, _BREATH_S)))
            with self._surviving():
                self._decide()
            with self._surviving():
                if self._journal.publish():
                    self._each_second()
        self._sampler.close()
        self._run.gpus.close()

    def hear(self, message: object) -> None:
        with self._surviving():
            self._dispatch(message)

    def _meet_nodes(self) -> "Nodes | None":
        if (seat := self._run.job.seat) is None:
            return None

        from guard.supervisor.nodes import Nodes

        return Nodes(self._run, seat, self._journal, self.course, self._requests, self._inbox.post)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a fault of guard's own must not end a healthy run
            message = f"guard met an error of its own ({error!r}). The run carries on."
            self._journal.warn(f"internal:{type(error).__name__}", message)

    def _dispatch(self, message: object) -> None:
        readings = self.readings
        match message:
            case MemorySample():
                readings.machine, readings.ram, readings.cpu_percent = message
            case Measured(ram):
                readings.ram = ram
            case Signalled(number):
                self.signals.on_signal(number)
            case Request():
                self._requests.on_request(message)
                if self.nodes:
                    self.nodes.relay(message.action)
            case Moving() | Moved():
                self.course.parking.hear(message)
            case Places(folders):
                self._sampler.watch_disks_under(folders)
            case Saving(active):
                self.course.folder_saving = active
                self._note_life()
            case Recorded(checkpoint):
                self.crew.hear(message)
                self._on_checkpoint(checkpoint)
            case Logged():
                self.crew.hear(message)
                self._note_life()
            case Diverged(text):
                self._on_divergence(text)
            case (str(report), *details):
                self._on_keeper(report, *details)
            case _:
                self.crew.hear(message)

    def _decide(self) -> None:
        readings, course = self.readings, self.course
        course.pause.account()
        readings.gpus, readings.disks = self._run.gpus.latest, self._sampler.disks
        if course.folder_saving:
            self._note_life()
        readings.active_s = self._journal.active_s
        readings.silent_s = readings.active_s - self._heard_at_s
        if self.nodes:
            with self._surviving():
                self.nodes.follow(readings)
        readings.paused_by_hand = course.paused_by_hand or course.parking.active
        verdict = self._judge.judge(self._judged(), time.monotonic(), stopping=course.ending)
        course.follow(verdict)
        if self.nodes:
            self.nodes.publish()
        short_of_ram = any(hold.kind == "system_ram" for hold in verdict.holds)
        if verdict.confirm_ram or (short_of_ram and not self._was_short_of_ram):
            self._sampler.measure_now()
        self._was_short_of_ram = short_of_ram
        self._journal.observe(readings)
        for kind, message in verdict.warnings.items():
            self._journal.warn(kind, message)

    def _judged(self) -> Readings:
        """A parked run answers neither for the RAM that holds its VRAM, nor for its card's heat."""
        parking = self.course.parking
        if parking.ram_counts:
            return self.readings
        return replace(self.readings, ram=None, gpus=[] if parking.parked else self.readings.gpus)

    def _each_second(self) -> None:
        gpus, warn = self._run.gpus, self._journal.warn
        self.crew.each_second()
        self.signals.each_second()
        (self.systemd.stopping if self.course.ending else self.systemd.alive)(self._one_line())
        if not self.course.stop:
            self._recent_pids.append(self._usage.pids)
        if gpus.hung:
            message = "the GPU driver does not answer, so no GPU limit holds until it does."
            warn("gpu_hung", f"{message} The run and its other limits carry on.")
        elif gpus.answered.is_set():
            if gpus.problem:
                warn("gpu_driver", f"no GPU limit holds: {gpus.problem}. The run carries on.")
            for kind, message in unenforceable(self._limits, self._gpu_limits, gpus.latest).items():
                warn(kind, message)

    def _one_line(self) -> str:
        manifest = self._journal.manifest
        because = f": {manifest.reason.message}" if manifest.reason else ""
        steps = [f", checkpoint at step {c.step}" for c in manifest.checkpoints[-1:] if c.step]
        return f"{manifest.state}{because} ({manifest.run_id}{''.join(steps)})"

    def _note_life(self) -> None:
        self._heard_at_s = self._journal.active_s

    def _on_keeper(self, report: str, *details: Any) -> None:
        if report == "output":
            self._note_life()
        elif report == "trouble":
            self._journal.warn(*details)
        elif report == "suspended":
            self.signals.on_child_suspended(*details)
        elif report == "exit":
            self.course.on_exit(*details)

    def _on_checkpoint(self, checkpoint: Checkpoint) -> None:
        newest = self._journal.manifest.checkpoints[-1]
        if checkpoint.number != newest.number or not checkpoint.present:
            return  # news of an older one
        self._note_life()
        if checkpoint.state not in ("torn", "missed") and checkpoint.role != "artifact":
            path = str(self._run.folder.resolve(checkpoint.path))
            self.readings.last_save = path, checkpoint.size_bytes or 0
            self._requests.on_good_checkpoint(checkpoint)
            self._journal.tell_listeners(self._journal.new_event("checkpoint", path))

    def _on_divergence(self, message: str) -> None:
        self.crew.keep_old_copies = self._run.job.settings["stop-on-nan"]
        if self.crew.keep_old_copies and not self.course.ending:
            advice = "Go back to an earlier checkpoint with: guard branch RUN@STEP"
            self.course.begin_stop(Cause("stopped", Reason("diverged", message, advice)))
        else:
            self._journal.warn("diverged", f"{message}. See --stop-on-nan.")
