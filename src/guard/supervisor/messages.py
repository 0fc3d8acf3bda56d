"""Every message that the supervisor's loop can receive. `LoopMessage` is their union.

Those that worker processes send are in runs/messages.py.
"""

import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from guard.policy.readings import Disk, Heat, MachineRam, Ram
from guard.runs.agent_reports import Report, TrainerProgress
from guard.runs.messages import Message, WarningMessage
from guard.runs.records import Gpu, Stack

if TYPE_CHECKING:
    from guard.supervisor.peers import Peer

# From the samplers.


class RamReading(Struct):
    """The cheap, frequent reading of RAM and CPU. What could not be read is None."""

    machine: MachineRam | None = None
    ram: Ram | None = None
    cpu_percent: float | None = None
    pids: list[int] = []


class RamMeasured(Struct):
    """The costly, exact reading of the tree's RAM."""

    ram: Ram


class GpuReading(Struct):
    cards: list[Gpu] = []
    problem: str | None = None  # why a driver that is installed cannot be used
    hung: bool = False  # the driver does not answer, so the cards have no figures


class HeatReading(Struct):
    heat: Heat


class DiskReading(Struct):
    disks: list[Disk]


# From the keeper.


class ProcessExited(Struct):
    pid: int
    returncode: int | None  # negative for a signal; None for an attached process


class ChildSuspended(Struct):
    """Job control has stopped the child."""

    number: signal.Signals


class OutputSeen(Struct):
    """The tree has printed something. Sent only under --stall-timeout."""


class OutputDrained(Struct):
    """All of the ended tree's output is in the log."""

    tail: str


class OutputFlushed(Struct):
    """All of the ended tree's output has also gone to guard's stdout and stderr."""


# From the agent.


class AgentReported(Struct):
    pid: int
    report: Report


class Stepped(Struct):
    """A trainer has taken more steps, or has ended."""

    pid: int
    progress: TrainerProgress
    is_live: bool


class StacksRead(Struct):
    stacks: list[Stack]


class ReportsRead(Struct):
    """The ended tree's last report has been put on the queue."""


# From users and the daemon.


class Signalled(Struct):
    """guard has received a signal."""

    number: signal.Signals


Action = Literal[
    "pause",
    "release-gpu",
    "resume",
    "stop",
    "stop-after-checkpoint",
    "kill",
    "snapshot",
    "park",  # the queue's own release-gpu, which only "unpark" undoes
    "unpark",
]


class Reply(Struct, frozen=True):
    message: str
    ok: bool = True


STOPPING = Reply("stopping")  # the reply to "stop" and "kill", unless the tree has ended already


class ControlRequest(Struct):
    """A command such as `guard pause`, which waits until `answer` is called."""

    action: Action
    answer: Callable[[Reply], None]

    @property
    def asks_to_stop(self) -> bool:
        return self.action in ("stop", "stop-after-checkpoint", "kill")


# From the supervisor's other threads.


class VramMoveBegan(Struct):
    """The worker that parks or restores the run is ready, and needs the tree to run."""


class VramMoveEnded(Struct):
    status: int | None  # the worker's exit status; None if it hung or was killed
    problem: str
    record: bytes | None  # the content of the run's `.parked` file, if it is parked now


class PeersChanged(Struct):
    """New heartbeats from the run's other nodes."""

    peers: "dict[int, Peer]"


class WorkerEnded(Struct):
    pid: int
    finished: bool  # or else it died


class Recheck(Struct):
    """Carries nothing: something that the loop is waiting for may be done."""


LoopMessage = (
    RamReading
    | RamMeasured
    | GpuReading
    | HeatReading
    | DiskReading
    | ProcessExited
    | ChildSuspended
    | OutputSeen
    | OutputDrained
    | OutputFlushed
    | AgentReported
    | Stepped
    | StacksRead
    | ReportsRead
    | Signalled
    | ControlRequest
    | VramMoveBegan
    | VramMoveEnded
    | PeersChanged
    | WorkerEnded
    | Recheck
    | Message
)

# Puts a message on the loop's queue. Any thread may call it, and it never blocks.
Post = Callable[[LoopMessage], None]


def from_keeper(report: tuple[Any, ...]) -> LoopMessage:
    """The message for one of the keeper's reports, which are plain tuples (process/reaper.py)."""
    match report:
        case "exit", pid, returncode:
            return ProcessExited(pid, returncode)
        case "suspended", number:
            return ChildSuspended(signal.Signals(number))
        case ("output",):
            return OutputSeen()
        case "drained", tail:
            return OutputDrained(tail.decode(errors="replace"))
        case ("flushed",):
            return OutputFlushed()
        case "trouble", kind, message:
            return WarningMessage(kind, message)
        case _:  # the keeper is of a later release
            return Recheck()
