"""`guard submit --sweep`: the job for each combination of a grid."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from pathlib import Path

from msgspec.structs import replace

from guard.command import grid
from guard.command.frameworks import uses_hydra
from guard.command.parse import script_text
from guard.core.errors import UsageError
from guard.core.paths import shown
from guard.core.text import first_few, plural
from guard.daemon.queue import Queue
from guard.daemon.submit import NewJob
from guard.launch.shared_output import check_outputs, with_own_output
from guard.provenance import pins
from guard.provenance.configs import parse_value
from guard.provenance.redaction import Redactor, redact_command
from guard.provenance.secret_names import MARKER
from guard.runs.command_line import line_in
from guard.runs.records import Manifest
from guard.runs.settings import Settings
from guard.runs.sweeps import sweeps_in
from guard.supervisor.job import Job

_MAX_NAME_LENGTH = 100
_SETTINGS_WITH_PARAMS = ("watch", "config", "input")


def plan_sweep(
    job: Job, name: str, grids: Sequence[str], *, in_place: bool, warn: Callable[[str], None]
) -> tuple[list[NewJob], list[str]]:
    """The jobs to queue, and the ids of those that the sweep has already. Raises GuardError."""
    if not name.strip() or len(name) > _MAX_NAME_LENGTH or not name.isprintable():
        raise UsageError(f"--sweep takes a name of up to {_MAX_NAME_LENGTH} printable characters")
    points = grid.combinations(grids)
    _refuse_flags_for_hydra(job, points[0])
    if unfilled := grid.unfilled_placeholders(job.command, points[0]):
        warn(f"no --grid fills in {first_few(unfilled)}, so the script gets that as it stands.")
    for key in grid.keys_only_in_outputs(job.command, points[0]):
        warn(f"{{{key}}} only names the output. If it is a setting, add --{key} {{{key}}}.")
    earlier = _earlier_runs(job.settings.runs_dir, name)
    folders = {pins.pin_folder(job.settings.runs_dir, m.pin): None for m in earlier if m.pin}
    job = replace(job, pin=next(filter(pins.is_whole, folders), None))

    def job_at(params: grid.Params) -> NewJob:
        one = _job_at(job, name, params)
        return one if in_place else one._replace(job=with_own_output(one.job))

    by_point = defaultdict(list)
    for manifest in earlier:
        by_point[_point(manifest.params)].append(manifest)
    found = [
        next(
            (m.run_id for m in by_point[_point(params)] if _is_run_of(job_at(m.params).job, m)),
            None,
        )
        for params in points
    ]
    new = [job_at(params) for params, run_id in zip(points, found, strict=True) if not run_id]
    if hidden := {key for one in new for key, value in one.params.items() if MARKER in value}:
        warn(
            f"--grid {min(hidden)} is taken for a secret, so no record has its values, and the "
            "table cannot tell them apart."
        )
    commands = [*(one.job.command for one in new), *(manifest.command for manifest in earlier)]
    doubt = check_outputs(commands, job.cwd) if new and commands[1:] and not in_place else None
    if doubt:
        warn(doubt)
    if new and folders and not job.pin:
        warn(f"the pinned code of {name} is gone, so its new runs get the code as it is now.")
    if job.pin and (changed := sorted(map(shown, pins.changed_files(job.pin)))):
        warn(
            f"{name} keeps the code that it began with, though this has changed: "
            f"{first_few(changed)}. For the new code, give the sweep another name."
        )
    if known := [run_id for run_id in found if run_id]:
        line = line_in(job.settings.runs_dir, "resume", "--sweep", name)
        unfinished = {m.run_id for m in earlier if m.state != "completed"}.intersection(known)
        advice = f" To finish those: {line}" if unfinished else ""
        warn(f"{name} has {plural(len(known), 'run')} of these already.{advice}")
    return new, known


def _earlier_runs(runs_dir: Path, name: str) -> list[Manifest]:
    """Those of the sweep, but for any that never started and that the queue no longer knows."""
    queue = Queue()
    manifests = {run: run.read_manifest() for run in sweeps_in(runs_dir).get(name, [])}
    return [one for run, one in manifests.items() if one.attempts or queue.as_submitted(run)]


def _point(params: grid.Params) -> frozenset[tuple[str, object]]:
    """The same in any order of the keys, and however a number is spelled."""
    values = ((key, text, parse_value(text)) for key, text in params.items())
    return frozenset((k, v if type(v) in (int, float) else text) for k, text, v in values)


def _is_run_of(job: Job, manifest: Manifest) -> bool:
    """Whether the run was submitted with the job's command and configs, however paths are typed."""

    def as_paths(words: Iterable[str]) -> list[list[str]]:
        return [job.settings.absolute(word.split("=")) for word in words]

    command = manifest.submitted_command or manifest.command
    configs = job.settings.absolute(manifest.options.get("config", []))
    is_same_config = configs == job.settings.absolute(job.settings.config)
    return is_same_config and as_paths(command) == as_paths(redact_command(job.command)[0])


def _refuse_flags_for_hydra(job: Job, params: grid.Params) -> None:
    unplaced = grid.unplaced_keys(job.command, params)
    if unplaced and uses_hydra(script_text(job.command, job.cwd)):
        key = unplaced[0]
        raise UsageError(f"Hydra takes no --{key}; add {key}={{{key}}} to the script's arguments")


def _job_at(job: Job, sweep: str, params: grid.Params) -> NewJob:
    command = grid.with_params(job.command, job.cwd, params)
    redactor = Redactor()
    redactor.command(command)
    words = redactor.command(["", *(f"--{key}={value}" for key, value in params.items())])[0][1:]
    public = {key: word.partition("=")[2] for key, word in zip(params, words, strict=True)}
    settings = _settings_at(job.settings, params)
    pairs = (f"{key}={value}" for key, value in public.items())
    settings.name = grid.filled(settings.name or "", public) or ",".join([sweep, *pairs])
    settings.given = settings.given | {"name": settings.name}
    return NewJob(replace(job, command=command, settings=settings), public)


def _settings_at(settings: Settings, params: grid.Params) -> Settings:
    """A copy, with the values in its paths. Reading the files for each run would be slow."""
    settings = copy(settings)
    for name in filter(settings.given.__contains__, _SETTINGS_WITH_PARAMS):
        paths = [grid.filled(path, params) for path in settings.value(name)]
        setattr(settings, name, paths)
        settings.given = settings.given | {name: paths}
    return settings
