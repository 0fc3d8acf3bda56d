"""Private files in a run's folder that one part of guard leaves for another.

A training script imports this, so it needs only the standard library.
"""

from contextlib import suppress
from pathlib import Path

REPLAYS_FOLDER = ".replays"  # in the runs folder: the scratch checkouts of replays
REPLAY_LINK = ".run"  # in one of those: a link to the run that uses it
PINS_FOLDER = ".pins"  # in the runs folder: the pinned code of queued jobs

ORIGIN_FILE = ".pulled.json"  # says which remote the run came from
DISOWNED = ".not-own"  # lists the files that were seen to be written by others
PENDING_BACKUP = ".put-back.json"  # lists checkpoints that are stored, and yet to be put back
SELF_RESUMING = ".self-resuming"  # the script has asked guard or Orbax for its checkpoint
_SEED = ".seed"


def record_seed(run_path: Path, seed: int) -> None:
    """Only the first seed is kept, as a script may seed again for each epoch or attempt."""
    with suppress(OSError), open(run_path / _SEED, "x") as file:
        file.write(str(seed))


def recorded_seed(run_path: Path) -> int | None:
    try:
        return int((run_path / _SEED).read_bytes())
    except (OSError, ValueError):
        return None


def is_self_resuming(run_path: Path) -> bool:
    """Whether the run's script has asked for its checkpoint, so needs no resume arguments."""
    return (run_path / SELF_RESUMING).exists()


def inherit_self_resuming(original_path: Path, run_path: Path) -> None:
    """Copy the marker to a branch or a replay, which may crash before its script sets it."""
    if is_self_resuming(original_path):
        (run_path / SELF_RESUMING).touch()
