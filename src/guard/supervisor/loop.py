"""The loop: messages in, signals and records out.

Only this changes a run's state, and nothing in it may block: drivers, disks and readers of output
are all behind threads or processes of their own.
"""

import signal
import time
from collections import deque
from typing import Any, NamedTuple

from guard.checkpoints.notices import Places, Recorded, Saving
from guard.core import clock, procfs
from guard.policy.gpus import unenforceable
from guard.policy.judge import Judge
from guard.policy.readings import URGENT_STOP_S, Readings, Verdict
from guard.runs.records import Checkpoint, Reason, State
from guard.sensors.tree_usage import TreeUsage
from guard.supervisor import roles, systemd
from guard.supervisor.control import Action, Reply, Request
from guard.supervisor.crew import Crew
from guard.supervisor.helpers import Diverged, Logged
from guard.supervisor.inbox import Inbox, Signalled
from guard.supervisor.journal import Journal
from guard.supervisor.launch import Launched
from guard.supervisor.pausing import Pause
from guard.supervisor.sampling import Measured, MemorySample, Sampler
from guard.supervisor.stopping import Stop
from guard.supervisor.terminal import Terminal
from guard.supervisor.tree import Tree, send

_GPU_OPTIONS = {"gpu-pause-temp", "gpu-abort-temp", "max-vram"}
_LATE_READING_S = 0.1  # the loop turns with each reading, and by itself only if none comes
_WITH_TERMINAL_LENT_S = 0.1
_EVIDENCE_S = 60  # torchrun can outlive a killed rank by 30 s

_BY_HAND = Reason("user", "guard pause was run", "Carry on with: guard resume")
_BY_TERMINAL = Reason("user", "suspended from its terminal")


class Cause(NamedTuple):
    """Why guard stopped the run."""

    state: State
    reason: Reason


class Loop:
    def __init__(self, run: Launched, inbox: Inbox, journal: Journal) -> None:
        self._run, self._inbox, self._journal = run, inbox, journal
        self._limits, self._child = run.manifest.limits, run.keeper.child_pid
        self._tree = Tree(run.keeper.roots)
        self._judge = Judge(self._limits)
        self._verdict = Verdict()
        self.readings = Readings()
        self._usage = usage = TreeUsage(run.keeper.roots, run.held_bytes)
        folder = str(run.folder.path)
        self._sampler = Sampler(self._limits, run.system, usage, run.cgroup, folder, inbox.post)
        run.gpus.pids, run.gpus.wake = lambda: usage.pids, lambda: inbox.post(None)
        run.keeper.listen(inbox.post)
        self.terminal = Terminal(run.streams, self._child)
        self.systemd = systemd.Systemd(systemd.own_variables())
        self.crew = Crew(run, journal, inbox.post)
        self._pause = Pause(self._tree, self.terminal, journal)
        settings = run.job.settings
        self._gpu_limits = {name for name in _GPU_OPTIONS & {*settings.given} if settings[name]}
        self._awaiting_foreground = self._folder_saving = False
        self._active_at_s = 0.0
        self._stop_after_stamp: str | None = None
        self.stop: Stop | None = None
        self.cause: Cause | None = None
        self.exit_codes: dict[int, int] = {}  # of the child and, in a stop, of the trainers
        self.interruption: tuple[float, signal.Signals] | None = None  # the last one passed on
        self._recent_pids: deque[list[int]] = deque(maxlen=_EVIDENCE_S)

    def run(self) -> None:
        """Return once the whole tree is gone."""
        self.systemd.ready(self._one_line())
        while not (self.stop and self.stop.done):
            wait_s = self._journal.status_due_in_s + _LATE_READING_S
            if self.terminal.lent:
                wait_s = min(wait_s, _WITH_TERMINAL_LENT_S)
            self.hear(self._inbox.take(wait_s))
            self._decide()
            self.terminal.reclaim()
            if self._journal.publish():
                self._each_second()
        self._sampler.close()
        self._run.gpus.close()

    @property
    def last_pids(self) -> set[int]:
        return {self._child}.union(*self._recent_pids)

    def hear(self, message: object) -> None:
        readings = self.readings
        match message:
            case MemorySample():
                readings.machine, readings.ram, readings.cpu_percent = message
            case Measured(ram):
                readings.ram = ram
            case Signalled(number):
                self._on_signal(number)
            case Request(action, answer):
                answer(self._on_request(action))
            case Places(folders):
                self._sampler.watch_disks_under(folders)
            case Saving(active):
                self._folder_saving, self._active_at_s = active, readings.active_s
            case Recorded(checkpoint):
                self.crew.hear(message)
                self._on_checkpoint(checkpoint)
            case Logged():
                self.crew.hear(message)
                self._active_at_s = readings.active_s
            case Diverged(text):
                self._on_divergence(text)
            case (str(report), *details):
                self._on_keeper(report, *details)
            case _:
                self.crew.hear(message)

    def _decide(self) -> None:
        readings, journal = self.readings, self._journal
        self._pause.account()
        readings.gpus, readings.disks = self._run.gpus.latest, self._sampler.disks
        readings.active_s = journal.elapsed_s - journal.paused_s
        readings.silent_s = readings.active_s - self._active_at_s
        verdict = self._judge.judge(readings, time.monotonic(), stopping=self.stop is not None)
        self._verdict = verdict
        if verdict.stop:
            self._begin_stop(Cause("stopped", verdict.stop))
        if self.stop:
            self._advance(self.stop, verdict)
        else:
            self._hold()
        if verdict.confirm_ram:
            self._sampler.measure_now()
        journal.observe(readings)
        for kind, message in verdict.warnings.items():
            journal.warn(kind, message)

    def _hold(self, *more: Reason) -> None:
        verdict, was_paused = self._verdict, self._pause.cause is not None
        if verdict.no_room:
            self._pause.end_reprieve()
        self._awaiting_foreground = self._awaiting_foreground and self.terminal.in_background
        causes = [*verdict.holds, *more]
        causes += [_BY_HAND] * self.readings.paused_by_hand
        causes += [_BY_TERMINAL] * self._awaiting_foreground
        # Freezing before measuring kept the worst overshoot to 35 MiB, against 282 the other way.
        self._pause.hold(causes, unannounced=verdict.confirm_ram)
        if causes and not was_paused:
            self.readings.several_ranks = roles.several_ranks(self._tree.pids())
            if any(cause.kind == "system_ram" for cause in causes):
                self._sampler.measure_now()  # to learn whose growth it was

    def _each_second(self) -> None:
        gpus, warn = self._run.gpus, self._journal.warn
        self.crew.each_second()
        (self.systemd.stopping if self.stop else self.systemd.alive)(self._one_line())
        if not self.stop:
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

    def _begin_stop(self, cause: Cause | None) -> Stop:
        """With no cause, the child has ended by itself and only its leftovers are swept."""
        if self.stop:
            return self.stop
        stop = self.stop = Stop(
            self._tree,
            grace_s=self._limits.grace_s,
            patterns=self._run.manifest.search.pattern,
            wake=lambda: self._inbox.post(None),
            report=self._on_stop_step,
        )
        self._pause.hand_over()
        if cause and self._child not in self.exit_codes and procfs.running(self._child):
            self.cause = cause
            stop.ask(self._child, signal.Signals[f"SIG{self._limits.stop_signal}"])
            self._run.keeper.tell("hurry")
            self.crew.hurry()
            self._journal.change_state("stopping", cause.reason)
            self._journal.event("stopping", cause.reason.message, cause.reason.kind)
            self._journal.voice.say(f"stopping: {cause.reason.message}.")
        self.terminal.reclaim(now=True)
        return stop

    def _advance(self, stop: Stop, verdict: Verdict) -> None:
        stop.folder_saving = self._folder_saving
        if verdict.no_room:
            stop.kill(f"there is no room to save: {verdict.no_room.message}")
        elif verdict.urgent:
            stop.within(URGENT_STOP_S)
        stop.advance()

    def _on_stop_step(self, step: str, message: str) -> None:
        if step == "unkillable":
            self._journal.warn(step, message)
            return
        self._journal.event(step, message)
        if step == "signal":
            self._run.keeper.tell("asked")
        elif step == "killed" and self._run.cgroup:
            self._run.cgroup.kill()
        if step in ("waiting", "killed"):
            self._journal.voice.mention(f"{message}.")

    def _on_keeper(self, report: str, *details: Any) -> None:
        if report == "output":
            self._active_at_s = self._journal.elapsed_s - self._journal.paused_s
        elif report == "trouble":
            self._journal.warn(*details)
        elif report == "suspended":
            self._on_child_suspended(*details)
        elif report == "exit":
            pid, code = details
            if pid == self._child or (self.stop and pid in self.stop.trainers):
                self.exit_codes[pid] = code
                self._begin_stop(None)

    def _on_checkpoint(self, checkpoint: Checkpoint) -> None:
        newest = self._journal.manifest.checkpoints[-1]
        if checkpoint.number != newest.number or not checkpoint.present:
            return  # news of an older one
        self._active_at_s = self.readings.active_s
        if checkpoint.state in ("torn", "missed") or checkpoint.role == "artifact":
            return
        path = str(self._run.folder.resolve(checkpoint.path))
        self.readings.last_save = path, checkpoint.size_bytes or 0
        if self._stop_after_stamp and checkpoint.written_at >= self._stop_after_stamp:
            reason = Reason("user", "guard stop --after-checkpoint was run")
            self._begin_stop(Cause("interrupted", reason))

    def _on_divergence(self, message: str) -> None:
        self.crew.keep_old_copies = self._run.job.settings["stop-on-nan"]
        if self.crew.keep_old_copies and not self.stop:
            advice = "Go back to an earlier checkpoint with: guard branch RUN@STEP"
            self._begin_stop(Cause("stopped", Reason("diverged", message, advice)))
        else:
            self._journal.warn("diverged", f"{message}. See --stop-on-nan.")

    def _on_signal(self, number: signal.Signals) -> None:
        if number == signal.SIGWINCH:
            self.terminal.resize()
            return
        self._journal.event("signal", f"guard received {number.name}")
        if number == signal.SIGTERM:
            self._begin_stop(Cause("interrupted", Reason("signal", "guard received SIGTERM")))
        elif self.stop:
            if number in (signal.SIGINT, signal.SIGQUIT):
                self.stop.kill("Ctrl-C cut the grace short")
        elif number == signal.SIGTSTP:
            if self._pause.frozen:
                self._suspend(number)
            else:
                self.terminal.forward(number)  # guard follows if the child does stop
        elif number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            self.terminal.forward(number)
            self.interruption = time.monotonic(), number
            self._pause.reprieve()
        elif stat := procfs.stat(self._child):
            send(number, [(self._child, stat)])

    def _on_child_suspended(self, number: signal.Signals) -> None:
        if number == signal.SIGTSTP and not self.stop:
            self._suspend(number)
        elif number != signal.SIGTSTP and self.terminal.in_background:
            if not self.stop:
                self._awaiting_foreground = True
                self._suspend(number)
        elif not self._pause.frozen:
            self.terminal.lend()
            self.terminal.forward(signal.SIGCONT)

    def _suspend(self, number: signal.Signals) -> None:
        """No limit holds while guard is stopped, so the whole tree stops with it."""
        self._pause.end_reprieve()
        self._hold(_BY_TERMINAL)
        self._journal.recorder.flush(timeout_s=0.5)
        self.terminal.suspend(number)

    def _on_request(self, action: Action) -> Reply:
        if action in ("stop", "kill"):
            stop = self._begin_stop(Cause("interrupted", Reason("user", "guard stop was run")))
            if action == "kill":
                stop.kill("guard stop --now was run")
            return Reply("stopping")
        if self.stop:
            return Reply("the run is ending already", ok=action == "stop-after-checkpoint")
        if action == "stop-after-checkpoint":
            self._stop_after_stamp = self._stop_after_stamp or clock.stamp()
            self.crew.hurry()
            self._journal.event("stop_requested", "to stop after the next checkpoint", "user")
            but = ", but it is paused now" if self._pause.cause else ""
            return Reply(f"stopping after the next checkpoint{but}")
        return self._by_hand(pause=action == "pause")

    def _by_hand(self, *, pause: bool) -> Reply:
        was_paused, self.readings.paused_by_hand = self._pause.cause is not None, pause
        self._pause.end_reprieve()
        self._hold()
        if pause:
            timeouts = "; its ranks' collectives time out even so, NCCL's after 10 min"
            return Reply("paused" + timeouts * self.readings.several_ranks)
        if cause := self._pause.cause:
            return Reply(f"still paused: {cause.message}. {cause.advice or ''}".strip(), ok=False)
        return Reply("resumed" if was_paused else "running already")
