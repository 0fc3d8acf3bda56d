"""The sandbox of a replay: a scratch folder with the original's code, configs and data.

Each original path has a counterpart in it: that of /home/me/project is SANDBOX/home/me/project, so
a relative path such as ../data leads to a counterpart too. `Sandbox` is the folder; `restore_code`,
`restore_configs` and `link_data` fill it; and `Relocation` rewrites the recorded job to run in it.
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
from guard.launch.recorded_code import ScratchRepository, root_of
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

_MAX_PREPARATION_S = 7 * 86400  # a sandbox that has no run after this long is abandoned
_MAX_NAMED = 5  # files in one warning

# Run by the user's interpreter. It prints sys.path and the folder of each module named on stdin,
# since an editable install may use an import hook and have no entry in sys.path. Finding a
# top-level name imports nothing.
_IMPORT_PROBE = """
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
    """Make a sandbox, and delete it afterwards unless a run keeps it.

    It lies in the runs folder, so that moving the replay's checkpoints out of it is only a rename.
    """
    folder = runs_dir / REPLAYS_FOLDER
    folder.mkdir(exist_ok=True)
    (folder / ".gitignore").write_text("*\n")
    for leftover in folder.iterdir():
        if _is_abandoned(leftover):
            shutil.rmtree(leftover, ignore_errors=True)
    # mkdtemp gives mode 0700, which matters because secrets may be written into it.
    path = Path(tempfile.mkdtemp(dir=folder))
    try:
        yield Sandbox(path)
    finally:
        if not (path / REPLAY_LINK).exists():
            shutil.rmtree(path, ignore_errors=True)


def _is_abandoned(path: Path) -> bool:
    """Whether the sandbox's run was removed, or its guard was killed before it made one."""
    with suppress(OSError):
        if (path / REPLAY_LINK).is_symlink():
            return not (path / REPLAY_LINK).exists()
        return path.is_dir() and time.time() - path.stat().st_mtime > _MAX_PREPARATION_S
    return False


class Sandbox:
    """A sandbox folder. Its methods take original paths, and never write outside the folder."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def keep_for(self, run: RunFolder) -> None:
        """Keep the sandbox until `release` or the removal of `run`, which needs it to resume."""
        with suppress(FileExistsError):
            (self.path / REPLAY_LINK).symlink_to(f"../../{run.id}")

    def release(self) -> None:
        (self.path / REPLAY_LINK).unlink()

    def path_of(self, original: Path | str) -> Path:
        """The counterpart of an original path."""
        return self.path / os.path.abspath(original).lstrip("/")

    def contains(self, path: Path) -> bool:
        """Whether `path` is inside the sandbox once its links are resolved."""
        return Path(os.path.realpath(path)).is_relative_to(self.path)

    def write(self, original: Path, data: bytes) -> None:
        if self._make_parent(original):
            target = self.path_of(original)
            mode = target.stat().st_mode if target.is_file() else 0o666
            write_atomic(target, data, sync=False, mode=mode & 0o777)

    def copy(self, original: Path) -> None:
        if self._make_parent(original):
            self.path_of(original).unlink(missing_ok=True)
            shutil.copy(original, self.path_of(original), follow_symlinks=False)

    def link(self, original: Path) -> None:
        """Link the counterpart to the original. One that exists is updated, file by file."""
        target = self.path_of(original)
        if not os.path.lexists(target):
            if self._make_parent(original):
                target.symlink_to(original)
        elif target.is_symlink() and not target.exists():  # a relative link out of the repository
            if self.contains(target):
                self._link_as(Path(os.path.realpath(target)), original)
        elif original.is_dir() and target.is_dir() and self.contains(target):
            for entry in original.iterdir():
                if entry.name != ".git" and not self.path.is_relative_to(entry):
                    self.link(entry)
        elif original.is_file() and target.is_file() and not filecmp.cmp(original, target):
            self.copy(original)

    def _link_as(self, target: Path, original: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(os.path.realpath(original))

    def _make_parent(self, original: Path) -> bool:
        """Make the counterpart's folder, or return False if a link leads it out of the sandbox."""
        parent = self.path_of(original).parent
        if inside := self.contains(parent):
            Path(os.path.realpath(parent)).mkdir(parents=True, exist_ok=True)
        return inside


def restore_code(
    run: RunFolder, manifest: Manifest, sandbox: Sandbox, secrets: Secrets
) -> Iterator[str]:
    """Check out the recorded commit and diff. Yields a warning for what may not be as it was."""
    root = root_of(manifest)
    assert manifest.git
    missing = ScratchRepository(sandbox.path_of(root), root).check_out(run, manifest)
    for name, keys in _secret_keys(manifest, "git_diff").items():
        _write_with_secrets(sandbox, root / name, sandbox.path_of(root / name), keys, secrets)
    if unrecorded := list(dict.fromkeys([*manifest.git.left_out, *missing])):
        for path in (root / name for name in unrecorded):
            if path.is_dir():
                sandbox.link(path)
            elif os.path.lexists(path):
                sandbox.copy(path)
        names = ", ".join(unrecorded[:_MAX_NAMED])
        if len(unrecorded) > _MAX_NAMED:
            names += " and more"
        yield f"the recorded diff is incomplete, so these are taken as they are now: {names}."
    if manifest.git.changed:
        yield "the code was edited while it was being recorded, so this may not be what ran."
    sandbox.path_of(manifest.cwd).mkdir(parents=True, exist_ok=True)


def restore_configs(
    run: RunFolder, manifest: Manifest, sandbox: Sandbox, secrets: Secrets
) -> Iterator[str]:
    """Write each recorded config into the sandbox. Yields a warning for one that is lost."""
    secret_keys = _secret_keys(manifest, "config")
    for entry in manifest.inputs:
        path = Path(entry.path)
        if entry.kind != "config" or _has_hash(sandbox.path_of(path), entry):
            continue
        if _has_hash(path, entry):
            sandbox.write(path, path.read_bytes())
        elif entry.copy and (copy := run.resolve(entry.copy)).is_file():
            _write_with_secrets(sandbox, path, copy, secret_keys.get(entry.path, []), secrets)
        else:
            sandbox.link(path)
            yield f"the config {shown(path)} has changed, and the run has no copy of it."


def link_data(
    run: RunFolder, manifest: Manifest, sandbox: Sandbox | None, on_progress: OnProgress
) -> Iterator[tuple[Input, str]]:
    """Check each dataset and link it into the sandbox. Yields those in doubt, and why."""

    def notify(message: Message) -> None:
        if isinstance(message, Progress):
            on_progress(message.label, message.done_bytes, message.total_bytes)

    def found_at(path: Path) -> Input:
        return datasets.record(str(path), run.runs_dir, epoch_ns(manifest.started_at), notify)

    for entry in (entry for entry in manifest.inputs if entry.kind == "data"):
        path = Path(entry.path)
        committed = sandbox and entry.sha256 and sandbox.path_of(path).exists()
        if sandbox and committed and found_at(sandbox.path_of(path)).sha256 == entry.sha256:
            continue
        if not path.exists():
            raise GuardError(f"the data {shown(path)} is gone; put it back, or link to it there")
        if not entry.sha256:
            yield entry, f"the data {shown(path)} has no recorded hash to be checked against"
        elif (now := found_at(path)).sha256 != entry.sha256:
            why = f" ({now.problem})" if now.problem else ""
            yield entry, f"the data {shown(path)} has changed since the run{why}"
        if sandbox:
            sandbox.link(path)


def _secret_keys(manifest: Manifest, source: str) -> dict[str, list[str]]:
    """The keys that were redacted from `source`, by file."""
    keys = defaultdict(list)
    for redaction in manifest.redactions:
        if redaction.source == source and redaction.path:
            keys[redaction.path].append(redaction.key)
    return keys


def _write_with_secrets(
    sandbox: Sandbox, original: Path, redacted: Path, keys: list[str], secrets: Secrets
) -> None:
    """Write a redacted file to the original's counterpart, with its secrets filled back in."""
    text, found = os.fsdecode(redacted.read_bytes()), {}
    if keys:
        with suppress(OSError):
            found = secrets_in(os.fsdecode(original.read_bytes()), code=is_code(str(original)))
        [text] = secrets.filled([text], keys, shown(original), found)
    sandbox.write(original, os.fsencode(text))


def _has_hash(path: Path, entry: Input) -> bool:
    with suppress(OSError, Changed):
        return hash_file(path) == entry.sha256
    return False


class Relocation:
    """Points a recorded job's command, settings and imports at the sandbox."""

    def __init__(self, run: RunFolder, manifest: Manifest, sandbox: Sandbox) -> None:
        self._run, self._manifest, self._sandbox = run, manifest, sandbox
        self._root, self._cwd = root_of(manifest), Path(manifest.cwd)
        outside = [c for c in recorded_checkpoints(run) if os.path.isabs(c.path)]
        self._checkpoint_folders = sorted({place_of(run, checkpoint) for checkpoint in outside})
        self._outputs = [Path(checkpoint.path) for checkpoint in outside]
        self._configs = [entry.path for entry in manifest.inputs if entry.kind == "config"]

    def relocate(self, job: Job) -> Job:
        command = [self._relocated_text(word) for word in job.command]
        given = {
            name: self._relocated_setting(name, typed) for name, typed in job.settings.given.items()
        }
        # Scans skip hidden folders such as the sandbox, unless they start inside it.
        folders = [
            str(self._sandbox.path_of(p))
            for p in self._checkpoint_folders
            if p.is_relative_to(self._root)
        ]
        given["watch"] = list(dict.fromkeys([*given.get("watch", []), *folders]))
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
            settings=Settings(given, self._sandbox.path_of(self._cwd)),
            environment=environment,
            warnings=[*job.warnings, *self._unrecorded_warnings(job.command)],
        )

    def writes_inside(self, job: Job) -> bool:
        """Whether `job` names a place in the sandbox for each of the original's checkpoints."""
        named = {Path(os.path.normpath(job.cwd / part)) for part in _argument_parts(job.command)}
        named = {path for path in named if not job.cwd.is_relative_to(path)}
        counterparts = [self._sandbox.path_of(path) for path in self._outputs]
        return bool(counterparts) and all(
            self._sandbox.contains(path) and not named.isdisjoint([path, *path.parents])
            for path in counterparts
        )

    def _relocated_path(self, typed: str) -> str:
        """The path's counterpart, or the path if only the user's tree has it, like a venv."""
        path = Path(os.path.normpath(typed))
        if typed in self._configs:
            return str(self._sandbox.path_of(path))
        if not path.is_relative_to(self._root) or path.is_relative_to(self._run.runs_dir):
            return typed
        counterpart = self._sandbox.path_of(path)
        if counterpart.exists() or not os.path.exists(path) or self._is_output(path):
            return str(self._sandbox.path) + typed
        return typed

    def _relocated_text(self, text: str) -> str:
        """Relocate every path of the project, or of a config, that occurs in `text`."""
        starts = "|".join(map(re.escape, [*self._configs, str(self._root)]))
        pattern = rf"(?<![\w./}}-])(?:{starts})(?:/[^\s,:;'\"]*)?(?![^\s,:;'\"])"
        return re.sub(pattern, lambda match: self._relocated_path(match[0]), text)

    def _is_output(self, path: Path) -> bool:
        return any(output.is_relative_to(path) for output in self._outputs)

    def _relocated_setting(self, name: str, typed: RawValue) -> RawValue:
        if name not in ("input", "config", "watch"):
            return typed
        return [
            self._relocated_path(os.path.normpath(self._cwd / os.path.expanduser(p))) for p in typed
        ]

    def _unrecorded_warnings(self, command: list[str]) -> Iterator[str]:
        """Warn of each path in the command that the project has and the sandbox lacks."""
        for part in dict.fromkeys(_argument_parts(command)):
            path = Path(os.path.normpath(self._cwd / part))
            in_project = not os.path.isabs(part) or path.is_relative_to(self._root)
            if not in_project or not os.path.exists(path) or self._is_output(path):
                continue
            if not self._sandbox.path_of(path).exists():
                fate = "is taken as it is now" if os.path.isabs(part) else "is not in the replay"
                yield f"{shown(path)} was not recorded, and {fate}; see --input."

    def _environment(self, job: Job) -> dict[str, str]:
        environment = dict(job.environment)
        is_script = job.command[0].lower().endswith(".py")
        python = (
            choose_python(job.settings.python, job.cwd) if is_script else self._manifest.env.python
        )
        if python and self._root in (home := Path(python).parents[1]).parents:
            self._sandbox.link(home)  # for a command such as .venv/bin/python or uv run
        environment["UV_NO_SYNC"] = "1"  # or uv would point the user's environment at the sandbox
        environment["PWD"] = str(self._sandbox.path_of(self._cwd))
        if self._manifest.parent and self._manifest.parent.kind == "eval" and self._configs:
            environment["GUARD_CONFIG"] = self._relocated_path(self._configs[0])
        search = [
            self._relocated_path(entry) for entry in environment.get("PYTHONPATH", "").split(":")
        ]
        own = list(self._import_folders(python, job)) if python else []
        if entries := list(dict.fromkeys(filter(None, [*search, *own]))):
            environment["PYTHONPATH"] = ":".join(entries)
        return environment

    def _import_folders(self, python: str, job: Job) -> Iterator[str]:
        """The counterparts of the folders from which the interpreter imports the project."""
        names = "\n".join(_top_level_names(self._sandbox.path_of(self._root))).encode()
        command = [python, "-B", "-c", _IMPORT_PROBE]
        printed = program_output(command, job.cwd, env=dict(job.environment), stdin=names)
        answer = re.search(r"^guard (\[.*\])$", printed.decode(errors="replace"), re.MULTILINE)
        if not answer:
            raise GuardError(f"{python} does not answer as Python does")
        for folder in filter(os.path.isabs, ast.literal_eval(answer[1])):
            counterpart = self._sandbox.path_of(os.path.realpath(folder))
            is_own = counterpart.is_relative_to(self._sandbox.path_of(self._root))
            if is_own and counterpart.is_dir() and self._sandbox.contains(counterpart):
                yield str(counterpart)


def _argument_parts(command: list[str]) -> Iterator[str]:
    """The pieces of the arguments that could be paths, such as both halves of `--out=x`."""
    for word in command[1:]:
        yield from filter(None, {word, *re.split(r"[=,\s]", word)})


def _top_level_names(root: Path) -> set[str]:
    """The names under which the project's modules and packages could be imported."""
    names: set[str] = set()
    for _, folders, files in os.walk(root):
        if "__init__.py" in files:
            folders.clear()
            continue
        folders[:] = filter(str.isidentifier, folders)
        names.update(folders, (file[:-3] for file in files if file.endswith(".py")))
    return {name for name in names if name.isidentifier() and name.isascii()}
