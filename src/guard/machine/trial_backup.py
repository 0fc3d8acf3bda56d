"""Keeping trials from costing a checkpoint.

guard's protection is that of a run's checkpoints, and those at risk here may belong to no run. So
they are recorded as a run of their own, beside the trials in a hidden runs folder.

The checkpoints that a trial might save over, whoever made them.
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

from guard.checkpoints.grouping import DiskState, Grouping, location
from guard.checkpoints.names import is_checkpoint_folder
from guard.checkpoints.validate import digest
from guard.command.arguments import named_values
from guard.command.parse import parse_command, script_text
from guard.command.places import named_places
from guard.core import clock, jsonio
from guard.core.errors import GuardError
from guard.core.hashing import Changed
from guard.core.paths import shown, within
from guard.core.text import plural
from guard.core.units import GIB, MIB
from guard.launch import restore
from guard.launch.backup import backed_up, has_pending_backup, restore_backup_command
from guard.launch.overwrite_check import WAYS_OUT, OutputPlan, Risk, plan_output, put_back_promise
from guard.provenance.redaction import redact_command
from guard.runs.lookup import all_runs
from guard.runs.records import LIVE_STATES, Attempt, Checkpoint, CheckpointFile, Manifest
from guard.runs.run import RunFolder
from guard.runs.writer import RunWriter
from guard.supervisor.job import Job, mentions
from guard.supervisor.recovery import read_or_recover
from guard.supervisor.session import Session

_NOT_SEARCHED = re.compile(
    r"\.(?!.*(?:ckpt|checkpoint)).*|(?:site|dist)-packages|node_modules|__pycache__|guard-runs"
    r"|\d{8}-\d{6}__.*"
)
_ENVIRONMENT_SIGNS = ("pyvenv.cfg", "conda-meta")
_DATASET_FILE = re.compile(
    r"(?i)(?!.*(?:ckpt|checkpoint|model))(?:.*/)?data(?:sets?)?/.*\.(?:bin|npz|h5)"
)
_ABOUT_OUTPUT = re.compile(r"(?i)out|save|ckpt|checkpoint|result")
_ABOUT_INPUT = re.compile(r"(?i)pretrain|name_or_path")
_NO_OUTPUT_FOLDER = re.compile(r"/[^/]*|/(?:proc|sys)/.*")
_DISTANT_PATH = re.compile(r"""(?<=["'\s=])(?:~|\.\.)?/[^\s"'{$*,;)]+""")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".py", ".ini", ".cfg")

_FOLDER_PREFIX = ".calibration-"
_RUNS_CONSULTED = 200
_CLOCK_SLACK_NS = 2 * 10**9  # some filesystems keep coarse times
_MAX_CHECKPOINTS = 1000  # more than that are a dataset
# A script that takes an output folder may use it only for logs. This much is quick to store.
_STORED_REGARDLESS_BYTES = 2 * GIB


def own_places(job: Job) -> list[str]:
    """Where guard exec would look for this job's checkpoints."""
    search, cwd = job.search, os.path.realpath(job.cwd)
    watched = [os.path.realpath(folder) for folder in search.watch]
    return (
        watched
        if search.watch_only
        else [cwd, *watched, *named_places(job.command, cwd, is_checkpoint_folder)]
    )


def spelled_places(job: Job) -> list[str]:
    """Those outside the project that the script or its configs seem to name for output."""
    lines = (line for text in _texts(job) for line in text.splitlines())
    paths = (
        os.path.realpath(job.cwd / os.path.expanduser(path))
        for line in lines
        if _ABOUT_OUTPUT.search(line) and not _ABOUT_INPUT.search(line)
        for path in _DISTANT_PATH.findall(line.replace("\0", " "))
    )
    cwd = os.path.realpath(job.cwd)
    return [path for path in paths if not (_NO_OUTPUT_FOLDER.fullmatch(path) or within(cwd, path))]


def find_existing(job: Job, places: list[str], heed: Callable[[], None]) -> dict[str, DiskState]:
    """By unit, and none that is empty. `heed` is called often, and may raise to give up."""
    units, seen = Grouping(job.search), {str(job.settings.runs_dir)}
    found: dict[str, DiskState] = {}
    for place in places:
        for unit in _units_under(place, units, seen, heed):
            with suppress(OSError):
                if unit not in found and (snapshot := units.snapshot(unit)) and snapshot.files:
                    found[unit] = snapshot
    return found


def _texts(job: Job) -> Iterator[str]:
    yield script_text(job.command, job.cwd)
    named = (value for _, value in named_values(job.command[1:]))
    for name in [*named, *job.settings.absolute(job.settings.config)]:
        if name.endswith(_CONFIG_SUFFIXES) and os.path.isfile(job.cwd / name):
            with suppress(OSError), open(job.cwd / name, errors="replace") as file:
                yield file.read(MIB)


def _units_under(
    top: str, units: Grouping, seen: set[str], heed: Callable[[], None]
) -> Iterator[str]:
    if os.path.isfile(top):
        yield from filter(None, [units.of_file(top)])
    folders = [top]
    while folders:
        if (folder := folders.pop()) in seen:
            continue
        seen.add(folder)
        heed()
        with suppress(OSError), os.scandir(folder) as entries:  # gone, or closed to the trial too
            for entry in entries:
                path = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
                if not os.path.isdir(path) if entry.is_symlink() else not entry.is_dir():
                    is_data = _DATASET_FILE.fullmatch(entry.path.removeprefix(f"{top}/"))
                    yield from filter(None, [None if is_data else units.of_file(path)])
                elif _is_skipped(entry.path, units) or within(folder, path):
                    continue
                elif _is_one_checkpoint(path, units):
                    yield path
                else:
                    folders.append(path)


def _is_skipped(folder: str, units: Grouping) -> bool:
    is_environment = any(os.path.exists(f"{folder}/{sign}") for sign in _ENVIRONMENT_SIGNS)
    name = os.path.basename(folder)
    return is_environment or units.ignores(folder) or bool(_NOT_SEARCHED.fullmatch(name))


def _is_one_checkpoint(folder: str, units: Grouping) -> bool:
    return units.is_checkpoint_folder(folder) and units.snapshot(folder) is not None


class _Earlier(Struct):
    state: str
    command: list[str]
    cwd: str
    attempts: list[Attempt] = []
    checkpoints: list[Checkpoint] = []

    @property
    def saved_outside(self) -> list[str]:
        return [c.path for c in self.checkpoints if os.path.isabs(c.path)]


class TrialBackup:
    """Making one changes nothing, and raises GuardError if trials cannot be made harmless."""

    def __init__(self, session: Session, job: Job, *, in_place: bool) -> None:
        self._session, self._job = session, job
        earlier = self._earlier = _recent_runs(job.settings.runs_dir)
        same = [e for e in earlier.values() if _script(e.command) == _script(job.command)]
        strayed = [e for e in same if e.saved_outside and e.cwd == str(job.cwd)]
        known = {os.path.dirname(path) for e in strayed for path in e.saved_outside}
        self._own_places = [*own_places(job), *sorted(known)]
        self._places = self._own_places + spelled_places(job) * (not job.search.watch_only)
        self._began_ns = time.time_ns() - _CLOCK_SLACK_NS
        self._found = self._find()
        # Whether {output_dir} works is for the script's last run to say, if that tried it.
        untried = [word for word in job.command if not mentions([word], "output_dir")]
        self._before = strayed[-1].command if strayed and strayed[-1] is same[-1] else untried
        if not mentions(self._before, "output_dir"):
            self._before = untried
        live = [run for run, e in earlier.items() if self._is_in_the_way(run, e)]
        self.plan = self._make_plan(live, in_place)
        self._tidies = not in_place and bool(self.plan.at_risk or not live)
        self._record = RunFolder(Path())

    @contextmanager
    def protect(self) -> Iterator[Path]:
        """Yield a runs folder for the trials. Afterwards each checkpoint is as it was."""
        with ExitStack() as stack:
            folder = stack.enter_context(self._scratch_folder())
            risks = [Risk(self._record, self._hashed())] if self.plan.at_risk else []
            _record(self._record, self._job, self._before, risks[0].checkpoints if risks else [])
            self.plan = replace(self.plan, at_risk=risks)
            stack.enter_context(backed_up(self._session, self.plan.job, self.plan.at_risk))
            yield folder

    def undo_saves(self) -> None:
        """Undo a trial's saves, or a script that finds its own checkpoint would go on from them."""
        if not self._tidies:
            return
        now = find_existing(self._job, self._places, heed=lambda: None)
        new = [u for u in now.keys() - self._found.keys() if self._is_a_trials(u, now[u])]
        changed = [unit for unit, was in self._found.items() if _differ(was, now.get(unit))]
        self._refuse_if_shared({location(unit) for unit in (*new, *changed)})
        for unit in new:
            restore.move(self._record, _checkpoint(0, unit, now[unit]), self._set_aside)
        if changed and not self.plan.at_risk:
            names = ", ".join(shown(location(unit)) for unit in changed[:3])
            raise GuardError(
                f"{names} changed during a trial, though its output was sent elsewhere. If the "
                "script did that, it does not save where it is told to."
            )
        stored = dict(zip(self._found, self._stored, strict=False))
        with self._session.show_progress() as on_progress:
            for unit in changed:
                list(restore.restore(self._record, stored[unit], on_progress))
        if changed:
            again = find_existing(self._job, self._places, heed=lambda: None)
            self._found = {unit: again.get(unit, was) for unit, was in self._found.items()}

    @property
    def _stored(self) -> list[Checkpoint]:
        return [checkpoint for risk in self.plan.at_risk for checkpoint in risk.checkpoints]

    @property
    def _set_aside(self) -> Path:
        return self._record.path / "set-aside"

    def _find(self) -> dict[str, DiskState]:
        return find_existing(self._job, self._places, heed=lambda: self._session.wait(0))

    def _is_a_trials(self, unit: str, snapshot: DiskState) -> bool:
        """Not an old file that a new link leads to, nor a save in a folder that may be shared."""
        is_near = any(within(location(unit), place) for place in self._own_places)
        return is_near and snapshot.saved_ns >= self._began_ns

    def _refuse_if_shared(self, saved: set[str]) -> None:
        """A run may start at any time, as from the queue, and its saves are not a trial's."""
        for run, now in _recent_runs(self._job.settings.runs_dir).items() if saved else ():
            then = self._earlier.get(run)
            has_started = len(now.attempts) > (len(then.attempts) if then else 0)
            is_at_work = has_started or (then and then.state in LIVE_STATES)
            is_near = has_started and within(now.cwd, str(self._job.cwd))
            if is_near or (is_at_work and not saved.isdisjoint(now.saved_outside)):
                raise GuardError(
                    f"{shown(min(saved))} was saved during a trial, perhaps by {run.id} and not "
                    "by the trial. Calibrate when no other run saves there."
                )

    def _is_in_the_way(self, run: RunFolder, earlier: _Earlier) -> bool:
        if earlier.state not in LIVE_STATES - {"queued"}:
            return False
        found = set(map(location, self._found))
        is_near = earlier.cwd == str(self._job.cwd) or not found.isdisjoint(earlier.saved_outside)
        return is_near and read_or_recover(run).state in LIVE_STATES

    def _make_plan(self, live: list[RunFolder], in_place: bool) -> OutputPlan:
        found = [_checkpoint(n, *item) for n, item in enumerate(self._found.items(), 1)]
        with tempfile.TemporaryDirectory() as folder:
            draft = RunFolder(Path(folder, "existing"))
            _record(draft, self._job, self._before, found)
            plan = plan_output(draft, self._job, in_place=in_place)
        for run in live:
            plan_output(run, self._job, in_place=in_place)  # for its refusal
            if plan.at_risk and any(os.path.isabs(c.path) for c in run.read_manifest().checkpoints):
                raise GuardError(f"{run.id} is saving where a trial might.\n{WAYS_OUT}")
        if plan.at_risk and len(found) > _MAX_CHECKPOINTS:
            raise GuardError(
                f"{plural(len(found), 'file')} here could be checkpoints, too many to store first. "
                f"Leave a dataset out with --ignore GLOB.\n{WAYS_OUT}"
            )
        is_small = sum(c.size_bytes or 0 for c in found) <= _STORED_REGARDLESS_BYTES
        is_small &= 0 < len(found) <= _MAX_CHECKPOINTS
        if is_small and not (plan.at_risk or live or in_place):
            risks = [Risk(draft, found)]
            writes = f"{plan.writes}; in case it strays, {put_back_promise(risks)}"
            return replace(plan, writes=writes, at_risk=risks)
        return plan

    def _hashed(self) -> list[Checkpoint]:
        total_bytes, done_bytes = sum(s.size_bytes for s in self._found.values()), 0

        def advance(count: int) -> None:
            nonlocal done_bytes
            done_bytes += count
            on_progress("reading checkpoints", done_bytes, total_bytes)

        hashed = []
        with self._session.progress() as on_progress:
            for number, (unit, snapshot) in enumerate(self._found.items(), 1):
                try:
                    sha256, files = digest(unit, snapshot, advance)
                except (Changed, OSError) as error:
                    raise GuardError(f"cannot store a checkpoint: {error}\n{WAYS_OUT}") from None
                hashed.append(
                    replace(_checkpoint(number, unit, snapshot), sha256=sha256, files=files)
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
        self._record = RunFolder(folder / "existing")
        try:
            yield folder
        finally:
            if self._set_aside.exists():
                console.warn(f"what was saved during the trials is in {shown(self._set_aside)}.")
            elif not has_pending_backup(self._record):
                shutil.rmtree(folder, ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    runs_dir.rmdir()


def _recent_runs(runs_dir: Path) -> dict[RunFolder, _Earlier]:
    runs = all_runs(runs_dir)
    older_but_live = [run for run in runs[:-_RUNS_CONSULTED] if run.lock_file.exists()]
    found = {}
    for run in [*older_but_live, *runs[-_RUNS_CONSULTED:]]:
        with suppress(GuardError):
            found[run] = run.read_manifest_as(_Earlier)
    return found


def _script(command: list[str]) -> list[str]:
    return parse_command(command).programs[-1:]


def _differ(was: DiskState, now: DiskState | None) -> bool:
    return now is None or was.files != now.files


def _checkpoint(number: int, unit: str, snapshot: DiskState) -> Checkpoint:
    """With its hashes still to be taken."""
    files = [
        CheckpointFile(path=name, size_bytes=file.size_bytes, sha256="unread")
        for name, file in snapshot.files.items()
    ]
    return Checkpoint(
        number=number,
        path=location(unit),
        size_bytes=snapshot.size_bytes,
        sha256="unread",
        state="unchecked",
        written_at=clock.stamp(snapshot.modified_ns / 1e9),
        files=None if snapshot.is_file else files,
    )


def _record(run: RunFolder, job: Job, command: list[str], checkpoints: list[Checkpoint]) -> None:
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
