"""`guard submit --slurm`: writing the batch script, and handing it to sbatch."""

import math
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from guard.core.errors import GuardError, UsageError
from guard.policy.limits import limits_from
from guard.provenance.redaction import redact_command, redact_text
from guard.provenance.startup import StartupFacts
from guard.runs.options import OPTIONS
from guard.runs.run import RunsDirError, checked_id, slug
from guard.slurm.client import error_message, lead_time_s
from guard.slurm.requeue import slurm_dir
from guard.supervisor.job import Job
from guard.supervisor.notify import check_urls

_MAX_SIGNAL_LEAD_S = 65535  # the most that sbatch --signal accepts
_ANY_NODE_BYTES = 1 << 60  # the node's RAM is not known yet
# If guard submit runs inside a job step, the new job would mistake these for its own.
_STEP_VARIABLES = ("SLURM_STEP_", "SLURM_STEPID", "SLURM_RESTART_COUNT")

_SCRIPT = """\
#!/bin/bash
#SBATCH --job-name={name}
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:TERM@{warning_s}
cd {cwd} || exit 125
set -- {command}
{unset}if ((SLURM_JOB_NUM_NODES == 1)); then
  exec "$@"
fi
# A guard on each node. They watch the time themselves, and the warning must not end this shell.
trap : TERM
srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \\
  --whole --export=ALL --kill-on-bad-exit=0 --wait=0 "$@"
"""


class SbatchResult(NamedTuple):
    job_id: str | None  # sbatch --test-only submits nothing
    remarks: list[str]


def submit_to_slurm(job: Job, *, gpus: int | None, sbatch_args: Sequence[str]) -> SbatchResult:
    """Submit the job. Raises GuardError if Slurm refuses it, or if `guard exec` would."""
    users_options = _split(sbatch_args)
    script, secrets = batch_script(job)
    if shutil.which("sbatch") is None:
        raise GuardError("sbatch is not on PATH; --slurm works where Slurm jobs can be submitted")
    try:
        folder = slurm_dir(job.settings.runs_dir)
    except OSError as error:
        raise RunsDirError(job.settings.runs_dir, error) from None
    own_options = [*_output_option(folder), *([f"--gres=gpu:{gpus}"] if gpus else [])]
    environment = {k: v for k, v in job.environment.items() if not k.startswith(_STEP_VARIABLES)}
    done = subprocess.run(
        ["sbatch", "--parsable", *own_options, *users_options],  # the later option wins
        input=os.fsencode(script),
        env=environment | secrets,
        capture_output=True,
    )
    message = redact_text(error_message(done), job.command)
    job_id = os.fsdecode(done.stdout).strip().rpartition("\n")[2].partition(";")[0]
    if not job_id.isdecimal():
        if done.returncode:
            raise GuardError(f"Slurm refused the job: {message}")
        return SbatchResult(None, [message])
    with suppress(OSError):
        (folder / f"{job_id}.sh").write_bytes(os.fsencode(script))
    remarks = [f"sbatch: {message}"] if done.stderr.strip() or done.returncode else []
    return SbatchResult(job_id, remarks)


def batch_script(job: Job) -> tuple[str, dict[str, str]]:
    """The script, and variables for its secret arguments, since Slurm may archive scripts."""
    words = [sys.executable, "-P", "-m", "guard", "exec", *_options(job), "--", *job.command]
    quoted = []
    secrets: dict[str, str] = {}
    for word, redacted in zip(words, redact_command(words)[0], strict=True):
        if word == redacted:
            quoted.append(_quoted(word))
        else:
            secrets[name := f"GUARD_SECRET_{len(secrets) + 1}"] = word
            quoted.append(f'"${{{name}:?a secret argument needs sbatch --export=ALL}}"')
    script = _SCRIPT.format(
        name=slug(job.name),
        warning_s=min(math.ceil(lead_time_s(job.settings.grace)), _MAX_SIGNAL_LEAD_S),
        cwd=_quoted(str(job.cwd)),
        command=" ".join(quoted),
        unset=f"unset {' '.join(secrets)}\n" if secrets else "",
    )
    return script, secrets


def _options(job: Job) -> list[str]:
    """Check the job's settings, and return them as options for `guard exec`."""
    settings = job.settings
    limits_from(settings, _ANY_NODE_BYTES)
    check_urls(settings.notify_urls)
    StartupFacts(job.command, job.cwd, configs=settings.config, inputs=settings.input)
    given = settings.given | {"runs-dir": str(settings.runs_dir)}
    if python := job.python():
        given["python"] = python
    else:
        job.executable()
    options = [] if job.run_id is None else [f"--run-id={checked_id(job.run_id)}"]
    for name, typed in given.items():
        if OPTIONS[name].metavar is None:
            options += [f"--{name}"] if settings.value(name) else []
        else:
            options += [f"--{name}={one}" for one in ([typed] if isinstance(typed, str) else typed)]
    return options


def _quoted(word: str) -> str:
    """Quote for bash on one line: sbatch refuses a CRLF, and obeys a #PBS line even in quotes."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def _output_option(folder: Path) -> list[str]:
    """sbatch's --output. A backslash in the path would turn off %j, so then use the default."""
    if "\\" in str(folder) or "SBATCH_OUTPUT" in os.environ:
        return []
    return [f"--output={str(folder).replace('%', '%%')}/%j.out"]


def _split(sbatch_args: Sequence[str]) -> list[str]:
    try:
        return [word for text in sbatch_args for word in shlex.split(text)]
    except ValueError as error:
        raise UsageError(f"--sbatch-args: {str(error).lower()}") from None
