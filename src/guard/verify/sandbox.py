"""The sandbox of a replay: a scratch folder with the original's code, configs and data.

Each original path has a counterpart in it: that of /home/me/project is SANDBOX/home/me/project, so
a relative path such as ../data leads to a counterpart too. `Sandbox` is the folder, which
sandbox_contents.py fills, and `Relocation` rewrites the recorded job to run in it.
"""

import ast
import os
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from guard.core.atomic import write_atomic
from guard.core.errors import GuardError
from guard.core.paths import real_path, shown
from guard.launch.recorded_code import root_of
from guard.launch.restore import place_of
from guard.process import mounts
from guard.provenance.interpreter import choose_python
from guard.provenance.programs import program_output
from guard.runs.checkpoints import recorded_checkpoints
from guard.runs.markers import REPLAY_LINK, REPLAYS_FOLDER
from guard.runs.records import Manifest
from guard.runs.run import RunFolder
from guard.runs.settings import RawValue, Settings
from guard.supervisor.job import Job

_MAX_PREPARATION_S = 7 * 86400  # a sandbox that has no run after this long is abandoned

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
        self.path, self.runs_dir = path, path.parents[1]
        self.left_out: list[Path] = []  # originals that runs have made
        self.mounted: set[Path] = set()
        self.current_inputs: set[Path] = set()  # originals that are taken as they are now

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

    def link(self, original: Path) -> None:
        """Link the counterpart, unless it exists, to the original. Writes go through."""
        if not os.path.lexists(self.path_of(original)) and self._make_parent(original):
            self.path_of(original).symlink_to(original)

    def add_mount(self, mount: mounts.Mount) -> None:
        self.mounted.add(Path(mount.target))
        mounts.add_to_list(str(self.path), mount)

    def is_mounted(self, original: Path) -> bool:
        """Whether the counterpart is in a mount, and so is there only for the replay itself."""
        target = self.path_of(original)
        target = real_path(target.parent) / target.name
        return bool(self.mounted) and not self.mounted.isdisjoint([target, *target.parents])

    def has(self, original: Path) -> bool:
        """Whether the replay will find the counterpart."""
        return self.path_of(original).exists() or (self.is_mounted(original) and original.exists())

    def _make_parent(self, original: Path) -> bool:
        """Make the counterpart's folder, or return False if a link leads it out of the sandbox."""
        parent = self.path_of(original).parent
        if inside := self.contains(parent):
            Path(os.path.realpath(parent)).mkdir(parents=True, exist_ok=True)
        return inside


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
        if self._sandbox.has(path) or not os.path.exists(path) or self._is_output(path):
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
        paths = [os.path.normpath(self._cwd / os.path.expanduser(p)) for p in typed]
        # guard hashes inputs from outside the replay's mounts.
        unseen = self._sandbox.current_inputs if self._sandbox.mounted else set()
        return [p if Path(p) in unseen else self._relocated_path(p) for p in paths]

    def _unrecorded_warnings(self, command: list[str]) -> Iterator[str]:
        """Warn of each path in the command that the project has and the sandbox lacks."""
        for part in dict.fromkeys(_argument_parts(command)):
            path = Path(os.path.normpath(self._cwd / part))
            in_project = not os.path.isabs(part) or path.is_relative_to(self._root)
            if not in_project or not os.path.exists(path) or self._is_output(path):
                continue
            if not self._sandbox.has(path):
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
        if self._manifest.is_evaluation and self._configs:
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
