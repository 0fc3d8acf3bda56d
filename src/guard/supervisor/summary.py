"""The message that guard prints when an attempt has ended."""

from guard.core import clock
from guard.core.paths import shown
from guard.core.text import plural
from guard.core.units import format_duration
from guard.runs.pick import last_good
from guard.runs.records import Manifest
from guard.runs.run import RunFolder


def closing_message(run: RunFolder, manifest: Manifest) -> list[str]:
    """Lines that say how it ended, which checkpoint is left, and how to carry on."""
    duration = format_duration(manifest.attempts[-1].duration_s or 0)
    if manifest.reason is None:
        checkpoints = "" if manifest.node else f" {_checkpoint_count(run, manifest)}"
        return [f"{manifest.state} in {duration}.{checkpoints}"]
    lines = [f"{manifest.state} after {duration}: {manifest.reason.message.rstrip('.')}."]
    lines += filter(None, [manifest.reason.advice])
    if manifest.node:  # only node 0 knows of the checkpoints
        return lines
    lines.append(_work_lost(run, manifest))
    good = last_good(manifest.checkpoints, manifest.attempts)
    if good and good.role == "resume" and manifest.reason.kind != "diverged":
        again = f"the same guard exec --run-id {run.id} on each node."
        lines.append(
            "Carry on with" + (f" {again}" if manifest.nodes else f": guard resume {run.id}")
        )
    return lines


def _checkpoint_count(run: RunFolder, manifest: Manifest) -> str:
    if not manifest.checkpoints:
        return "No checkpoint was seen; if it saved any, see --watch and --pattern."
    torn = sum(c.state == "torn" and c.present for c in manifest.checkpoints)
    newest = shown(run.resolve(manifest.checkpoints[-1].path))
    count = plural(len(manifest.checkpoints), "checkpoint")
    if torn:
        count += f", {torn} torn"
    return f"{count}; the last is {newest}."


def _work_lost(run: RunFolder, manifest: Manifest) -> str:
    good = last_good(manifest.checkpoints, manifest.attempts)
    if good is None:
        seen = "intact checkpoint is left" if manifest.checkpoints else "checkpoint was seen"
        return f"No {seen}, so {format_duration(manifest.duration_s or 0)} of work is lost."
    attempt = manifest.attempts[-1]
    ended_s = clock.epoch_s(attempt.stopping_at or attempt.ended_at or attempt.started_at)
    lost_s = min(max(0.0, ended_s - clock.epoch_s(good.written_at)), attempt.duration_s or 0)
    step = "" if good.step is None else f", step {good.step}"
    where = shown(run.resolve(good.path))
    if not good.present:
        where += " (in the store)"
    loss = f"the {format_duration(lost_s)} since is lost" if lost_s else "no work is lost"
    return f"Last good checkpoint: {where}{step}; {loss}."
