"""How long a run's end waits for what passes its record on."""

import os
from contextlib import suppress

from guard.runs.folder import RecordError, RunFolder

_BEFORE_A_REQUEUE_S = 10.0


def patience_at_exit_s(run: RunFolder, usual_s: float) -> float:
    """A Slurm job that is being ended has seconds to requeue in. Its next round sends the rest."""
    with suppress(RecordError):
        reason = run.read_manifest().reason
        if "SLURM_JOB_ID" in os.environ and reason and reason.kind == "signal":
            return _BEFORE_A_REQUEUE_S
    return usual_s
