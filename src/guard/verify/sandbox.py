"""The scratch folder of a replay, in which each of the original's paths has a counterpart.

/home/me/project is mirrored at SCRATCH/home/me/project, so that a relative path such as ../data
leads to a counterpart too.

Putting a run's code, configs and data into a scratch folder, as they were.

A recorded job, moved into the scratch folder: its paths, its settings and its imports.
"""

import ast
import filecmp
import os
import re
import shlex
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from guard.core.atomic import write_atomic
from guard.core.clock import epoch_ns
from guard.core.errors import GuardError
from guard.core.hashing import Changed, hash_file
from guard.core.paths import shown
from guard.core.progress import OnProgress
from guard.launch.from_record import Secrets, secrets_in
from guard.launch.recorded_code import Scratch, root_of
from guard.launch.restore import place_of
from guard.provenance import datasets
from guard.provenance.interpreter import choose_python
from guard.provenance.programs import program_output
from guard.provenance.redaction import is_code
from guard.runs.checkpoints import recorded_checkpoints
from guard.runs.markers import REPLAY_LINK, REPLAYS_FOLDER
from guard.runs.messages import Message, Progress
from guard.runs.records import Input, Manifest
from guard.runs.run import RunFolder
from guard.runs.settings import RawValue, Settings
from guard.supervisor.job import Job

_LONGEST_PREPARATION_S = 7 * 86400

_MAX_NAMED = 5

# Where the interpreter looks, and where it finds each name on stdin. An editable install may answer
# through a hook and have no entry in sys.path. Finding a top-level name imports nothing.
_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.util
found = list(sys.path)
for name in sys.stdin.read().split():
    spec = None if name in sys.modules else importlib.util.find_spec(name)
    if spec:
        places = spec.submodule_search_locations or [spec.origin or ""]
        found += [place.rpartition("/")[0] for place in places]
print("\\nguard", ascii(found))
"""


@contextmanager
def open_sandbox(runs_dir: Path) -> Iterator["Sandbox"]:
    """Beside the runs, so that the replay's checkpoints can be moved to its folder for free."""
    folder = runs_dir / REPLAYS_FOLDER
    folder.mkdir(exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    for leftover in folder.iterdir():
        if _is_abandoned(leftover):
            shutil.rmtree(leftover, ignore_errors=True)
    # Only its owner can enter it, as it may come to hold secrets.
    path = Path(tempfile.mkdtemp(dir=folder))
    try:
        yield Sandbox(path)
    finally:
        if not (path / REPLAY_LINK).exists():
            shutil.rmtree(path, ignore_errors=True)


def _is_abandoned(path: Path) -> bool:
    """Its run has been removed, or its guard was killed before it had one."""
    with suppress(OSError):
        if (path / REPLAY_LINK).is_symlink():
            return not (path / REPLAY_LINK).exists()
        return path.is_dir() and time.time() - path.stat().st_mtime > _LONGEST_PREPARATION_S
    return False


class Sandbox:
    def __init__(self, path: Path) -> None:
        self.path = path

    def keep_for(self, run: RunFolder) -> None:
        """Until `release`, or until the run is removed: it cannot be resumed without this."""
        with suppress(FileExistsError):
            (self.path / REPLAY_LINK).symlink_to(f"../../{run.id}")

    def release(self) -> None:
        (self.path / REPLAY_LINK).unlink()

    def of(self, original: Path | str) -> Path:
        return self.path / os.path.abspath(original).lstrip("/")

    def holds(self, path: Path) -> bool:
        """Whether writing there stays inside, whatever links lead on the way."""
        return Path(os.path.realpath(path)).is_relative_to(self.path)

    def write(self, original: Path, data: bytes) -> None:
        if self._make_room(original):
            target = self.of(original)
            mode = target.stat().st_mode if target.is_file() else 0o666
            write_atomic(target, data, sync=False, mode=mode & 0o777)

    def copy(self, original: Path) -> None:
        if self._make_room(original):
            self.of(original).unlink(missing_ok=True)
            shutil.copy(original, self.of(original), follow_symlinks=False)

    def link(self, original: Path) -> None:
        """Make the counterpart show what the original holds. What is there already is amended."""
        target = self.of(original)
        if not os.path.lexists(target):
            if self._make_room(original):
                target.symlink_to(original)
        elif target.is_symlink() and not target.exists():  # a relative link out of the repository
            if self.holds(target):
                self._link_as(Path(os.path.realpath(target)), original)
        elif original.is_dir() and target.is_dir() and self.holds(target):
            for entry in original.iterdir():
                if entry.name != ".git" and not self.path.is_relative_to(entry):
                    self.link(entry)
        elif original.is_file() and target.is_file() and not filecmp.cmp(original, target):
            self.copy(original)

    def _link_as(self, target: Path, original: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(os.path.realpath(original))

    def _make_room(self, original: Path) -> bool:
        parent = self.of(original).parent
        if inside := self.holds(parent):
            Path(os.path.realpath(parent)).mkdir(parents=True, exist_ok=True)
        return inside


def put_code(
    run: RunFolder, manifest: Manifest, mirror: Sandbox, secrets: Secrets
) -> Iterator[str]:
    """Yields a warning for whatever could not be as it was."""
    root = root_of(manifest)
    assert manifest.git
    missing = Scratch(mirror.of(root), root).check_out(run, manifest)
    for name, keys in _secret_keys(manifest, "git_diff").items():
        _write_with_secrets(mirror, root / name, mirror.of(root / name), keys, secrets)
    if unrecorded := list(dict.fromkeys([*manifest.git.left_out, *missing])):
        for path in (root / name for name in unrecorded):
            if path.is_dir():
                mirror.link(path)
            elif os.path.lexists(path):
                mirror.copy(path)
        names = ", ".join(unrecorded[:_MAX_NAMED]) + " and more" * (len(unrecorded) > _MAX_NAMED)
        yield f"the recorded diff is incomplete, so these are taken as they are now: {names}."
    if manifest.git.changed:
        yield "the code was edited while it was being recorded, so this may not be what ran."
    mirror.of(manifest.cwd).mkdir(parents=True, exist_ok=True)


def put_configs(
    run: RunFolder, manifest: Manifest, mirror: Sandbox, secrets: Secrets
) -> Iterator[str]:
    secret_keys = _secret_keys(manifest, "config")
    for entry in manifest.inputs:
        path = Path(entry.path)
        if entry.kind != "config" or _has_hash(mirror.of(path), entry):
            continue
        if _has_hash(path, entry):
            mirror.write(path, path.read_bytes())
        elif entry.copy and (copy := run.resolve(entry.copy)).is_file():
            _write_with_secrets(mirror, path, copy, secret_keys.get(entry.path, []), secrets)
        else:
            mirror.link(path)
            yield f"the config {shown(path)} has changed, and the run has no copy of it."


def put_data(
    run: RunFolder, manifest: Manifest, mirror: Sandbox | None, on_progress: OnProgress
) -> Iterator[tuple[Input, str]]:
    """Yields each input that is not known to be as it was, and what is the matter with it."""

    def notify(notice: Message) -> None:
        if isinstance(notice, Progress):
            on_progress(notice.label, notice.done_bytes, notice.total_bytes)

    def found_at(path: Path) -> Input:
        return datasets.record(str(path), run.runs_dir, epoch_ns(manifest.started_at), notify)

    for entry in (entry for entry in manifest.inputs if entry.kind == "data"):
        path = Path(entry.path)
        committed = mirror and entry.sha256 and mirror.of(path).exists()
        if mirror and committed and found_at(mirror.of(path)).sha256 == entry.sha256:
            continue
        if not path.exists():
            raise GuardError(f"the data {shown(path)} is gone; put it back, or link to it there")
        if not entry.sha256:
            yield entry, f"the data {shown(path)} has no recorded hash to be checked against"
        elif (now := found_at(path)).sha256 != entry.sha256:
            why = f" ({now.problem})" if now.problem else ""
            yield entry, f"the data {shown(path)} has changed since the run{why}"
        if mirror:
            mirror.link(path)


def _secret_keys(manifest: Manifest, source: str) -> dict[str, list[str]]:
    keys = defaultdict(list)
    for redaction in manifest.redactions:
        if redaction.source == source and redaction.path:
            keys[redaction.path].append(redaction.key)
    return keys


def _write_with_secrets(
    mirror: Sandbox, original: Path, redacted: Path, keys: list[str], secrets: Secrets
) -> None:
    text, found = os.fsdecode(redacted.read_bytes()), {}
    if keys:
        with suppress(OSError):
            found = secrets_in(os.fsdecode(original.read_bytes()), code=is_code(str(original)))
        [text] = secrets.filled([text], keys, shown(original), found)
    mirror.write(original, os.fsencode(text))


def _has_hash(path: Path, entry: Input) -> bool:
    with suppress(OSError, Changed):
        return hash_file(path) == entry.sha256
    return False


class Relocation:
    def __init__(self, run: RunFolder, manifest: Manifest, mirror: Sandbox) -> None:
        self._run, self._manifest, self._mirror = run, manifest, mirror
        self._root, self._cwd = root_of(manifest), Path(manifest.cwd)
        outside = [c for c in recorded_checkpoints(run) if os.path.isabs(c.path)]
        self._places = sorted({place_of(run, checkpoint) for checkpoint in outside})
        self._outputs = [Path(checkpoint.path) for checkpoint in outside]
        self._configs = [entry.path for entry in manifest.inputs if entry.kind == "config"]

    def job(self, job: Job) -> Job:
        command = [self._moved_text(word) for word in job.command]
        given = {name: self._setting(name, typed) for name, typed in job.settings.given.items()}
        # Scans skip hidden folders such as the scratch one, unless they start inside it.
        ours = [str(self._mirror.of(p)) for p in self._places if p.is_relative_to(self._root)]
        given["watch"] = list(dict.fromkeys([*given.get("watch", []), *ours]))
        environment = self._environment(job)
        program = self._cwd / command[0]
        if program.is_file() and not (job.cwd / command[0]).exists():
            raise GuardError(
                f"{shown(program)} is not in the recorded commit or diff. To use it as it is now, "
                f"add --input {shlex.quote(shown(program))}"
            )
        return replace(
            job,
            command=command,
            settings=Settings(given, self._mirror.of(self._cwd)),
            environment=environment,
            warnings=[*job.warnings, *self._unrecorded(job.command)],
        )

    def writes_inside(self, job: Job) -> bool:
        """Whether, for each of the original's checkpoints, `job` names a place in the scratch."""
        named = {Path(os.path.normpath(job.cwd / piece)) for piece in _pieces(job.command)}
        named = {path for path in named if not job.cwd.is_relative_to(path)}
        counterparts = [self._mirror.of(path) for path in self._outputs]
        return bool(counterparts) and all(
            self._mirror.holds(path) and not named.isdisjoint([path, *path.parents])
            for path in counterparts
        )

    def _moved(self, typed: str) -> str:
        """What only the user's own tree has, such as an environment, is still taken from there."""
        path = Path(os.path.normpath(typed))
        if typed in self._configs:
            return str(self._mirror.of(path))
        if not path.is_relative_to(self._root) or path.is_relative_to(self._run.runs_dir):
            return typed
        counterpart = self._mirror.of(path)
        if counterpart.exists() or not os.path.exists(path) or self._is_output(path):
            return str(self._mirror.path) + typed
        return typed

    def _moved_text(self, text: str) -> str:
        starts = "|".join(map(re.escape, [*self._configs, str(self._root)]))
        pattern = rf"(?<![\w./}}-])(?:{starts})(?:/[^\s,:;'\"]*)?(?![^\s,:;'\"])"
        return re.sub(pattern, lambda match: self._moved(match[0]), text)

    def _is_output(self, path: Path) -> bool:
        return any(output.is_relative_to(path) for output in self._outputs)

    def _setting(self, name: str, typed: RawValue) -> RawValue:
        if name not in ("input", "config", "watch"):
            return typed
        return [self._moved(os.path.normpath(self._cwd / os.path.expanduser(p))) for p in typed]

    def _unrecorded(self, command: list[str]) -> Iterator[str]:
        for piece in dict.fromkeys(_pieces(command)):
            path = Path(os.path.normpath(self._cwd / piece))
            is_ours = not os.path.isabs(piece) or path.is_relative_to(self._root)
            if not is_ours or not os.path.exists(path) or self._is_output(path):
                continue
            if not self._mirror.of(path).exists():
                fate = "is taken as it is now" if os.path.isabs(piece) else "is not in the replay"
                yield f"{shown(path)} was not recorded, and {fate}; see --input."

    def _environment(self, job: Job) -> dict[str, str]:
        environment = dict(job.environment)
        is_script = job.command[0].lower().endswith(".py")
        python = (
            choose_python(job.settings.python, job.cwd) if is_script else self._manifest.env.python
        )
        if python and self._root in (home := Path(python).parents[1]).parents:
            self._mirror.link(home)  # for a command such as .venv/bin/python or uv run
        environment["UV_NO_SYNC"] = "1"  # or uv would point the user's environment at the scratch
        environment["PWD"] = str(self._mirror.of(self._cwd))
        if self._manifest.parent and self._manifest.parent.kind == "eval" and self._configs:
            environment["GUARD_CONFIG"] = self._moved(self._configs[0])
        search = [self._moved(entry) for entry in environment.get("PYTHONPATH", "").split(":")]
        own = list(self._import_folders(python, job)) if python else []
        if entries := list(dict.fromkeys(filter(None, [*search, *own]))):
            environment["PYTHONPATH"] = ":".join(entries)
        return environment

    def _import_folders(self, python: str, job: Job) -> Iterator[str]:
        """The counterparts of the folders from which the interpreter imports the project."""
        names = "\n".join(_top_level_names(self._mirror.of(self._root))).encode()
        command = [python, "-B", "-c", _PROBE]
        printed = program_output(command, job.cwd, env=dict(job.environment), stdin=names)
        answer = re.search(r"^guard (\[.*\])$", printed.decode(errors="replace"), re.MULTILINE)
        if not answer:
            raise GuardError(f"{python} does not answer as Python does")
        for folder in filter(os.path.isabs, ast.literal_eval(answer[1])):
            counterpart = self._mirror.of(os.path.realpath(folder))
            is_own = counterpart.is_relative_to(self._mirror.of(self._root))
            if is_own and counterpart.is_dir() and self._mirror.holds(counterpart):
                yield str(counterpart)


def _pieces(command: list[str]) -> Iterator[str]:
    for word in command[1:]:
        yield from filter(None, {word, *re.split(r"[=,\s]", word)})


def _top_level_names(root: Path) -> set[str]:
    names: set[str] = set()
    for _, folders, files in os.walk(root):
        if "__init__.py" in files:
            folders.clear()
            continue
        folders[:] = filter(str.isidentifier, folders)
        names.update(folders, (file[:-3] for file in files if file.endswith(".py")))
    return {name for name in names if name.isidentifier() and name.isascii()}
