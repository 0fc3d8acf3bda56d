"""The arguments that tell a script which checkpoint to start from.

They hold the placeholder {checkpoint}, which is filled from `Job.checkpoint` when the job starts.
"""

import re

from msgspec.structs import replace

from guard.command.edit import with_options
from guard.command.frameworks import recipe_for
from guard.command.parse import script_text
from guard.core.errors import GuardError
from guard.launch.command_lines import retry_line
from guard.runs.command_line import CommandLine
from guard.runs.markers import is_self_resuming
from guard.runs.run import RunFolder
from guard.supervisor.job import Job, mentions

_RESUME_FLAG = (
    r"--[\w.-]{0,80}(?:resume|restore|continue)[\w-]{0,80}"
    r"|--(?:ckpt|checkpoint|load)(?:[-_]path)?"
)
_AGENTS_LIBRARIES = r"torch|transformers|\btrl\b|lightning|keras|ultralytics|orbax"
_ASKS_GUARD = r"GUARD_CHECKPOINT|\bguard\.checkpoint\("


def with_resume_args(run: RunFolder, job: Job, *, retry: CommandLine | None = None) -> Job:
    """`job`, whose command is that of `run`, with the arguments that make it resume.

    Raises GuardError if there is no way. Its message adds to `retry`, the user's own command.
    """
    arguments = resume_arguments(job, run)
    if arguments is None:
        line = with_likely_arguments(retry or retry_line("resume", run, job), job)
        raise GuardError(
            "guard does not know how to tell this script its checkpoint, and it would start "
            f"again from step 0. Say how, as in:\n  {line}\n"
            "or add --self-resuming, if it finds its own or reads GUARD_CHECKPOINT."
        )
    return replace(job, command=with_options(job.command, job.cwd, arguments))


def resume_arguments(job: Job, run: RunFolder | None) -> list[str] | None:
    """The arguments that make the script resume, or None if no way is known."""
    if job.settings.resume_args:
        return list(job.settings.resume_args)
    uses_api = run is not None and is_self_resuming(run.path)
    if mentions(job.command, "checkpoint") or job.settings.self_resuming or uses_api:
        return []
    recipe = recipe_for(job.command, job.cwd)
    return list(recipe.resume_args) if recipe else None


def unresumable_warnings(job: Job, feature: str, action: str) -> list[str]:
    """A warning, if guard knows no way to resume the script: better now than after a crash.

    It says that `feature`, such as --restart, will not do `action`. A script that the agent may
    know how to resume gets its warning from that, at its first steps.
    """
    if resume_arguments(job, None) is not None or asks_guard(job) or _may_suit_agent(job):
        return []
    return [
        f"{feature} knows no way to tell this script its checkpoint, so it will not {action}. "
        f"Add --resume-args '{_likely_arguments(job)}', or --self-resuming."
    ]


def _may_suit_agent(job: Job) -> bool:
    text = script_text(job.command, job.cwd)
    return not job.settings.no_agent and re.search(_AGENTS_LIBRARIES, text) is not None


def asks_guard(job: Job) -> bool:
    """Whether the script's text looks as if it will ask for its checkpoint."""
    return re.search(_ASKS_GUARD, script_text(job.command, job.cwd)) is not None


def looks_in_output(job: Job) -> bool:
    """Whether the script may expect its checkpoint in its output folder, whatever it is told."""
    recipe = recipe_for(job.command, job.cwd)
    by_itself = not mentions(job.command, "checkpoint") and not asks_guard(job)
    return by_itself or (recipe is not None and recipe.reads_output)


def with_likely_arguments(line: CommandLine, job: Job) -> CommandLine:
    """`line`, with a guess at --resume-args.

    Raises GuardError if no argument would reach the script.
    """
    arguments = _likely_arguments(job)
    try:
        with_options(job.command, job.cwd, arguments.split())
    except GuardError as error:
        raise GuardError(f"{error}. If the script finds its own, add --self-resuming") from None
    return line.adding("--resume-args", arguments)


def missing_flag_notes(job: Job, line: CommandLine) -> list[str]:
    """What to say before `line`, if its guess at --resume-args names an option not seen."""
    if job.settings.resume_args or "--resume-args" not in line.head or _resume_flag(job):
        return []
    return [
        "guard sees no option in the script that takes a checkpoint. It needs one for what "
        "follows, where --resume is only an example."
    ]


def _likely_arguments(job: Job) -> str:
    """A guess at --resume-args for the user to check."""
    return f"{_resume_flag(job) or '--resume'} {{checkpoint}}"


def _resume_flag(job: Job) -> str | None:
    """The option that seems to take a checkpoint, from the script's arguments and text."""
    given = (word.partition("=")[0] for word in job.command)
    flags = [word for word in given if re.fullmatch(_RESUME_FLAG, word)]
    flags += re.findall(f"[\"']({_RESUME_FLAG})[\"']", script_text(job.command, job.cwd))
    return min(flags, key=lambda flag: "resume" not in flag, default=None)
