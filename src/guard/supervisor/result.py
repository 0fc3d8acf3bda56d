"""How an attempt ended: its state, its reason, guard's exit status, and the last words."""

import os
import signal
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from guard.core import clock
from guard.core.text import plural
from guard.core.units import format_duration
from guard.runs.checkpoints import artifact_hashes, last_good, read_checkpoints
from guard.runs.markers import recorded_seed
from guard.runs.records import Attempt, Event, Manifest, Reason, State
from guard.runs.run import RunFolder

LIMIT_EXIT_CODE = 124


class AttemptResult(NamedTuple):
    state: State
    reason: Reason | None
    returncode: int | None  # the child's, negative for a signal
    ended_at: str
    duration_s: float
    paused_s: float
    other_nodes_code: int | None = None  # if it was another node that failed

    @property
    def child_exit_code(self) -> int | None:
        code = self.returncode
        return code if code is None or code >= 0 else 128 - code

    @property
    def exit_code(self) -> int | None:
        if self.state == "stopped":
            return LIMIT_EXIT_CODE
        return self.other_nodes_code or self.child_exit_code

    @property
    def by_sigint(self) -> bool:
        return self.returncode == -signal.SIGINT and self.state != "stopped"


def closed_attempts(live: Manifest, ending: AttemptResult) -> list[Attempt]:
    attempt = replace(
        live.attempts[-1],
        state=ending.state,
        reason=ending.reason,
        exit_code=ending.exit_code,
        child_exit_code=ending.child_exit_code,
        ended_at=ending.ended_at,
        duration_s=round(ending.duration_s, 3),
        paused_s=round(ending.paused_s, 3),
    )
    return [*live.attempts[:-1], attempt]


def final_manifest(run: RunFolder, live: Manifest, ending: AttemptResult) -> Manifest:
    """`live`, with the attempt closed and every checkpoint listed."""
    try:
        recorded = read_checkpoints(run)
    except OSError:
        recorded = []
    # The live list has what a full disk kept out of the ledger.
    by_number = {c.number: c for c in (*live.checkpoints, *recorded)}
    checkpoints = [by_number[number] for number in sorted(by_number)]
    attempts = closed_attempts(live, ending)
    return replace(
        live,
        state=ending.state,
        reason=ending.reason,
        exit_code=ending.exit_code,
        ended_at=ending.ended_at,
        duration_s=round(sum(a.duration_s or 0 for a in attempts), 3),
        seed=recorded_seed(run.path) if live.seed is None else live.seed,
        checkpoints=checkpoints,
        artifact_hashes=artifact_hashes(checkpoints),
        attempts=attempts,
    )


def ended_event(manifest: Manifest) -> Event:
    reason = manifest.reason
    return Event(
        time=clock.stamp(),
        attempt=manifest.attempts[-1].number,
        event="ended",
        kind=reason.kind if reason else None,
        message=f"{manifest.state}: {reason.message}" if reason else manifest.state,
    )


def closing_message(run: RunFolder, manifest: Manifest) -> list[str]:
    """What happened, and what is left to show for it."""
    duration = format_duration(manifest.attempts[-1].duration_s or 0)
    if manifest.reason is None:
        harvest = "" if manifest.node else f" {_harvest(run, manifest)}"
        return [f"{manifest.state} in {duration}.{harvest}"]
    lines = [f"{manifest.state} after {duration}: {manifest.reason.message.rstrip('.')}."]
    lines += filter(None, [manifest.reason.advice])
    if manifest.node:  # only node 0 knows of the checkpoints
        return lines
    lines.append(_loss(run, manifest))
    good = last_good(manifest.checkpoints)
    if good and good.role == "resume" and manifest.reason.kind != "diverged":
        again = f"the same guard exec --run-id {run.id} on each node."
        lines.append(
            "Carry on with" + (f" {again}" if manifest.nodes else f": guard resume {run.id}")
        )
    return lines


def _harvest(run: RunFolder, manifest: Manifest) -> str:
    if not manifest.checkpoints:
        return "No checkpoint was seen; if it saved any, see --watch and --pattern."
    torn = sum(c.state == "torn" and c.present for c in manifest.checkpoints)
    newest = _shown(run, manifest.checkpoints[-1].path)
    count = plural(len(manifest.checkpoints), "checkpoint") + f", {torn} torn" * bool(torn)
    return f"{count}; the last is {newest}."


def _loss(run: RunFolder, manifest: Manifest) -> str:
    good = last_good(manifest.checkpoints)
    if good is None:
        seen = "intact checkpoint is left" if manifest.checkpoints else "checkpoint was seen"
        return f"No {seen}, so {format_duration(manifest.duration_s or 0)} of work is lost."
    attempt = manifest.attempts[-1]
    ended_s = clock.epoch_s(attempt.stopping_at or attempt.ended_at or attempt.started_at)
    lost_s = min(max(0.0, ended_s - clock.epoch_s(good.written_at)), attempt.duration_s or 0)
    step = "" if good.step is None else f", step {good.step}"
    where = _shown(run, good.path) + " (in the store)" * (not good.present)
    loss = f"the {format_duration(lost_s)} since is lost" if lost_s else "no work is lost"
    return f"Last good checkpoint: {where}{step}; {loss}."


def _shown(run: RunFolder, recorded: str) -> str:
    path = run.resolve(recorded)
    try:
        return os.fspath(path.relative_to(Path.cwd()))
    except (OSError, ValueError):
        return os.fspath(path)
