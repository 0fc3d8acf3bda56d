"""The message that guard prints when an attempt has ended."""

from guard.core import clock
from guard.core.paths import shown
from guard.core.text import plural
from guard.core.units import format_duration
from guard.runs.checkpoints import named_path
from guard.runs.good import is_at_hand, is_good, is_guess, is_healthy, is_own, may_be_whole
from guard.runs.pick import pick_for, quoted_reference, rank
from guard.runs.records import Checkpoint, Manifest, state_word
from guard.runs.run import RunFolder, attached_pid
from guard.runs.snapshots import CTRL_C_UNSAVED, current_snapshot, is_ahead_of

_NONE_SEEN = "No checkpoint was seen; if it saved any, see --watch and --pattern."
_NONE_WHILE_ATTACHED = "No checkpoint was seen while guard was attached; it records no earlier one."
_UNSCANNED = "Its last saves will be recorded by the next command that needs them."


def closing_message(run: RunFolder, manifest: Manifest) -> list[str]:
    """Lines that say how it ended, and which checkpoint is left."""
    duration = format_duration(manifest.attempts[-1].duration_s or 0)
    # Only node 0 knows of the checkpoints, and an evaluation is not expected to save any.
    omits_checkpoints = manifest.node or (manifest.is_evaluation and not manifest.checkpoints)
    if manifest.reason is None:
        checkpoints = "" if omits_checkpoints else f" {_checkpoint_count(run, manifest)}"
        return [f"{manifest.state} in {duration}.{checkpoints}"]
    state = state_word(manifest.state, manifest.reason)
    lines = [f"{state} after {duration}: {manifest.reason.message.rstrip('.')}."]
    lines += filter(None, [manifest.reason.advice])
    return lines if omits_checkpoints else [*lines, _what_is_left(run, manifest)]


def _last(manifest: Manifest) -> Checkpoint | None:
    return next(iter(rank(manifest.checkpoints, manifest.attempts, "last", is_at_hand)), None)


def _checkpoint_count(run: RunFolder, manifest: Manifest) -> str:
    checkpoints = manifest.checkpoints
    if manifest.attempts[-1].is_unscanned:
        return _UNSCANNED
    if not checkpoints:
        return _NONE_SEEN
    flaws = {
        "torn": sum(c.state == "torn" and c.present for c in checkpoints),
        "with NaN weights": sum(not is_healthy(c) for c in checkpoints),
        "perhaps not its own": sum(not is_own(c) for c in checkpoints),
    }
    counts = [plural(len(checkpoints), "checkpoint")]
    counts += (f"{count} {flaw}" for flaw, count in flaws.items() if count)
    if (last := _last(manifest)) is None:
        return f"{', '.join(counts)}; none is known to be good."
    which = "last good one" if any(flaws.values()) and is_good(last) else "last"
    return f"{', '.join(counts)}; the {which} is {_place(run, last)}."


def _what_is_left(run: RunFolder, manifest: Manifest) -> str:
    """Work is called lost only if no file that may hold it is left."""
    if manifest.attempts[-1].is_unscanned:
        return _UNSCANNED
    last = _last(manifest)
    if snapshot := current_snapshot(manifest):
        found = f"Snapshot at step {snapshot.step}; {_loss_since(manifest, snapshot)}"
        if not (last and is_ahead_of(last, snapshot)):
            return f"{found}."
        if manifest.framework is None:  # or the agent would give it that checkpoint
            return f"{found}, unless the script can start from {_place(run, last)}, which is later."
    attempt = manifest.attempts[-1]
    if not manifest.checkpoints:
        if manifest.reason == CTRL_C_UNSAVED:
            return "No checkpoint was seen."
        return _NONE_WHILE_ATTACHED if attempt.attached else _NONE_SEEN
    later = [c for c in manifest.checkpoints if last is None or c.number > last.number]
    unknown = next((c for c in reversed(later) if _may_be_good(c)), None)
    if last is None:
        if unknown:
            return f"No checkpoint is known to be good: {_doubt(run, manifest, unknown)}."
        if attempt.attached:  # it may have saved before guard came, or go on to
            return "No good checkpoint was seen while guard was attached."
        work = format_duration(manifest.duration_s or 0)
        return f"No good checkpoint is left, so {work} of work is lost."
    if not is_good(last):
        return f"No checkpoint is known to be good: {_doubt(run, manifest, last)}."
    found = f"Last good checkpoint: {_place(run, last)}"
    if last.step is not None:
        found += f", step {last.step}"
    elif last.epoch is not None:
        found += f", epoch {last.epoch}"
    if is_guess(last):
        found += " (guard only guesses that this run wrote it)"
    if unknown:
        return f"{found}. A newer one may be good too: {_doubt(run, manifest, unknown)}."
    if attempt.attached and (attempt.stopping_at is None or attached_pid(attempt)):
        return f"{found}."  # it goes on, or may have finished its work
    return f"{found}; {_loss_since(manifest, last)}."


def _loss_since(manifest: Manifest, last: Checkpoint) -> str:
    attempt = manifest.attempts[-1]
    is_snapshot = last is manifest.snapshot
    if attempt.was_refused or (is_snapshot and attempt.from_snapshot and not attempt.last_step):
        return "no work is lost"
    ended_s = clock.epoch_s(attempt.stopping_at or attempt.ended_at or attempt.started_at)
    lost_s = min(max(0.0, ended_s - clock.epoch_s(last.written_at)), attempt.duration_s or 0)
    if lost_s:
        return f"the {format_duration(lost_s)} since is lost"
    # A script trains on while a stop waits to be sure that its save is over.
    trained_on = attempt.stopping_at and not is_snapshot
    return f"no work is lost{' from before the stop' if trained_on else ''}"


def _may_be_good(checkpoint: Checkpoint) -> bool:
    """Whether nothing is known against it, and yet guard cannot vouch for it."""
    is_sound = may_be_whole(checkpoint) and is_healthy(checkpoint) and is_at_hand(checkpoint)
    is_unread = checkpoint.state == "missed" and checkpoint.present
    return is_unread or (is_sound and (not is_good(checkpoint) or is_guess(checkpoint)))


def _doubt(run: RunFolder, manifest: Manifest, checkpoint: Checkpoint) -> str:
    if checkpoint.suspect:
        doubt = f"{_place(run, checkpoint)} seems incomplete, since {checkpoint.problem}"
        if (number := pick_for(checkpoint, manifest.checkpoints)) is None:
            return doubt
        return f"{doubt}; to have it even so, ask for it as {quoted_reference(run, number)}"
    if is_own(checkpoint) and checkpoint.state != "intact":
        return f"guard could not check {_place(run, checkpoint)}"
    return f"guard cannot tell whether this run wrote {_place(run, checkpoint)}"


def _place(run: RunFolder, checkpoint: Checkpoint) -> str:
    path = shown(run.resolve(named_path(checkpoint)))
    return path if checkpoint.present else f"{path} (in the store)"
