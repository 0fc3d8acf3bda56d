"""The register of the user's runs folders, which lets a command find them from anywhere.

Each entry is a file that holds one path, so writers need no lock. The register is a convenience:
a failure to read or write it is never an error.
"""

import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from guard.core.atomic import write_atomic
from guard.runs.state import state_folder

_FOLDER = "projects"


def register(runs_dir: Path) -> None:
    state, path = state_folder(), os.fsencode(runs_dir)
    entry = state / _FOLDER / sha256(path).hexdigest()[:32]
    with suppress(OSError):
        nearest = next(folder for folder in entry.parents if os.path.exists(folder))
        # Under sudo the home may be another user's, whose queue could not use a folder of root's.
        if is_own(nearest) and not (entry.exists() and entry.read_bytes() == path):
            state.mkdir(mode=0o700, parents=True, exist_ok=True)
            entry.parent.mkdir(mode=0o700, exist_ok=True)
            write_atomic(entry, path, sync=False, mode=0o600)


def is_own(folder: Path) -> bool:
    """Whether it exists, and belongs to this user."""
    try:
        return folder.stat().st_uid == os.geteuid()
    except OSError:
        return False


def registered(*, forget_missing: bool = False) -> list[Path]:
    """The runs folders that exist, of every machine that shares this home.

    `forget_missing` spares those that another machine registered, since that may still see them.
    """
    state, found = state_folder(), set()
    with suppress(OSError):
        for entry in state.parent.glob(f"*/{_FOLDER}/[!.]*"):
            with suppress(OSError):
                path = os.fsdecode(entry.read_bytes())
                if os.path.isdir(path):
                    found.add(Path(os.path.realpath(path)))
                elif forget_missing and entry.is_relative_to(state):
                    entry.unlink()
    return sorted(found)
