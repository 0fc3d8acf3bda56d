"""The protocol between a supervisor and its workers: one JSON value on each line.

A worker reads `WorkerArgs` and then `WorkerOrder`s from stdin, and writes each `Message` to
`MESSAGE_FD`. A supervisor may outlive an upgrade, so each order and tag must keep its spelling.
"""

from typing import Any, Literal

from msgspec import Struct

from guard.runs.records import Checkpoint, Manifest, Metrics

MESSAGE_FD = 3  # not stdout, which libraries print to

WorkerOrder = Literal[
    "hurry",  # to the tracker: a stop is near. To the storer: compress no more
    "finish",  # the attempt has ended: do the last of the work, and exit
    "look",  # to the storer: store the new checkpoints, and answer `Idle`
    "complete",  # as "finish", for a run that has completed
    "mark",  # to the storer: store no more, note in the ledger what is stored, and exit
    "leave",  # to the storer: exit until there is more to do
]


class WorkerArgs(Struct):
    run: str  # the run folder
    manifest: Manifest
    keeper_pid: int
    details: Any = None  # particular to the task


class CheckpointRecorded(Struct, tag="Recorded"):
    """A line was added to checkpoints.jsonl: a new checkpoint, or an update of an earlier one."""

    checkpoint: Checkpoint


class SaveActivity(Struct, tag="Saving"):
    """A save began, or the last one under way ended. A folder's save spans all its files."""

    active: bool


class OutputFolders(Struct, tag="Places"):
    """The existing folders that the run is known to write to, so that their disks are watched."""

    folders: list[str]
    doubted: list[str] = []  # those of them whose last save is of unknown owner


class WorldSize(Struct, tag="Ranks"):
    """How many ranks the run has, on all of its nodes."""

    world_size: int


class WarningMessage(Struct, tag="Trouble"):
    """A warning for the user. The supervisor gives each `kind` once."""

    kind: str
    message: str
    traceback: str | None = None  # if the cause is an error in guard


class Progress(Struct, tag=True):
    """How far long work has come. Shown only while guard waits for it, at exit."""

    label: str
    done_bytes: int
    total_bytes: int


class CheckpointsStored(Struct, tag="Held"):
    """The numbers of the checkpoints in the store, and of those skipped since the last message."""

    numbers: list[int]
    skipped: list[int]


class SnapshotsChecked(Struct, tag=True):
    """The one snapshot that is kept, and why a newer one was not."""

    snapshot: Checkpoint | None
    problem: str | None = None


class ManifestPatch(Struct, tag="Patch"):
    """New values for fields of the manifest."""

    fields: dict[str, Any]


class MetricsLogged(Struct, tag="Logged"):
    metrics: Metrics


class Diverged(Struct, tag=True):
    """The loss has become NaN or infinite."""

    message: str


class StartedOver(Struct, tag=True):
    """The script was told to resume, and began to train from the start."""

    signs: str


class Idle(Struct, tag=True):
    """The storer has carried out its last order."""


class Finished(Struct, tag=True):
    """A worker's last message, unless it dies."""


Message = (
    CheckpointRecorded
    | CheckpointsStored
    | SnapshotsChecked
    | SaveActivity
    | OutputFolders
    | WorldSize
    | WarningMessage
    | Progress
    | ManifestPatch
    | MetricsLogged
    | Diverged
    | StartedOver
    | Idle
    | Finished
)
