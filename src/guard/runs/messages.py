"""Messages about checkpoints, from the workers to the supervisor.

A supervisor may outlive an upgrade, so each tag must keep its spelling.
"""

from msgspec import Struct

from guard.runs.records import Checkpoint


class CheckpointRecorded(Struct, tag="Recorded"):
    """A line was added to checkpoints.jsonl: a new checkpoint, or an update of an earlier one."""

    checkpoint: Checkpoint


class SaveActivity(Struct, tag="Saving"):
    """A save began, or the last one under way ended. A folder's save spans all its files."""

    active: bool


class OutputFolders(Struct, tag="Places"):
    """The existing folders that the run is known to write to, so that their disks are watched."""

    folders: list[str]


class WorldSize(Struct, tag="Ranks"):
    """How many ranks the run has, on all of its nodes."""

    world_size: int


class WarningMessage(Struct, tag="Trouble"):
    """A warning for the user. The supervisor gives each `kind` once."""

    kind: str
    message: str


class Progress(Struct, tag=True):
    """How far long work has come. Shown only while guard waits for it, at exit."""

    label: str
    done_bytes: int
    total_bytes: int


class CheckpointsStored(Struct, tag="Held"):
    """The numbers of the checkpoints in the store, and of those skipped since the last message."""

    numbers: list[int]
    skipped: list[int]


Message = (
    CheckpointRecorded
    | CheckpointsStored
    | SaveActivity
    | OutputFolders
    | WorldSize
    | WarningMessage
    | Progress
)
