"""What the supervisor does for `guard pause`, `resume` and `stop`, and for the daemon."""

from typing import assert_never

from guard.core import clock
from guard.process.tree import has_several_ranks
from guard.runs.good import is_healthy, is_own, most_surely_own
from guard.runs.records import Checkpoint, Reason
from guard.supervisor.messages import STOPPING, Action, ControlRequest, Reply
from guard.supervisor.parking import PARKED_BY_HAND, PARKED_BY_QUEUE
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.state import RunState, StopCause
from guard.supervisor.workers import Workers

STOPPED_BY_HAND = StopCause("interrupted", Reason("user", "guard stop was run"))


class RequestHandler:
    def __init__(self, state: RunState, record: LiveRecord, workers: Workers) -> None:
        self._state, self._record, self._workers = state, record, workers
        self._stop_after_checkpoint_since: str | None = None

    def on_request(self, request: ControlRequest) -> None:
        if reply := self._act(request.action):
            request.answer(reply)
        elif request.action == "snapshot":
            self._state.snapshots.on_user_request(request.answer)
        else:
            self._state.parking.answer_when_settled(request.answer)

    def on_whole_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Stop the run, if `guard stop --after-checkpoint` was waiting for this."""
        since = self._stop_after_checkpoint_since
        if not since or checkpoint.written_at < since or not is_own(checkpoint):
            return
        if not is_healthy(checkpoint):
            message = "the save that guard stop --after-checkpoint waited for has NaN weights."
            self._record.warn("stop_waits", f"{message} It waits on for a good one.")
            return
        own = most_surely_own([*self._record.manifest.checkpoints, checkpoint])
        if checkpoint not in own:
            return
        # Weights alone, such as best.pt, do not save a run that has resume points.
        resumable = any(c.role == "resume" for c in own)
        if checkpoint.role == "resume" or not resumable:
            reason = Reason("user", "guard stop --after-checkpoint was run")
            self._state.begin_stop(StopCause("interrupted", reason))

    def _act(self, action: Action) -> Reply | None:
        """Returns None if the reply has to wait for a snapshot, or for VRAM to move."""
        state = self._state
        if state.ending and action not in ("stop", "kill"):
            return Reply("the run is ending already", ok=action == "stop-after-checkpoint")
        match action:
            case "stop":
                state.begin_stop(STOPPED_BY_HAND)
                return STOPPING
            case "kill":
                state.kill(STOPPED_BY_HAND, "guard stop --now was run")
                return STOPPING
            case "stop-after-checkpoint":
                return self._stop_after_checkpoint()
            case "snapshot":
                is_paused = state.pause.reason is not None
                return (
                    Reply("it is paused, and so can save nothing", ok=False) if is_paused else None
                )
            case "pause":
                return self._pause()
            case "resume":
                return self._resume()
            case "release-gpu":
                return self._park(PARKED_BY_HAND)
            case "park":
                return self._park(PARKED_BY_QUEUE)
            case "unpark":
                state.parking.requests.discard(PARKED_BY_QUEUE)
                return Reply("no longer parked by the queue")
            case _:
                assert_never(action)

    def _stop_after_checkpoint(self) -> Reply:
        self._stop_after_checkpoint_since = self._stop_after_checkpoint_since or clock.stamp()
        self._workers.hurry()
        self._record.event("stop_requested", "to stop after the next checkpoint", "user")
        but = ", but it is paused now" if self._state.pause.reason else ""
        return Reply(f"stopping after the next checkpoint{but}")

    def _park(self, reason: Reason) -> Reply | None:
        if self._state.is_attached:
            text = "cannot park an attached process: it could not go on if guard had to leave"
            return Reply(text, ok=False)
        if has_several_ranks(self._state.tree.pids()):
            return Reply("cannot park it: a job of several ranks would hang in NCCL", ok=False)
        self._state.parking.requests.add(reason)
        return None

    def _pause(self) -> Reply:
        state = self._state
        state.paused_by_hand = True
        state.pause.end_brief_run()
        state.update_pause()
        if state.several_ranks:
            return Reply("paused; its ranks' collectives time out even so, NCCL's after 10 min")
        return Reply("paused")

    def _resume(self) -> Reply | None:
        state, was_paused = self._state, self._state.pause.reason is not None
        state.paused_by_hand = False
        state.parking.requests.discard(PARKED_BY_HAND)
        state.update_pause()
        if state.parking.active and not state.parking.requests:
            return None
        if reason := state.pause.reason:
            return Reply(f"still paused: {reason.message}. {reason.advice or ''}".strip(), ok=False)
        return Reply("resumed" if was_paused else "running already")
