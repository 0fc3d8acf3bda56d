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

from guard.policy.decide import Policy
from guard.policy.gpu import unenforceable
from guard.policy.readings import Readings
from guard.process import sd_notify
from guard.runs.messages import CheckpointRecorded, OutputFolders, SaveActivity
from guard.runs.records import Checkpoint, Reason
from guard.sensors.tree_usage import TreeUsage
from guard.supervisor.control import ControlRequest
from guard.supervisor.inbox import Inbox, Signalled
from guard.supervisor.parking import Moved, Moving
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.requests import Requests
from guard.supervisor.samplers import Measured, MemorySample, Sampler
from guard.supervisor.signals import Signals
from guard.supervisor.start import Started
from guard.supervisor.state import RunState, StopCause
from guard.supervisor.worker import Diverged, MetricsLogged
from guard.supervisor.workers import Workers

if TYPE_CHECKING:
    from guard.supervisor.multinode import Nodes

_GPU_OPTIONS = {"gpu-pause-temp", "gpu-abort-temp", "max-vram"}
_LATE_READING_S = 0.1  # the loop turns with each reading, and by itself only if none comes
_WITH_TERMINAL_LENT_S = 0.1
_BREATH_S = 0.01
_EVIDENCE_S = 60  # torchrun can outlive a killed rank by 30 s


class Loop:
    def __init__(self, run: Started, inbox: Inbox, live_record: LiveRecord) -> None:
        self._run, self._inbox, self._live_record = run, inbox, live_record
        self._limits, settings = run.manifest.limits, run.job.settings
        self._gpu_limits = {
            name for name in _GPU_OPTIONS & {*settings.given} if settings.value(name)
        }
        self._policy = Policy(self._limits)
        self._usage = usage = TreeUsage(run.keeper.roots, run.held_bytes)
        folder = str(run.folder.path)
        self._sampler = Sampler(self._limits, run.system, usage, run.cgroup, folder, inbox.post)
        run.gpus.pids, run.gpus.wake = lambda: usage.pids, lambda: inbox.post(None)
        run.keeper.listen(inbox.post)
        self.readings = Readings()
        self.systemd = sd_notify.Notifier(sd_notify.own_variables())
        self.workers = Workers(run, live_record, inbox.post)
        self.run_state = RunState(run, live_record, self.workers, self.readings, inbox.post)
        self.signals = Signals(self.run_state, live_record)
        self._requests = Requests(self.run_state, live_record, self.workers, self.readings)
        self.nodes = self._meet_nodes()
        self._heard_at_s = 0.0  # the last output, metric or checkpoint, in active time
        self._was_short_of_ram = False
        self._recent_pids: deque[list[int]] = deque(maxlen=_EVIDENCE_S)

    @property
    def last_pids(self) -> set[int]:
        return {self.run_state.child}.union(*self._recent_pids)

    def run(self) -> None:
        """Return once the whole tree is gone."""
        run_state = self.run_state
        self.systemd.ready(self._one_line())
        while not (run_state.stop and run_state.stop.done):
            wait_s = self._live_record.status_due_in_s + _LATE_READING_S
            if run_state.terminal.lent:
                wait_s = min(wait_s, _WITH_TERMINAL_LENT_S)
            self.hear(self._inbox.take(max(wait_s, _BREATH_S)))
            with self._surviving():
                self._decide()
            with self._surviving():
                if self._live_record.publish():
                    self._each_second()
        self._sampler.close()
        self._run.gpus.close()

    def hear(self, message: object) -> None:
        with self._surviving():
            self._dispatch(message)

    def _meet_nodes(self) -> "Nodes | None":
        if (node_info := self._run.job.node_info) is None:
            return None

        from guard.supervisor.multinode import Nodes

        return Nodes(
            self._run,
            node_info,
            self._live_record,
            self.run_state,
            self._requests,
            self._inbox.post,
        )

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a fault of guard's own must not end a healthy run
            message = f"guard met an error of its own ({error!r}). The run carries on."
            self._live_record.warn(f"internal:{type(error).__name__}", message)

    def _dispatch(self, message: object) -> None:
        readings = self.readings
        match message:
            case MemorySample():
                readings.machine, readings.ram, readings.cpu_percent = message
            case Measured(ram):
                readings.ram = ram
            case Signalled(number):
                self.signals.on_signal(number)
            case ControlRequest():
                self._requests.on_request(message)
                if self.nodes:
                    self.nodes.relay(message.action)
            case Moving() | Moved():
                self.run_state.parking.hear(message)
            case OutputFolders(folders):
                self._sampler.watch_disks_under(folders)
            case SaveActivity(active):
                self.run_state.folder_saving = active
                self._note_life()
            case CheckpointRecorded(checkpoint):
                self.workers.hear(message)
                self._on_checkpoint(checkpoint)
            case MetricsLogged():
                self.workers.hear(message)
                self._note_life()
            case Diverged(text):
                self._on_divergence(text)
            case (str(report), *details):
                self._on_keeper(report, *details)
            case _:
                self.workers.hear(message)

    def _decide(self) -> None:
        readings, run_state = self.readings, self.run_state
        run_state.pause.account()
        readings.gpus, readings.disks = self._run.gpus.latest, self._sampler.disks
        if run_state.folder_saving:
            self._note_life()
        readings.active_s = self._live_record.active_s
        readings.silent_s = readings.active_s - self._heard_at_s
        if self.nodes:
            with self._surviving():
                self.nodes.follow(readings)
        readings.paused_by_hand = run_state.paused_by_hand or run_state.parking.active
        decision = self._policy.decide(self._judged(), time.monotonic(), stopping=run_state.ending)
        run_state.follow(decision)
        if self.nodes:
            self.nodes.publish()
        short_of_ram = any(hold.kind == "system_ram" for hold in decision.pause_reasons)
        if decision.confirm_ram or (short_of_ram and not self._was_short_of_ram):
            self._sampler.measure_now()
        self._was_short_of_ram = short_of_ram
        self._live_record.observe(readings)
        for kind, message in decision.warnings.items():
            self._live_record.warn(kind, message)

    def _judged(self) -> Readings:
        """A parked run answers neither for the RAM that holds its VRAM, nor for its card's heat."""
        parking = self.run_state.parking
        if parking.ram_counts:
            return self.readings
        return replace(self.readings, ram=None, gpus=[] if parking.parked else self.readings.gpus)

    def _each_second(self) -> None:
        gpus, warn = self._run.gpus, self._live_record.warn
        self.workers.each_second()
        self.signals.each_second()
        (self.systemd.stopping if self.run_state.ending else self.systemd.alive)(self._one_line())
        if not self.run_state.stop:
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
        manifest = self._live_record.manifest
        because = f": {manifest.reason.message}" if manifest.reason else ""
        steps = [f", checkpoint at step {c.step}" for c in manifest.checkpoints[-1:] if c.step]
        return f"{manifest.state}{because} ({manifest.run_id}{''.join(steps)})"

    def _note_life(self) -> None:
        self._heard_at_s = self._live_record.active_s

    def _on_keeper(self, report: str, *details: Any) -> None:
        if report == "output":
            self._note_life()
        elif report == "trouble":
            self._live_record.warn(*details)
        elif report == "suspended":
            self.signals.on_child_suspended(*details)
        elif report == "exit":
            self.run_state.on_exit(*details)

    def _on_checkpoint(self, checkpoint: Checkpoint) -> None:
        newest = self._live_record.manifest.checkpoints[-1]
        if checkpoint.number != newest.number or not checkpoint.present:
            return  # news of an older one
        self._note_life()
        if checkpoint.state not in ("torn", "missed") and checkpoint.role != "artifact":
            path = str(self._run.folder.resolve(checkpoint.path))
            self.readings.last_save = path, checkpoint.size_bytes or 0
            self._requests.on_good_checkpoint(checkpoint)
            self._live_record.tell_listeners(self._live_record.new_event("checkpoint", path))

    def _on_divergence(self, message: str) -> None:
        self.workers.keep_old_copies = self._run.job.settings.stop_on_nan
        if self.workers.keep_old_copies and not self.run_state.ending:
            advice = "Go back to an earlier checkpoint with: guard branch RUN@STEP"
            self.run_state.begin_stop(StopCause("stopped", Reason("diverged", message, advice)))
        else:
            self._live_record.warn("diverged", f"{message}. See --stop-on-nan.")
