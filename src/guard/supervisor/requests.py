"""What guard does when another terminal, or the daemon, asks."""

from guard.core import clock
from guard.policy.readings import Readings
from guard.runs.records import Checkpoint, Reason
from guard.supervisor import roles
from guard.supervisor.control import Action, Reply, Request
from guard.supervisor.course import Cause, Course
from guard.supervisor.crew import Crew
from guard.supervisor.journal import Journal
from guard.supervisor.parking import BY_HAND, BY_QUEUE

STOPPED_BY_HAND = Cause("interrupted", Reason("user", "guard stop was run"))


class Requests:
    def __init__(self, course: Course, journal: Journal, crew: Crew, readings: Readings) -> None:
        self._course, self._journal, self._crew, self._readings = course, journal, crew, readings
        self._stop_after_stamp: str | None = None

    def on_request(self, request: Request) -> None:
        if reply := self._act(request.action):
            request.answer(reply)
        else:
            self._course.parking.when_settled(request.answer)

    def on_good_checkpoint(self, checkpoint: Checkpoint) -> None:
        if not self._stop_after_stamp or checkpoint.written_at < self._stop_after_stamp:
            return
        # Weights alone, such as best.pt, do not save a run that has resume points.
        resumable = any(c.role == "resume" for c in self._journal.manifest.checkpoints)
        if checkpoint.owner == "run" and (checkpoint.role == "resume" or not resumable):
            reason = Reason("user", "guard stop --after-checkpoint was run")
            self._course.begin_stop(Cause("interrupted", reason))

    def _act(self, action: Action) -> Reply | None:
        """None if the answer has to wait for VRAM to move."""
        course = self._course
        if action == "stop":
            course.begin_stop(STOPPED_BY_HAND)
        elif action == "kill":
            course.kill(STOPPED_BY_HAND, "guard stop --now was run")
        elif course.ending:
            return Reply("the run is ending already", ok=action == "stop-after-checkpoint")
        elif action == "stop-after-checkpoint":
            return self._stop_after_checkpoint()
        elif action in ("release-gpu", "park"):
            return self._park(BY_QUEUE if action == "park" else BY_HAND)
        elif action == "unpark":
            course.parking.wishes.discard(BY_QUEUE)
            return Reply("no longer parked by the queue")
        else:
            return self._pause() if action == "pause" else self._resume()
        return Reply("stopping")

    def _stop_after_checkpoint(self) -> Reply:
        self._stop_after_stamp = self._stop_after_stamp or clock.stamp()
        self._crew.hurry()
        self._journal.event("stop_requested", "to stop after the next checkpoint", "user")
        but = ", but it is paused now" if self._course.pause.cause else ""
        return Reply(f"stopping after the next checkpoint{but}")

    def _park(self, wish: Reason) -> Reply | None:
        if roles.several_ranks(self._course.tree.pids()):
            return Reply("cannot park it: a job of several ranks would hang in NCCL", ok=False)
        self._course.parking.wishes.add(wish)
        return None

    def _pause(self) -> Reply:
        self._course.paused_by_hand = True
        self._course.pause.end_reprieve()
        self._course.hold()
        timeouts = "; its ranks' collectives time out even so, NCCL's after 10 min"
        return Reply("paused" + timeouts * self._readings.several_ranks)

    def _resume(self) -> Reply | None:
        course, was_paused = self._course, self._course.pause.cause is not None
        course.paused_by_hand = False
        course.parking.wishes.discard(BY_HAND)
        course.hold()
        if course.parking.active and not course.parking.wishes:
            return None
        if cause := course.pause.cause:
            return Reply(f"still paused: {cause.message}. {cause.advice or ''}".strip(), ok=False)
        return Reply("resumed" if was_paused else "running already")
