"""What guard does when another terminal, or the daemon, asks."""

from guard.core import clock
from guard.policy.readings import Readings
from guard.process import tree
from guard.runs.records import Checkpoint, Reason
from guard.supervisor.control import Action, ControlRequest, Reply
from guard.supervisor.parking import BY_HAND, BY_QUEUE
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.state import RunState, StopCause
from guard.supervisor.workers import Workers

STOPPED_BY_HAND = StopCause("interrupted", Reason("user", "guard stop was run"))


class Requests:
    def __init__(
        self, run_state: RunState, live_record: LiveRecord, workers: Workers, readings: Readings
    ) -> None:
        self._run_state, self._live_record, self._workers, self._readings = (
            run_state,
            live_record,
            workers,
            readings,
        )
        self._stop_after_stamp: str | None = None

    def on_request(self, request: ControlRequest) -> None:
        if reply := self._act(request.action):
            request.answer(reply)
        else:
            self._run_state.parking.when_settled(request.answer)

    def on_good_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not self._stop_after_stamp or checkpoint.written_at < self._stop_after_stamp:
            return
        # Weights alone, such as best.pt, do not save a run that has resume points.
        resumable = any(c.role == "resume" for c in self._live_record.manifest.checkpoints)
        if checkpoint.owner == "run" and (checkpoint.role == "resume" or not resumable):
            reason = Reason("user", "guard stop --after-checkpoint was run")
            self._run_state.begin_stop(StopCause("interrupted", reason))

    def _act(self, action: Action) -> Reply | None:
        """None if the answer has to wait for VRAM to move."""
        run_state = self._run_state
        if action == "stop":
            run_state.begin_stop(STOPPED_BY_HAND)
        elif action == "kill":
            run_state.kill(STOPPED_BY_HAND, "guard stop --now was run")
        elif run_state.ending:
            return Reply("the run is ending already", ok=action == "stop-after-checkpoint")
        elif action == "stop-after-checkpoint":
            return self._stop_after_checkpoint()
        elif action in ("release-gpu", "park"):
            return self._park(BY_QUEUE if action == "park" else BY_HAND)
        elif action == "unpark":
            run_state.parking.wishes.discard(BY_QUEUE)
            return Reply("no longer parked by the queue")
        else:
            return self._pause() if action == "pause" else self._resume()
        return Reply("stopping")

    def _stop_after_checkpoint(self) -> Reply:
        self._stop_after_stamp = self._stop_after_stamp or clock.stamp()
        self._workers.hurry()
        self._live_record.event("stop_requested", "to stop after the next checkpoint", "user")
        but = ", but it is paused now" if self._run_state.pause.cause else ""
        return Reply(f"stopping after the next checkpoint{but}")

    def _park(self, wish: Reason) -> Reply | None:
        if tree.has_several_ranks(self._run_state.tree.pids()):
            return Reply("cannot park it: a job of several ranks would hang in NCCL", ok=False)
        self._run_state.parking.wishes.add(wish)
        return None

    def _pause(self) -> Reply:
        self._run_state.paused_by_hand = True
        self._run_state.pause.end_reprieve()
        self._run_state.hold()
        timeouts = "; its ranks' collectives time out even so, NCCL's after 10 min"
        return Reply("paused" + timeouts * self._readings.several_ranks)

    def _resume(self) -> Reply | None:
        run_state, was_paused = self._run_state, self._run_state.pause.cause is not None
        run_state.paused_by_hand = False
        run_state.parking.wishes.discard(BY_HAND)
        run_state.hold()
        if run_state.parking.active and not run_state.parking.wishes:
            return None
        if cause := run_state.pause.cause:
            return Reply(f"still paused: {cause.message}. {cause.advice or ''}".strip(), ok=False)
        return Reply("resumed" if was_paused else "running already")
