"""One save that is not yet recorded, and how long to wait for it. Times are monotonic."""

from msgspec import Struct

from guard.checkpoints.units import Snapshot
from guard.core.units import MIB
from guard.runs.records import Checkpoint

# How long files must lie unchanged before they are read.
CLOSED_S = 0.02  # longer than a tick of the clock that dates them, so that a rewrite shows
FINISHED_S = 0.25  # a folder with its trainer's last file; or a file that was never heard closing
FOLDER_S = 2.0  # any other folder, as another file may follow
TORN_FILE_S = 3.0  # a writer outside the tree, or one that opens the file again, may go on
TORN_FOLDER_S = 600.0  # gathering an optimizer's state from all ranks can take minutes

# How long a save counts as under way. Past these, it is a log or has been abandoned.
_IDLE_FILE_S = 10.0
_IDLE_FOLDER_S = 30.0
_SMALL_SAVE_S = 60.0
_SLOWEST_BYTES_S = MIB
_LONGEST_SAVE_S = 900.0


class Pending(Struct, kw_only=True):
    snapshot: Snapshot | None
    first_seen_s: float
    changed_s: float
    due_s: float = 0.0
    previous: Checkpoint | None = None  # the version that this may turn out to be
    created: bool = False  # heard being created, so it overwrote nothing
    closed: bool = False  # heard being closed or renamed into place
    moved: bool = False  # heard being renamed away
    torn: bool = False  # as it now stands
    foreign: bool = False  # another run's
    reading: bool = False
    final_tries: int = 0

    def update(self, snapshot: Snapshot | None, now_s: float) -> None:
        if snapshot is not None and snapshot != self.snapshot:
            self.snapshot, self.changed_s, self.torn = snapshot, now_s, False

    def is_under_way(self, now_s: float) -> bool:
        if self.snapshot is None or self.reading or self.foreign:
            return False
        if self.snapshot.is_file and self.torn and self.closed:
            return False
        idle_s = _IDLE_FILE_S if self.snapshot.is_file else _IDLE_FOLDER_S
        longest_s = min(
            _LONGEST_SAVE_S, _SMALL_SAVE_S + self.snapshot.size_bytes / _SLOWEST_BYTES_S
        )
        return now_s - self.changed_s < idle_s and now_s - self.first_seen_s < longest_s

    def look_again(self, now_s: float, latest_s: float = float("inf")) -> None:
        """Ever more rarely, so that a file held open for the whole run costs next to nothing."""
        longest_s = _IDLE_FILE_S / 4 if self.is_under_way(now_s) else 30.0
        wait_s = min(longest_s, max(0.1, (now_s - self.first_seen_s) / 10))
        self.due_s = min(latest_s, now_s + wait_s)
