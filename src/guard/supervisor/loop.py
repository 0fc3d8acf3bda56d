"""The supervisor's loop: take a message, ask each policy, act on the decision, publish the status.

Only the loop's thread changes a run's state, and nothing in it may block: drivers, disks and
readers of output are all behind threads or processes of their own. Each step has its own error
boundary, so that a bug in one neither switches off a limit in another nor stalls a stop.
"""

import time
from collections import deque
from queue import Empty
from typing import TYPE_CHECKING, assert_never

from msgspec.structs import replace

from guard.policy.decide import policies
from guard.policy.gpu import unenforceable
from guard.policy.readings import Decision, Readings
from guard.process import sd_notify
from guard.runs import messages as from_worker
from guard.runs.checkpoints import describe, named_path
from guard.runs.good import is_guess, is_healthy, is_own, is_whole
from guard.runs.records import Checkpoint, Reason
from guard.sensors.tree_usage import TreeUsage
from guard.supervisor import messages
from guard.supervisor.agent_link import AgentLink
from guard.supervisor.inbox import Inbox
from guard.supervisor.isolation import ErrorBoundary
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.requests import RequestHandler
from guard.supervisor.samplers import DiskSampler, HeatSampler, MemorySampler
from guard.supervisor.signals import SignalHandler
from guard.supervisor.start import StartedAttempt
from guard.supervisor.state import RunState, StopCause
from guard.supervisor.workers import Workers

if TYPE_CHECKING:
    from guard.supervisor.multinode import Nodes

_GPU_OPTIONS = {"gpu-pause-temp", "gpu-abort-temp", "max-vram"}
_READING_SLACK_S = 0.1  # a reading normally wakes the loop; it wakes itself only this much later
_MAX_WAIT_WITH_TERMINAL_LENT_S = 0.1
_MIN_WAIT_S = 0.01
_RECENT_PIDS_S = 60  # torchrun can outlive a killed rank by 30 s


class Loop:
    def __init__(self, started: StartedAttempt, inbox: Inbox, record: LiveRecord) -> None:
        self._started, self._inbox, self._record = started, inbox, record
        self._limits, settings, post = started.manifest.limits, started.job.settings, inbox.put
        self._gpu_options_given = {
            name for name in _GPU_OPTIONS & {*settings.given} if settings.value(name)
        }
        self._errors = ErrorBoundary(post)
        self._policies = policies(self._limits)
        self.readings = Readings(gpus=started.gpus.latest)  # from the check before the start
        self._gpu_reading = started.gpus.reading if started.gpus.answered.is_set() else None
        self._pids: list[int] = []
        self._pids_each_second: deque[list[int]] = deque(maxlen=_RECENT_PIDS_S)
        self._last_activity_s = 0.0  # of the last output, metric or checkpoint, in active time
        self._was_short_of_ram = False
        self.started_over: Reason | None = None  # if the attempt is stopped for that

        usage = TreeUsage(started.keeper.tree.roots, started.held_bytes)
        if started.job.attachment:
            usage.read(None)  # so that the CPU time before now is not taken for the first second's
        self._routine_readings: deque[messages.LoopMessage] = deque()  # these do not wake the loop
        posts = post, self._routine_readings.append
        self._memory = MemorySampler(self._limits, started.system, usage, started.cgroup, *posts)
        self._disks = DiskSampler(self._limits, str(started.folder.path), *posts)
        self._heat = HeatSampler(self._limits, *posts)
        started.gpus.connect(usage, post)
        started.keeper.listen(lambda report: post(messages.from_keeper(report)))
        self.systemd = sd_notify.Notifier(sd_notify.own_variables())
        self.workers = Workers(started, record, post)
        self.agent = AgentLink(started, record, self.workers, post)
        self.state = RunState(started, record, self.workers, self.agent.snapshots, post)
        self.signals = SignalHandler(self.state, record)
        self._requests = RequestHandler(self.state, record, self.workers)
        self.nodes = self._join_nodes()

    @property
    def recent_pids(self) -> set[int]:
        """The tree's processes in its last minute, among which the OOM killer's victim would be."""
        return {self.state.child}.union(*self._pids_each_second)

    def run(self) -> None:
        """Supervise until the whole tree is gone."""
        self.systemd.ready(self._status_line())
        self._observe()
        while not self.state.ended:
            self._receive()
            self._decide_and_act()
            if self._record.publish_if_due():
                self._each_second()
        for sampler in (self._memory, self._disks, self._heat, self._started.gpus, self.agent):
            sampler.close()

    def _receive(self) -> None:
        """Handle the routine readings, and a message if one comes before the status is due."""
        wait_s = self._record.status_due_in_s + _READING_SLACK_S
        if self.state.terminal.lent:
            wait_s = min(wait_s, _MAX_WAIT_WITH_TERMINAL_LENT_S)
        if self.agent.refusal and not self.state.shutdown:  # no message tells of its sender's exit
            wait_s = _MIN_WAIT_S
        if (holding := self._record.holding) and holding.resume_at_s:
            wait_s = min(wait_s, holding.resume_at_s - time.monotonic())
        try:
            message = self._inbox.get(timeout=max(wait_s, _MIN_WAIT_S))
        except Empty:
            message = None
        while self._routine_readings:  # first, since they are older
            self.handle(self._routine_readings.popleft())
        if message is not None:
            self.handle(message)

    def handle(self, message: messages.LoopMessage) -> None:
        with self._errors.around(f"the handling of {type(message).__name__}"):
            self._dispatch(message)

    def _dispatch(self, message: messages.LoopMessage) -> None:
        readings, record = self.readings, self._record
        match message:
            case messages.GpuReading(cards):
                readings.gpus, self._gpu_reading = cards, message
                self._observe()
            case messages.RamReading(machine, ram, cpu_percent, pids):
                readings.machine, readings.ram, readings.cpu_percent = machine, ram, cpu_percent
                self._pids = pids
                self._observe()
            case messages.RamMeasured(ram):
                readings.ram = ram
                self._observe()
            case messages.HeatReading(heat):
                readings.heat = heat
            case messages.DiskReading(disks):
                readings.disks = disks
            case messages.ProcessExited(pid, returncode):
                self.state.on_exit(pid, returncode)
            case messages.ChildSuspended(number):
                self.signals.on_child_suspended(number)
            case messages.OutputSeen():
                self._note_activity()
            case messages.AgentReported(pid, report):
                self.agent.on_report(pid, report)
            case messages.Stepped():
                self.agent.on_step(message)
            case messages.StacksRead(stacks):
                self.agent.hangs.on_stacks(stacks)
            case messages.ReportsRead():
                self.agent.has_read_all = True
            case messages.Signalled(number):
                self.signals.on_signal(number)
            case messages.ControlRequest(action):
                self._requests.on_request(message)
                if self.nodes:
                    self.nodes.relay(action)
            case messages.VramMoveBegan():
                self.state.parking.on_move_began()
            case messages.VramMoveEnded():
                self.state.parking.on_move_ended(message)
            case messages.PeersChanged(peers):
                if self.nodes:
                    self.nodes.peers = peers
            case messages.WorkerEnded(pid, finished):
                self.workers.on_ended(pid, finished)
            case from_worker.Idle():
                self.workers.on_storer_idle()
            case from_worker.OutputFolders(folders):
                self._disks.watch(folders)
            case from_worker.SaveActivity(active):
                self.state.folder_saving = active
                self._note_activity()
            case from_worker.CheckpointRecorded(checkpoint):
                record.add_checkpoint(checkpoint)
                self.workers.on_checkpoint(checkpoint)
                self._on_checkpoint(checkpoint)
                self._check_health(checkpoint)
            case from_worker.CheckpointsStored(numbers, skipped):
                record.set_stored(numbers, skipped)
            case from_worker.SnapshotsChecked():
                self.agent.snapshots.on_checked(message)
            case from_worker.MetricsLogged(metrics):
                record.set_metrics(metrics)
                self._note_activity()
            case from_worker.Diverged(text):
                # Weights may be past saving while still finite, or in a format that hides NaN.
                self.workers.keep_old_copies = self._started.job.settings.stop_on_nan
                self._on_divergence("loss", text)
            case from_worker.StartedOver(signs):
                self._on_started_over(signs)
            case from_worker.ManifestPatch(fields):
                record.patch(fields)
                self.agent.settings.on_patch(fields)
            case from_worker.WorldSize(world_size):
                record.update(world_size=world_size)
            case from_worker.WarningMessage(kind, text, traceback):
                record.warn(kind, text, traceback)
            case messages.OutputDrained() | messages.OutputFlushed() | from_worker.Progress():
                pass  # these matter only after the tree has ended; see attempt.py
            case messages.Recheck() | from_worker.Finished():
                pass
            case _:
                assert_never(message)

    def _observe(self) -> None:
        if not self.state.ended:
            self._record.observe(self.readings)

    def _decide_and_act(self) -> None:
        self._update_times()
        if self.nodes:
            with self._errors.around("the exchange with other nodes"):
                self.nodes.apply(self.readings)

        readings, decision, now_s = self._readings_for_policies(), Decision(), time.monotonic()
        for name, policy in self._policies.items():
            with self._errors.around(name):
                policy.decide(readings, now_s, decision)
        with self._errors.around("snapshots"):
            self.agent.snapshots.advance()
            self.signals.advance()
            if self.agent.refusal and self.agent.has_refused and not self.state.shutdown:
                self.state.kill(StopCause("failed", self.agent.refusal), "it cannot resume")
        with self._errors.around("the reading of stacks"):
            self._hold_stall_stop(decision)
        with self._errors.around("pausing and stopping"):
            self.state.apply(decision, self.readings)

        if self.nodes:
            with self._errors.around("the exchange with other nodes"):
                self.nodes.publish()
        short_of_ram = any(reason.kind == "system_ram" for reason in decision.pause_reasons)
        if decision.confirm_ram or (short_of_ram and not self._was_short_of_ram):
            self._memory.measure_now()
        self._was_short_of_ram = short_of_ram
        for kind, text in decision.warnings.items():
            self._record.warn(kind, text)

    def _hold_stall_stop(self, decision: Decision) -> None:
        """A stop for a stall waits until it is known where the run hangs."""
        stop = decision.stop
        is_stall = stop and stop.kind == "stall" and not (decision.urgent or self.state.ending)
        if stop and is_stall and not self.agent.hangs.record(stop.message):
            decision.stop = None

    def _update_times(self) -> None:
        self.state.pause.count_time()
        if self.state.folder_saving:
            self._note_activity()
        self.readings.active_s = self._record.active_s
        self.readings.silent_s = self.readings.active_s - self._last_activity_s

    def _readings_for_policies(self) -> Readings:
        """The readings, with the run's state.

        A parked run is not held to the RAM that holds its VRAM, nor to its card's temperature.
        """
        readings, state = self.readings, self.state
        return replace(
            readings,
            ram=readings.ram if state.parking.ram_counts else None,
            gpus=[] if state.parking.parked else readings.gpus,
            several_ranks=state.several_ranks,
            paused_by_hand=state.paused_by_hand or state.parking.active,
            is_paused=state.pause.reason is not None,
            stopping=state.ending,
        )

    def _each_second(self) -> None:
        if not self.state.shutdown:
            self._pids_each_second.append(self._pids)
        for part, step in (
            ("the messages to systemd", self._notify_systemd),
            ("the management of its workers", self.workers.each_second),
            ("the management of the terminal", self.signals.each_second),
            ("the GPU warnings", self._check_gpu_driver),
            ("the agent", self._follow_training),
        ):
            with self._errors.around(part):
                step()

    def _follow_training(self) -> None:
        if not (self.state.ending or self.state.pause.reason):
            self.agent.each_second(self.readings)

    def _notify_systemd(self) -> None:
        if self.systemd.is_listening:
            notify = self.systemd.stopping if self.state.ending else self.systemd.alive
            notify(self._status_line())

    def _status_line(self) -> str:
        manifest = self._record.manifest
        because = f": {manifest.reason.message}" if manifest.reason else ""
        good = self._record.last_good
        step = f", checkpoint at step {good.step}" if good and good.step else ""
        return f"{manifest.state}{because} ({manifest.run_id}{step})"

    def _check_gpu_driver(self) -> None:
        """Warn of each GPU limit that cannot be enforced."""
        self._started.gpus.post_news()
        reading, warn = self._gpu_reading, self._record.warn
        if reading is None:
            return
        if reading.hung:
            text = "the GPU driver does not answer, so no GPU limit holds until it does."
            warn("gpu_hung", f"{text} The run and its other limits carry on.")
            return
        if reading.problem:
            warn("gpu_driver", f"no GPU limit holds: {reading.problem}. The run carries on.")
        for kind, text in unenforceable(
            self._limits, self._gpu_options_given, reading.cards
        ).items():
            warn(kind, text)

    def _note_activity(self) -> None:
        self._last_activity_s = self._record.active_s

    def _on_checkpoint(self, checkpoint: Checkpoint) -> None:
        newest = self._record.manifest.checkpoints[-1]
        if checkpoint.number != newest.number or not checkpoint.present:
            return  # an update of an older one
        self._note_activity()
        if checkpoint.state not in ("torn", "missed") and checkpoint.role != "artifact":
            path = self._started.folder.absolute(named_path(checkpoint))
            self.readings.last_save = path, checkpoint.size_bytes or 0
            self._requests.on_whole_checkpoint(checkpoint)
            self.agent.snapshots.on_checkpoint(checkpoint)
            if is_healthy(checkpoint):
                self._record.fire_hooks("checkpoint", path)

    def _check_health(self, checkpoint: Checkpoint) -> None:
        is_new = checkpoint.present and checkpoint.attempt == self._record.attempt
        if not (is_new and is_own(checkpoint) and is_whole(checkpoint) and checkpoint.problem):
            return
        name = describe(self._started.folder, checkpoint)
        if is_healthy(checkpoint):
            self._record.warn("not_finite", f"{name}: {checkpoint.problem}.")
        elif is_guess(checkpoint):  # another program's file must not stop a healthy run
            text = f"{name}: {checkpoint.problem}. guard only guesses that this run wrote it."
            self._record.warn("diverged:perhaps", text)
        else:
            self._on_divergence("weights", f"{name}: {checkpoint.problem}")

    def _on_divergence(self, sign: str, text: str) -> None:
        if not self._started.job.settings.stop_on_nan:
            self._record.warn(f"diverged:{sign}", f"{text}. See --stop-on-nan.")
        elif not self.state.ending:
            self.state.begin_stop(StopCause("stopped", Reason("diverged", text)))
        elif not (self.state.stop_cause and self.state.stop_cause.reason.kind == "diverged"):
            self._record.warn(f"diverged:{sign}", f"{text}.")

    def _on_started_over(self, signs: str) -> None:
        """Stop the run, unless it was stopped for this before and the user has resumed it as is."""
        if self.agent.is_retraining:
            return
        *earlier, attempt = self._record.manifest.attempts
        attempt = replace(attempt, resumed_from=None, ignored_checkpoint=attempt.resumed_from)
        self._record.update(attempts=[*earlier, attempt])
        text = f"the script did not resume, but started again: {signs}"
        if any(a.ignored_checkpoint and a.command == attempt.command for a in earlier[-1:]):
            self._record.warn("started_over", f"{text}.")
            return
        advice = "Have it load the checkpoint that it is given, or give other --resume-args."
        self.started_over = Reason("started_over", text, advice)
        if self.state.ending:
            self._record.warn("started_over", f"{text}.")
        else:
            cause = StopCause("stopped", self.started_over)
            self.state.kill(cause, "a save now would overwrite better work")

    def _join_nodes(self) -> "Nodes | None":
        if (node_info := self._started.job.node_info) is None:
            return None

        from guard.supervisor.multinode import Nodes

        return Nodes(
            self._started, node_info, self._record, self.state, self._requests, self._inbox.put
        )
