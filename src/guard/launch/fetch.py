"""Pulling a run from a remote when a command names it, and taking over a pulled live run."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from guard.core import clock
from guard.core.errors import GuardError, UsageError
from guard.core.progress import OnProgress, no_progress
from guard.core.units import format_duration, format_size
from guard.launch.selection import is_usable
from guard.metrics.best import find_best
from guard.remotes import relocate
from guard.remotes.mirror import RECORD_EVERY_S
from guard.remotes.pull import close_as_lost, pull_run
from guard.remotes.remote import NoSuchRunError, Remote
from guard.remotes.transport import TIMEOUT_S
from guard.runs.checkpoints import recorded_checkpoints
from guard.runs.command_line import line_for
from guard.runs.lookup import find_run
from guard.runs.moves import with_moved_paths
from guard.runs.pick import Pick, rank, split_pick
from guard.runs.records import LIVE_STATES, Checkpoint, Manifest
from guard.runs.run import RunFolder, liveness
from guard.runs.settings import Settings
from guard.runs.writer import RunWriter

_SILENCE_S = 5 * RECORD_EVERY_S  # after which a mirrored run is taken for lost


def fetch_run(
    settings: Settings,
    runs_dir: Path,
    reference: str | None,
    warn: Callable[[str], None],
    on_progress: OnProgress = no_progress,
) -> None:
    """Pull the run and checkpoint that RUN or RUN@PICK names, if they are missing here.

    With no remote to ask it does nothing, and the command reports what is missing.
    """
    name, pick = split_pick(reference)
    run = _find_local(runs_dir, reference) or _find_local(runs_dir, name)
    pull = partial(_pull, settings, runs_dir, pick, warn, on_progress)
    if run is None and name and (remote := settings.default_remote):
        try:
            pull(name, Remote(settings.remote_address(remote), remote))
        except NoSuchRunError as error:
            raise GuardError(f"no run {name!r} in {runs_dir}, nor on {error}") from None
    elif run and (origin := relocate.read_origin(run)):
        if _remote_may_have_more(run, pick):
            try:
                pull(run.id, Remote(origin.remote, origin.remote))
            except GuardError as error:
                warn(f"warning: going by what is here, as no more could be fetched: {error}")
        _relocate_to_script(run, settings.cwd)


def refuse_if_on_remote(settings: Settings, run: RunFolder) -> None:
    """Raises GuardError if --push's remote has this new --run-id, as after the loss of a disk.

    A remote that does not answer is no reason to refuse.
    """
    name, ids = settings.push, set[str]()
    if name is None:
        return

    def list_runs() -> None:
        with suppress(GuardError), Remote(settings.remote_address(name), name) as remote:
            ids.update(remote.revisions())

    # A thread, because a read from a dead network mount never returns.
    thread = threading.Thread(target=list_runs, daemon=True)
    thread.start()
    thread.join(TIMEOUT_S)
    if run.id in ids and not os.path.lexists(run.path):  # or another node has just begun it
        raise GuardError(
            f"{name} has a run {run.id} already, and this would start it from the beginning.\n"
            f"To carry it on, first: {line_for('pull', run).adding(name)}\n"
            "For a new run, choose another --run-id."
        )


def checkpoint_to_pull(
    pick: Pick | None, run: RunFolder, manifest: Manifest, offered: list[Checkpoint]
) -> list[Checkpoint]:
    """The one of a remote's checkpoints that `pick` means, or none. `run` has the run's records."""
    numbers = {c.number for c in offered}
    others = [c for c in recorded_checkpoints(run, manifest) if c.number not in numbers]
    if pick == "snapshot":
        return []
    if pick == "best":
        copies = find_best(run, offered + others, manifest.attempts).copies if offered else []
        return [c for c in copies if c.number in numbers][:1]
    pick = "last" if pick is None else pick
    return rank(offered + others, manifest.attempts, pick, lambda c: c.number in numbers)[:1]


def take_over_run(run: RunFolder, warn: Callable[[str], None], *, at_once: bool = False) -> None:
    """End the record of a pulled run that was live, so that it can be resumed here."""
    manifest = run.read_manifest()
    if manifest.state not in LIVE_STATES or not relocate.ran_elsewhere(run, manifest):
        return
    supervisor = manifest.attempts[-1].supervisor if manifest.attempts else None
    if supervisor is None or liveness(run, supervisor) != "elsewhere":
        return
    status = run.read_status()
    silence_s = clock.age_s(status.time if status else manifest.attempts[-1].started_at)
    heard = f"{run.id} was last heard of on {supervisor.host}, {format_duration(silence_s)} ago"
    if silence_s < _SILENCE_S and not at_once:
        origin = relocate.read_origin(run)
        line = line_for("pull --take-over", run).adding(*([origin.remote] if origin else []))
        raise GuardError(f"{heard}, and may still be running.\nIf it is not: {line}")
    RunWriter(run).write_manifest(close_as_lost(run, manifest))
    warn(f"{heard}, and is taken for lost.")


def _find_local(runs_dir: Path, reference: str | None) -> RunFolder | None:
    try:
        return find_run(runs_dir, reference)
    except UsageError:
        raise  # it could be any of several
    except GuardError:
        return None


def _pull(
    settings: Settings,
    runs_dir: Path,
    pick: Pick | None,
    warn: Callable[[str], None],
    on_progress: OnProgress,
    name: str,
    remote: Remote,
) -> None:
    with remote:
        choose = partial(checkpoint_to_pull, pick)
        pulled = pull_run(
            name,
            remote,
            runs_dir,
            settings.cwd,
            choose=choose,
            with_snapshot=pick in (None, "snapshot"),
            on_progress=on_progress,
        )
    if pulled.changed:
        warn(f"fetched {pulled.run_id} from {remote.name} ({format_size(pulled.received_bytes)}).")


def _remote_may_have_more(run: RunFolder, pick: Pick | None) -> bool:
    manifest = run.read_manifest()
    if manifest.state in LIVE_STATES:
        return relocate.ran_elsewhere(run, manifest)
    wanted = checkpoint_to_pull(pick, run, manifest, recorded_checkpoints(run, manifest))
    return not all(is_usable(run, c) for c in wanted)


def _relocate_to_script(run: RunFolder, cwd: Path) -> None:
    """Rebase a pulled run's paths on `cwd`, if more of its command's files are found that way."""
    manifest = run.read_manifest()
    if relocate.ran_elsewhere(run, manifest):
        here = with_moved_paths(manifest, relocate.path_moves(manifest, cwd))
        if _existing_files_in_command(here) > _existing_files_in_command(manifest):
            RunWriter(run).write_manifest(here)


def _existing_files_in_command(manifest: Manifest) -> int:
    return sum(os.path.isfile(os.path.join(manifest.cwd, word)) for word in manifest.command)
