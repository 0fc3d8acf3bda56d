"""Suggested commands that start a job again, with the options that it needs."""

import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from guard.provenance.redaction import redact_command, redact_text
from guard.runs.command_line import CommandLine, line_for
from guard.runs.options import OPTIONS
from guard.runs.pick import Pick
from guard.runs.run import RunFolder
from guard.supervisor.job import Job

# Without these a resume may be refused, and a command that was refused has recorded none of them.
_NEEDED_TO_RESUME = ("resume-args", "self-resuming", "output-args", "python")


def retry_line(verb: str, run: RunFolder, job: Job, pick: Pick | None = None) -> CommandLine:
    """As `line_for`, with the options that `job` needs and that the run's record lacks."""
    recorded, given = run.read_manifest().options, job.settings.given
    new = {n: given[n] for n in _NEEDED_TO_RESUME if n in given and given[n] != recorded.get(n)}
    if "python" in new and os.access(run.read_manifest().attempts[-1].command[0], os.X_OK):
        del new["python"]  # the recorded one will do
    return line_for(verb, run, pick).adding(*_as_flags(new))


def exec_line(
    command: list[str], options: Mapping[str, Any], run_id: str | None = None
) -> CommandLine:
    """`guard exec` with these options, which are as typed. Secrets are redacted."""
    head = ["exec", "--run-id", run_id] if run_id else ["exec"]
    return CommandLine([*head, *_as_flags(options)], redact_command(command)[0])


def from_folder(line: CommandLine, cwd: str) -> str:
    """The line, after a `cd` if it must be run in another directory than this one."""
    with suppress(OSError):
        if os.path.samefile(cwd, "."):
            return str(line)
    return f"cd {shlex.quote(cwd)} && {line}"


def _as_flags(options: Mapping[str, Any]) -> list[str]:
    words: list[str] = []
    for name, raw in options.items():
        if name not in OPTIONS or OPTIONS[name].secret:
            continue
        if OPTIONS[name].metavar is None:
            words += [f"--{name}"] if OPTIONS[name].parse(raw) else []
        elif name.endswith("-args"):
            words.append(f"--{name}={redact_text(raw, OPTIONS[name].parse(raw))}")
        else:
            words += (f"--{name}={value}" for value in ([raw] if isinstance(raw, str) else raw))
    return words
