"""The owner's live runs, however they were started.

No driver lists a run that is still loading its data, or one that its user has parked. Its card is
not free for all that.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from guard.core import procfs
from guard.runs.folder import RecordError, RunFolder
from guard.runs.records import Peaks
from guard.service.cards import CHOOSING_VARIABLES

_LOADING_S = 120.0  # a run that has touched no card by then is taken to need none


class _Peaks(Struct):
    peaks: Peaks = field(default_factory=Peaks)


class Neighbour(NamedTuple):
    run: RunFolder
    pid: int  # of one of its processes
    chose_cards: bool

    def cards(self) -> list[str]:
        """The UUIDs of those that it has used, or may be about to."""
        status = self.run.read_status()
        if status is None or not procfs.running(self.pid):
            return []
        has_used = status.state == "parked" or any(gpu.vram_bytes for gpu in status.gpus)
        with suppress(RecordError):
            has_used = has_used or bool(self.run.read_manifest_as(_Peaks).peaks.vram_bytes)
        wants = has_used or self.chose_cards or status.elapsed_s < _LOADING_S
        return [gpu.uuid for gpu in status.gpus if wants]


def find_neighbours() -> list[Neighbour]:
    """This reads every process's environment, so it is not for each turn of a loop."""
    found: dict[str, Neighbour] = {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        if b"GUARD_RUN_DIR=" in procfs.read(f"/proc/{pid}/environ"):
            environment = procfs.environment(pid)
            run = RunFolder(Path(environment.get("GUARD_RUN_DIR", "/")))
            if os.path.exists(run.lock_file):
                chose_cards = any(map(environment.get, CHOOSING_VARIABLES))
                found.setdefault(str(run.path), Neighbour(run, pid, chose_cards))
    return list(found.values())
