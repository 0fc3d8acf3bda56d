"""Backing up existing checkpoints, so that calibration's trials cannot overwrite them for good.

guard's backup works on a run's checkpoints, and those at risk here may belong to no run. So they
are recorded as a run of their own, beside the trials in a hidden runs folder.
"""

import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from guard.checkpoints.grouping import CheckpointKey, DiskState, Grouping
from guard.checkpoints.names import is_checkpoint_folder
from guard.checkpoints.validate import digest
from guard.command.arguments import named_values
from guard.command.parse import parse_command, script_text
from guard.command.places import named_places
from guard.core import clock, jsonio
from guard.core.errors import GuardError
from guard.core.hashing import Changed
from guard.core.paths import shown, within
from guard.core.progress import Meter
from guard.core.text import plural
from guard.core.units import GIB, MIB
from guard.launch import restore
from guard.launch.backup import backed_up, has_pending_backup, restore_backup_command
from guard.launch.overwrite_check import (
    REDIRECTION_ADVICE,
    OutputPlan,
    Risk,
    describe_backup,
    plan_output,
)
from guard.provenance.redaction import redact_command
from guard.runs.lookup import all_runs
from guard.runs.records import LIVE_STATES, Attempt, Checkpoint, CheckpointFile, Manifest
from guard.runs.run import RunFolder
from guard.runs.writer import RunWriter
from guard.supervisor.job import Job, mentions
from guard.supervisor.recovery import read_or_recover
from guard.supervisor.session import Session
from guard.watch.walk import SkipList, Walk

_CHECKPOINT_WORD = re.compile(r"ckpt|checkpoint")
_DATASET_FILE = re.compile(
    r"(?i)(?!.*(?:ckpt|checkpoint|model))(?:.*/)?data(?:sets?)?/.*\.(?:bin|npz|h5)"
)
_ABOUT_OUTPUT = re.compile(r"(?i)out|save|ckpt|checkpoint|result")
_ABOUT_INPUT = re.compile(r"(?i)pretrain|name_or_path")
_NO_OUTPUT_FOLDER = re.compile(r"/[^/]*|/(?:proc|sys)/.*")
_OUTSIDE_PATH = re.compile(r"""(?<=["'\s=])(?:~|\.\.)?/[^\s"'{$*,;)]+""")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".py", ".ini", ".cfg")

_FOLDER_PREFIX = ".calibration-"
_MAX_RECENT_RUNS = 200
_CLOCK_SLACK_NS = 2 * 10**9  # some filesystems keep coarse times
_MAX_CHECKPOINTS = 1000  # any more are taken for a dataset
# A script that takes an output folder may use it only for logs. This much is quick to store.
_ALWAYS_STORED_BYTES = 2 * GIB


def _watched_places(job: Job) -> list[str]:
    """Where guard exec would look for this job's checkpoints."""
    search, cwd = job.search, os.path.realpath(job.cwd)
    watched = [os.path.realpath(folder) for folder in search.watch]
    return (
        watched
        if search.watch_only
        else [cwd, *watched, *named_places(job.command, cwd, is_checkpoint_folder)]
    )


def _places_in_script(job: Job) -> list[str]:
    """Paths outside the project that the script or its configs seem to name for output."""
    lines = (line for text in _script_and_configs(job) for line in text.splitlines())
    paths = (
        os.path.realpath(job.cwd / os.path.expanduser(path))
        for line in lines
        if _ABOUT_OUTPUT.search(line) and not _ABOUT_INPUT.search(line)
        for path in _OUTSIDE_PATH.findall(line.replace("\0", " "))
    )
    cwd = os.path.realpath(job.cwd)
    return [path for path in paths if not (_NO_OUTPUT_FOLDER.fullmatch(path) or within(cwd, path))]


def _find_existing(
    job: Job, places: list[str], on_folder: Callable[[], object] = lambda: None
) -> dict[CheckpointKey, DiskState]:
    """Every checkpoint in the places that is not empty. `on_folder` may raise to end the search."""
    grouping, found = Grouping(job.search), {}
    for key in _keys_under(places, job, grouping, on_folder):
        with suppress(OSError):
            if key not in found and (on_disk := grouping.stat(key)) and on_disk.files:
                found[key] = on_disk
    return found


def _script_and_configs(job: Job) -> Iterator[str]:
    yield script_text(job.command, job.cwd)
    named = (value for _, value in named_values(job.command[1:]))
    for name in [*named, *job.settings.absolute(job.settings.config)]:
        if name.endswith(_CONFIG_SUFFIXES) and os.path.isfile(job.cwd / name):
            with suppress(OSError), open(job.cwd / name, errors="replace") as file:
                yield file.read(MIB)


def _keys_under(
    places: list[str], job: Job, grouping: Grouping, on_folder: Callable[[], object]
) -> Iterator[CheckpointKey]:
    """The walk has no budget, since a checkpoint that it missed could be lost."""

    def is_one_checkpoint(folder: str) -> bool:
        is_named_so = grouping.is_checkpoint_folder(folder)
        return is_named_so and grouping.stat(CheckpointKey(folder)) is not None

    skip_list = SkipList(
        job.settings.runs_dir,
        also=grouping.ignores,
        except_hidden=lambda folder: bool(_CHECKPOINT_WORD.search(os.path.basename(folder))),
    )
    seen: set[str] = set()
    for top in places:
        if os.path.isfile(top) and (key := grouping.key_of_file(top)):
            yield key
        for entry in Walk([top], seen=seen).files(
            skip_list, is_leaf=is_one_checkpoint, follow_links=True, on_folder=on_folder
        ):
            path = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
            is_data = _DATASET_FILE.fullmatch(entry.path.removeprefix(f"{top}/"))
            if entry.is_dir():
                yield CheckpointKey(path)
            elif not is_data and (key := grouping.key_of_file(path)):
                yield key


class _RunOutline(Struct):
    """The fields of another run's manifest that say where it saves."""

    state: str
    command: list[str]
    cwd: str
    attempts: list[Attempt] = []
    checkpoints: list[Checkpoint] = []

    @property
    def saved_outside(self) -> list[str]:
        """The paths of its checkpoints that are outside its run folder."""
        return [c.path for c in self.checkpoints if os.path.isabs(c.path)]


class TrialBackup:
    """The protection of existing checkpoints for one calibration.

    Constructing it only plans, and raises GuardError if the trials cannot be made harmless.
    """

    def __init__(self, session: Session, job: Job, *, in_place: bool) -> None:
        self._session, self._job = session, job
        earlier = self._earlier = _recent_runs(job.settings.runs_dir)
        same = [
            e
            for e in earlier.values()
            if parse_command(e.command).script == parse_command(job.command).script
        ]
        saved_elsewhere = [e for e in same if e.saved_outside and e.cwd == str(job.cwd)]
        known = {os.path.dirname(path) for e in saved_elsewhere for path in e.saved_outside}
        self._watched = [*_watched_places(job), *sorted(known)]
        guessed = [] if job.search.watch_only else _places_in_script(job)
        self._places = self._watched + guessed
        self._began_ns = time.time_ns() - _CLOCK_SLACK_NS
        self._found = self._find()
        # The backup is recorded under a command, from which plan_output judges whether
        # {output_dir} works. If the script's last run was given it and still saved elsewhere,
        # that run's command says so. Otherwise it is left out, as untried.
        untried = [word for word in job.command if not mentions([word], "output_dir")]
        self._recorded_command = (
            saved_elsewhere[-1].command
            if saved_elsewhere and saved_elsewhere[-1] is same[-1]
            else untried
        )
        if not mentions(self._recorded_command, "output_dir"):
            self._recorded_command = untried
        live = [run for run, e in earlier.items() if self._is_live_nearby(run, e)]
        self.plan = self._make_plan(live, in_place)
        self._undoes_saves = not in_place and bool(self.plan.at_risk or not live)
        self._backup_run = RunFolder(Path())

    @contextmanager
    def protect(self) -> Iterator[Path]:
        """Yield a runs folder for the trials. Afterwards each checkpoint is as it was."""
        with ExitStack() as stack:
            folder = stack.enter_context(self._scratch_folder())
            risks = [Risk(self._backup_run, self._hash_found())] if self.plan.at_risk else []
            _write_backup_run(
                self._backup_run,
                self._job,
                self._recorded_command,
                risks[0].checkpoints if risks else [],
            )
            self.plan = replace(self.plan, at_risk=risks)
            stack.enter_context(backed_up(self._session, self.plan.job, self.plan.at_risk))
            yield folder

    def undo_saves(self) -> None:
        """Undo a trial's saves, or a script that finds its own checkpoint would go on from them."""
        if not self._undoes_saves:
            return
        now = _find_existing(self._job, self._places)
        new = [
            key
            for key in now.keys() - self._found.keys()
            if self._was_saved_by_trial(key, now[key])
        ]
        changed = [key for key, was in self._found.items() if _has_changed(was, now.get(key))]
        self._refuse_if_shared({key.path for key in (*new, *changed)})
        for key in new:
            restore.move(self._backup_run, _unhashed_checkpoint(0, key, now[key]), self._set_aside)
        if changed and not self.plan.at_risk:
            names = ", ".join(shown(key.path) for key in changed[:3])
            raise GuardError(
                f"{names} changed during a trial, though its output was sent elsewhere. If the "
                "script did that, it does not save where it is told to."
            )
        stored = dict(zip(self._found, self._stored, strict=False))
        with self._session.show_progress() as on_progress:
            for key in changed:
                list(restore.restore(self._backup_run, stored[key], on_progress))
        if changed:
            again = _find_existing(self._job, self._places)
            self._found = {key: again.get(key, was) for key, was in self._found.items()}

    @property
    def _stored(self) -> list[Checkpoint]:
        return [checkpoint for risk in self.plan.at_risk for checkpoint in risk.checkpoints]

    @property
    def _set_aside(self) -> Path:
        return self._backup_run.path / "set-aside"

    def _find(self) -> dict[CheckpointKey, DiskState]:
        return _find_existing(self._job, self._places, on_folder=lambda: self._session.wait(0))

    def _was_saved_by_trial(self, key: CheckpointKey, on_disk: DiskState) -> bool:
        """False for an old file behind a new link, or a save in a folder that may be shared."""
        is_near = any(within(key.path, place) for place in self._watched)
        return is_near and on_disk.saved_ns >= self._began_ns

    def _refuse_if_shared(self, saved: set[str]) -> None:
        """Raise if another run, which the queue may start at any time, could have saved these."""
        for run, now in _recent_runs(self._job.settings.runs_dir).items() if saved else ():
            then = self._earlier.get(run)
            has_started = len(now.attempts) > (len(then.attempts) if then else 0)
            was_live = has_started or (then and then.state in LIVE_STATES)
            is_near = has_started and within(now.cwd, str(self._job.cwd))
            if is_near or (was_live and not saved.isdisjoint(now.saved_outside)):
                raise GuardError(
                    f"{shown(min(saved))} was saved during a trial, perhaps by {run.id} and not "
                    "by the trial. Calibrate when no other run saves there."
                )

    def _is_live_nearby(self, run: RunFolder, earlier: _RunOutline) -> bool:
        if earlier.state not in LIVE_STATES - {"queued"}:
            return False
        found = {key.path for key in self._found}
        is_near = earlier.cwd == str(self._job.cwd) or not found.isdisjoint(earlier.saved_outside)
        return is_near and read_or_recover(run).state in LIVE_STATES

    def _make_plan(self, live: list[RunFolder], in_place: bool) -> OutputPlan:
        found = [_unhashed_checkpoint(n, *item) for n, item in enumerate(self._found.items(), 1)]
        with tempfile.TemporaryDirectory() as folder:
            scratch = RunFolder(Path(folder, "existing"))
            _write_backup_run(scratch, self._job, self._recorded_command, found)
            plan = plan_output(scratch, self._job, in_place=in_place)
        for run in live:
            plan_output(run, self._job, in_place=in_place)  # raises if a trial would harm that run
            if plan.at_risk and any(os.path.isabs(c.path) for c in run.read_manifest().checkpoints):
                raise GuardError(f"{run.id} is saving where a trial might.\n{REDIRECTION_ADVICE}")
        if plan.at_risk and len(found) > _MAX_CHECKPOINTS:
            raise GuardError(
                f"{plural(len(found), 'file')} here could be checkpoints, too many to store first. "
                f"Leave a dataset out with --ignore GLOB.\n{REDIRECTION_ADVICE}"
            )
        is_small = sum(c.size_bytes or 0 for c in found) <= _ALWAYS_STORED_BYTES
        is_small &= 0 < len(found) <= _MAX_CHECKPOINTS
        if is_small and not (plan.at_risk or live or in_place):
            risks = [Risk(scratch, found)]
            writes = f"{plan.writes}; in case it strays, {describe_backup(risks)}"
            return replace(plan, writes=writes, at_risk=risks)
        return plan

    def _hash_found(self) -> list[Checkpoint]:
        total_bytes = sum(s.size_bytes for s in self._found.values())
        hashed = []
        with self._session.progress() as on_progress:
            advance = Meter(on_progress, total_bytes).counter("reading checkpoints")
            for number, (key, on_disk) in enumerate(self._found.items(), 1):
                try:
                    sha256, files = digest(key, on_disk, advance)
                except (Changed, OSError) as error:
                    raise GuardError(
                        f"cannot store a checkpoint: {error}\n{REDIRECTION_ADVICE}"
                    ) from None
                hashed.append(
                    replace(_unhashed_checkpoint(number, key, on_disk), sha256=sha256, files=files)
                )
        return hashed

    @contextmanager
    def _scratch_folder(self) -> Iterator[Path]:
        runs_dir, console = self._job.settings.runs_dir, self._session.console
        for left in runs_dir.glob(f"{_FOLDER_PREFIX}*/existing"):
            if has_pending_backup(RunFolder(left)):
                command = restore_backup_command(RunFolder(left))
                raise GuardError(
                    "another calibration is under way, or was killed with checkpoints in its "
                    f"care. If it was killed, run: {command}"
                )
        is_new = not runs_dir.exists()
        runs_dir.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=runs_dir))
        (folder / ".gitignore").write_text("*\n")
        self._backup_run = RunFolder(folder / "existing")
        try:
            yield folder
        finally:
            if self._set_aside.exists():
                console.warn(f"what was saved during the trials is in {shown(self._set_aside)}.")
            elif not has_pending_backup(self._backup_run):
                shutil.rmtree(folder, ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    runs_dir.rmdir()


def _recent_runs(runs_dir: Path) -> dict[RunFolder, _RunOutline]:
    runs = all_runs(runs_dir)
    older_but_live = [run for run in runs[:-_MAX_RECENT_RUNS] if run.lock_file.exists()]
    found = {}
    for run in [*older_but_live, *runs[-_MAX_RECENT_RUNS:]]:
        with suppress(GuardError):
            found[run] = run.read_manifest_as(_RunOutline)
    return found


def _has_changed(was: DiskState, now: DiskState | None) -> bool:
    return now is None or was.files != now.files


def _unhashed_checkpoint(number: int, key: CheckpointKey, on_disk: DiskState) -> Checkpoint:
    """A ledger line with placeholders for its hashes."""
    files = [
        CheckpointFile(path=name, size_bytes=file.size_bytes, sha256="unread")
        for name, file in on_disk.files.items()
    ]
    return Checkpoint(
        number=number,
        path=key.path,
        size_bytes=on_disk.size_bytes,
        sha256="unread",
        state="unchecked",
        written_at=clock.stamp(on_disk.modified_ns / 1e9),
        files=None if on_disk.is_file else files,
    )


def _write_backup_run(
    run: RunFolder, job: Job, command: list[str], checkpoints: list[Checkpoint]
) -> None:
    run.path.mkdir()
    manifest = Manifest(
        run_id=run.id,
        name=run.id,
        state="completed",
        command=redact_command(command)[0],
        cwd=str(job.cwd),
        started_at=clock.stamp(),
        checkpoints=checkpoints,
    )
    RunWriter(run).write_manifest(manifest)
    jsonio.append_line(run.checkpoints_file, *checkpoints)
