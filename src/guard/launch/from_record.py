"""Rebuilding a run's job from its record: its command, settings, variables, configs and secrets.

The record has a redaction marker wherever a secret was. Each is filled in again, and no command
runs with a marker in it. What cannot be restored is in the job's `warnings`.
"""

import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from guard.command.edit import with_options
from guard.core.errors import GuardError, UsageError
from guard.core.hashing import Changed, hash_file
from guard.core.paths import shown
from guard.provenance.interpreter import python_of
from guard.provenance.redaction import Redactor, is_code
from guard.provenance.secret_names import MARKER
from guard.provenance.startup import MAX_CONFIG_BYTES
from guard.remotes.relocate import ran_elsewhere
from guard.runs.addresses import anchored, is_name, parse_remote
from guard.runs.moves import moved_program
from guard.runs.options import OPTIONS
from guard.runs.records import Input, Manifest
from guard.runs.run import RunFolder
from guard.runs.settings import RawValue, Settings
from guard.supervisor.job import Job

# Secrets by key: a value for each of the key's markers in turn. The last serves any further ones.
Values = dict[str, list[str]]

# These belong to a shell or to one launch, and would be wrong in another.
_TRANSIENT_VARIABLES = (
    r"PATH|VIRTUAL_ENV|CONDA_.*|MASTER_.*|.*RANK|WORLD_SIZE|SLURM_.*|WANDB_SERVICE"
)


class Secrets:
    """Values for a record's redacted secrets: from `--secret KEY=VALUE`, or the environment."""

    def __init__(self, raw: Iterable[str] = ()) -> None:
        self._given: Values = defaultdict(list)
        for pair in raw:
            key, _, value = pair.partition("=")
            if not key.strip() or not value or MARKER in value:
                raise UsageError("--secret takes KEY=VALUE")
            self._given[_variable_name(key)].append(value)

    def values(self, key: str) -> list[str]:
        name = _variable_name(key)
        return self._given.get(name) or list(filter(None, [os.environ.get(name)]))

    def filled(
        self, texts: list[str], keys: list[str], where: str, found: Values | None = None
    ) -> list[str]:
        """`texts` with a value for each marker; `keys` names the markers in order.

        What was `found` in the original file comes after --secret, and before the environment.
        """
        known = {
            key: self._given.get(_variable_name(key)) or (found or {}).get(key) or self.values(key)
            for key in keys
        }
        if missing := [key for key in known if not known[key]]:
            raise GuardError(
                f"{where} had a secret, which guard did not record. Set "
                f"{' and '.join(map(_variable_name, missing))} in the environment, or add "
                + " ".join(f"--secret {key}=VALUE" for key in missing)
            )
        if sum(text.count(MARKER) for text in texts) != len(keys):
            raise GuardError(f"{where} has a {MARKER} that the run's record does not explain")
        next_keys, used = iter(keys), Counter[str]()

        def fill(_: re.Match[str]) -> str:
            key = next(next_keys)
            used[key] += 1
            value = known[key][min(used[key], len(known[key])) - 1]
            if key == _variable_name(key):
                os.environ[key] = value  # only from there will the next record know it as secret
            return value

        return [re.sub(MARKER, fill, text) for text in texts]


def missing_secrets(manifest: Manifest) -> list[str]:
    """The keys of the command's secrets that the environment does not supply."""
    keys = dict.fromkeys(r.key for r in manifest.redactions if r.source == "command")
    return [key for key in keys if not Secrets().values(key)]


def secrets_in(text: str, *, code: bool) -> Values:
    """The secrets that redaction would remove from `text`."""
    found: Values = defaultdict(list)
    for key, value in Redactor().secrets(text, code=code):
        found[key].append(value)
    return found


def _variable_name(key: str) -> str:
    return re.sub(r"\W+", "_", key.strip()).strip("_").upper()


def recorded_job(
    run: RunFolder,
    flags: Mapping[str, RawValue],
    secrets: Secrets,
    *,
    without: Collection[str] = (),
    cwd: Path | None = None,
) -> Job:
    """The run's job, as a new run unless the caller sets `job.run`. Raises GuardError.

    `flags` win over the recorded settings, of which those named in `without` are dropped. `cwd`
    stands in for the run's directory.
    """
    manifest = run.read_manifest()
    if not manifest.command or not manifest.attempts or not manifest.attempts[-1].command:
        raise GuardError(f"{run.id} was not started by guard exec, so it has no command to run")
    if is_pulled := ran_elsewhere(run, manifest):
        manifest = _for_this_machine(manifest)
    cwd = cwd or Path(manifest.cwd)
    if not os.path.isdir(cwd):
        raise GuardError(f"{run.id} ran in {cwd}, which is gone; put it back, or link to it there")
    of_command = [r for r in manifest.redactions if r.source == "command"]
    command = secrets.filled(manifest.command, [r.key for r in of_command], "the command")
    options = {n: v for n, v in manifest.options.items() if n in OPTIONS and n not in without}
    options |= {name: absolute_option(name, raw) for name, raw in flags.items()}
    if command[0].lower().endswith(".py") and "python" not in flags and not is_pulled:
        options["python"] = recorded_python(manifest)
    for name, raw in options.items():
        if MARKER in raw:
            raise GuardError(f"--{name} had a secret, which guard did not record; give it again")
    environment, warnings = _environment(manifest, command, cwd, secrets)
    settings = Settings(options | {"runs-dir": str(run.runs_dir)}, cwd)
    return Job(
        command=command,
        settings=settings,
        environment=environment,
        hash_seed=manifest.hash_seed,
        warnings=warnings,
    )


def with_added_arguments(job: Job, additions: Iterable[list[str]]) -> Job:
    """`job`, with the arguments of each `guard resume RUN -- ARGS` in turn. Raises GuardError."""
    command = job.command
    for added in filter(None, additions):
        command = with_options(command, job.cwd, added)
    if any(MARKER in word for word in command):
        raise GuardError(
            "an argument that was added to the run had a secret; give it again after --"
        )
    return replace(job, command=command)


def recorded_python(manifest: Manifest) -> str:
    """The interpreter of a .py script's last attempt."""
    moves = [move for move in manifest.moves if move.attempts >= len(manifest.attempts)]
    python = moved_program(manifest.attempts[-1].command[0], moves)
    if not os.access(python, os.X_OK):
        raise GuardError(f"the run's interpreter, {python}, is gone; name another with --python")
    return python


@contextmanager
def saved_configs(
    run: RunFolder, job: Job, secrets: Secrets, *, as_now: Collection[str] = ()
) -> Iterator[Job]:
    """Yield `job` with the saved copy in the place of each config file that has changed.

    Those named in `as_now` are left as they are. A copy with its secrets put back is kept out of
    the run's folder, and goes when the block ends.
    """
    manifest = run.read_manifest()
    command, warnings, changed = job.command, [], {}
    wanted_now = {os.path.abspath(os.path.expanduser(path)) for path in as_now}
    with tempfile.TemporaryDirectory(prefix="guard-") as private:
        for number, entry in enumerate(manifest.inputs):
            if entry.kind != "config" or _is_unchanged(entry, job):
                continue
            change = f"the config {shown(entry.path)} " + (
                "has changed" if os.path.exists(entry.path) else "is gone"
            )
            is_named = with_path_replaced(command, job.cwd, entry.path, "") != command
            if entry.path in wanted_now or not is_named or not _has_copy(run, entry):
                warnings.append(f"{change} since the run began, and is taken as it is now.")
                changed[entry.path] = _hash_now(entry, job)
                continue
            copy = _copy_with_secrets(run, manifest, entry, secrets, Path(private, str(number)))
            command = with_path_replaced(command, job.cwd, entry.path, str(copy))
            warnings.append(f"{change}, so the run's saved copy is used.")
            if os.path.exists(entry.path):
                warnings[-1] += f" To use it as it is now, add --config {shown(entry.path)}"
        warnings = [*job.warnings, *warnings]
        replaced = {new: old for new, old in zip(command, job.command, strict=True) if new != old}
        yield replace(
            job,
            command=command,
            warnings=warnings,
            changed_inputs=changed,
            replaced_arguments=replaced,
        )


def _for_this_machine(manifest: Manifest) -> Manifest:
    """The manifest without another machine's interpreter, paths and choice of cards."""
    program, *arguments = manifest.command
    is_gone = os.path.isabs(program) and not program.endswith(".py") and not os.path.exists(program)
    variables = {
        name: value
        for name, value in manifest.env.variables.items()
        if "/" not in value and not name.endswith("_VISIBLE_DEVICES")
    }
    return replace(
        manifest,
        command=[os.path.basename(program) if is_gone else program, *arguments],
        options={name: raw for name, raw in manifest.options.items() if name != "python"},
        env=replace(manifest.env, python=None, variables=variables),
    )


def absolute_option(name: str, raw: RawValue) -> RawValue:
    """An option's value, with a path made absolute from the current directory."""
    if isinstance(raw, list):
        return [str(absolute_option(name, item)) for item in raw]
    if OPTIONS[name].parse is parse_remote and not is_name(raw.strip()):
        return anchored(raw.strip(), Path.cwd())
    on_path = name == "python" and "/" not in raw and not os.path.exists(raw)
    is_path = OPTIONS[name].path and raw.strip() and not on_path
    return os.path.abspath(os.path.expanduser(raw)) if is_path else raw


def _environment(
    manifest: Manifest, command: list[str], cwd: Path, secrets: Secrets
) -> tuple[dict[str, str], list[str]]:
    """This environment with the recorded variables that it lacks, and warnings of differences."""
    environment, warnings, restored = dict(os.environ), [], []
    for name, value in manifest.env.variables.items():
        if re.fullmatch(_TRANSIENT_VARIABLES, name):
            continue
        if MARKER in value:
            environment.update((name, secret) for secret in secrets.values(name))
            if name not in environment:
                warnings.append(f"{name} held a secret, and is not set now; see --secret.")
        elif name not in environment:
            environment[name] = value
            restored.append(name)
        elif environment[name] != value:
            warnings.append(f"{name} has changed since the run began, when it was {value}.")
    if restored:
        warnings.append(f"set again as when the run began: {', '.join(restored)}.")
    python = manifest.env.python
    is_found = command[0].lower().endswith(".py") or python == python_of(command, cwd)
    if python and not is_found and os.access(python, os.X_OK):
        environment["PATH"] = os.pathsep.join([os.path.dirname(python), *os.get_exec_path()])
    return environment, warnings


def _is_unchanged(entry: Input, job: Job) -> bool:
    return entry.sha256 is not None and _hash_now(entry, job) == entry.sha256


def _hash_now(entry: Input, job: Job) -> str | None:
    with suppress(OSError, Changed):
        return hash_file(job.source_of(entry.path))
    return None


def _has_copy(run: RunFolder, entry: Input) -> bool:
    return entry.copy is not None and run.resolve(entry.copy).is_file()


def _copy_with_secrets(
    run: RunFolder, manifest: Manifest, entry: Input, secrets: Secrets, private: Path
) -> Path:
    copy = run.resolve(entry.copy or "")
    keys = [r.key for r in manifest.redactions if r.source == "config" and r.path == entry.path]
    if not keys:
        return copy
    found = {}
    with suppress(OSError), open(entry.path, "rb") as file:
        text_now = file.read(MAX_CONFIG_BYTES).decode(errors="replace")
        found = secrets_in(text_now, code=is_code(entry.path))
    saved = copy.read_bytes().decode(errors="replace")
    [text] = secrets.filled([saved], keys, f"the config {shown(entry.path)}", found)
    private.mkdir()
    (private / copy.name).write_bytes(os.fsencode(text))
    return private / copy.name


def with_path_replaced(command: list[str], cwd: Path, old: str, new: str) -> list[str]:
    """The command, with `new` wherever it names file `old`: alone, after = or @, or in a list."""
    real = os.path.realpath(old)

    def swapped(piece: str) -> str:
        names_it = piece and os.path.realpath(cwd / os.path.expanduser(piece)) == real
        return new if names_it else piece

    def word_swapped(word: str) -> str:
        whole = swapped(word)
        return whole if whole != word else "".join(map(swapped, re.split(r"([=,]|^@)", word)))

    return [command[0], *map(word_swapped, command[1:])]
