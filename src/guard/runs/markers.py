"""Private files in a run's folder that one part of guard leaves for another.

A training script imports this, so it needs only the standard library.
"""

from contextlib import suppress
from pathlib import Path

REPLAYS_FOLDER = ".replays"

PENDING_BACKUP = (
    ".put-back.json"  # there while its checkpoints are stored, and a guest writes among them
)
_SEED = ".seed"


def record_seed(run_path: Path, seed: int) -> None:
    """The first stands, as a script may seed again for each epoch or attempt."""
    with suppress(OSError), open(run_path / _SEED, "x") as file:
        file.write(str(seed))


def recorded_seed(run_path: Path) -> int | None:
    try:
        return int((run_path / _SEED).read_bytes())
    except (OSError, ValueError):
        return None
