"""guard calibrate: the largest batch that fits."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

import click

from guard.cli.common import json_option, print_json, print_lines, print_styled, progress_bar
from guard.cli.run_options import OPTIONS_BEFORE_SCRIPT, RunCommand, command_argument, typed_job
from guard.core.errors import GuardError, UsageError
from guard.core.text import printable
from guard.core.units import parse_duration
from guard.launch.overwrite_check import plan_lines
from guard.machine.calibrate import CalibrationRequest, with_default_memory_limits
from guard.machine.calibrate import calibrate as run_calibration
from guard.machine.trial import PLACEHOLDER, TrialError, TrialTiming
from guard.machine.trial_backup import TrialBackup
from guard.runs.options import OPTIONS
from guard.supervisor.session import Session
from guard.views.machine import calibration_lines, trial_line

# The settings of a run that apply to trials too.
_SETTINGS = {
    *("max-ram", "max-vram", "max-system-ram", "python", "wait", "no-cgroup", "output-args"),
    *("gpu-pause-temp", "gpu-resume-temp", "gpu-abort-temp", "cpu-pause-temp"),
    *("min-disk", "stall-timeout"),
    *("watch", "watch-only", "ignore", "pattern", "runs-dir"),
}
_FIRST_SIZE, _MAX_SIZE = 8, 65536
_COUNT = click.IntRange(min=1)


def _parse_duration(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else parse_duration(text)
    except ValueError as error:
        raise UsageError(f"{param.opts[0]}: {error}") from None


def _parse_sizes(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    words = text.strip(" []").replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[1-9]\d{0,9}", word) for word in words):
        raise UsageError(f"--candidates: {text!r} is not a list of sizes like 16,32,64")
    return sorted(set(map(int, words)))


@click.command(
    cls=RunCommand,
    without=OPTIONS.keys() - _SETTINGS,
    context_settings=OPTIONS_BEFORE_SCRIPT,
)
@command_argument
@click.option(
    "--candidates",
    metavar="N,N,...",
    callback=_parse_sizes,
    help=f"Try only these sizes.  [default: any up to {_MAX_SIZE}, from {_FIRST_SIZE}]",
)
@click.option(
    "--effective-batch",
    metavar="N",
    type=_COUNT,
    help="Also give the accumulation steps that make this batch in each process.",
)
@click.option(
    "--repeats",
    metavar="N",
    type=_COUNT,
    default=2,
    help="Trials that the answer must survive.  [default: 2]",
)
@click.option(
    "--trial-time",
    metavar="TIME",
    default="20s",
    callback=_parse_duration,
    help="How long each trial trains.  [default: 20s]",
)
@click.option(
    "--warmup",
    metavar="TIME",
    callback=_parse_duration,
    help="Training begins this long after the start.  [default: at the first metric, "
    "or once the GPU is busy]",
)
@click.option(
    "--start-timeout",
    metavar="TIME",
    default="10m",
    callback=_parse_duration,
    help="Give up on a script that is not seen to train by then.  [default: 10m]",
)
@click.option("--in-place", is_flag=True, help="Let trials save over existing checkpoints.")
@click.option("--dry-run", is_flag=True, help="Say what would run, and where it would write.")
@json_option
def calibrate(
    command: tuple[str, ...], in_place: bool, dry_run: bool, as_json: bool, **parameters: Any
) -> None:
    """Find the largest batch that fits in memory.

    The script runs briefly, several times, with {batch_size} in its arguments replaced. It must
    stay under --max-ram and --max-vram, which default to those of guard profile.

    \b
    Example:
      guard calibrate --effective-batch 512 train.py --batch-size {batch_size}
    """
    if not any(map(PLACEHOLDER.search, command)):
        raise UsageError(
            "every trial would be the same: the command names no {batch_size}. Write it like\n"
            f"guard calibrate {shlex.join(command)} --batch-size {{batch_size}}"
        )
    request, job = _request(parameters), typed_job(command, parameters)
    with Session(quiet=True, progress=progress_bar) as session:
        job = with_default_memory_limits(job)
        job.check_runnable()  # so that a typo is reported before any checkpoint is backed up
        backup = TrialBackup(session, job, in_place=in_place)
        if dry_run:
            lines = plan_lines(backup.plan)
            if as_json:
                print_json({"plan": lines})
            else:
                print_lines(lines)
            return
        try:
            found = run_calibration(
                session, backup, request, lambda t: session.console.warn(trial_line(t))
            )
        except TrialError as error:
            session.console.flush()
            for line in error.output:
                click.echo(printable(line), err=True)
            error.args = (f"{error}{_misplaced_flags_hint(command)}",)
            raise
    if as_json:
        print_json(found)
    if found.largest_batch_size is None:
        raise GuardError(f"even a batch of {request.sizes[0]} is too large.")
    if not as_json:
        print_styled(calibration_lines(found, request.sizes))


def _request(parameters: dict[str, Any]) -> CalibrationRequest:
    candidates, effective = parameters["candidates"], parameters["effective_batch"]
    sizes: Sequence[int] = range(1, min(_MAX_SIZE, effective or _MAX_SIZE) + 1)
    if candidates:
        sizes = [size for size in candidates if size <= (effective or size)]
        if not sizes:
            raise UsageError(f"every candidate is larger than --effective-batch {effective}")
    return CalibrationRequest(
        sizes=sizes,
        first=sizes[0] if candidates else _FIRST_SIZE,
        repeats=parameters["repeats"],
        effective_batch=effective,
        timing=TrialTiming(
            parameters["trial_time"], parameters["warmup"], parameters["start_timeout"]
        ),
    )


def _misplaced_flags_hint(command: tuple[str, ...]) -> str:
    """A hint for each of guard's flags that came after the script, and so went to the script."""
    given = {word.partition("=")[0] for word in command}
    own = given & {"--candidates", "--effective-batch", "--repeats", "--trial-time", "--in-place"}
    return "".join(f"\nIf {flag} is meant for guard, put it before the script." for flag in own)
