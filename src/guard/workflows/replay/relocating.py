"""A recorded job, moved into the scratch folder: its paths, its settings and its imports."""

import ast
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.provenance import programs
from guard.provenance.interpreter import choose_python
from guard.runs.folder import RunFolder
from guard.runs.records import Manifest
from guard.runs.settings import Settings, Typed
from guard.supervisor.job import Job
from guard.workflows.moving import place_of
from guard.workflows.recorded_code import root_of
from guard.workflows.replay.mirror import Mirror
from guard.workflows.selection import recorded_checkpoints, shown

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


class Relocation:
    def __init__(self, run: RunFolder, manifest: Manifest, mirror: Mirror) -> None:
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

    def _setting(self, name: str, typed: Typed) -> Typed:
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
            choose_python(job.settings["python"], job.cwd)
            if is_script
            else self._manifest.env.python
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
        printed = programs.output(command, job.cwd, env=dict(job.environment), stdin=names)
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
