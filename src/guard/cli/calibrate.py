"""guard calibrate: the largest batch that fits."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from guard.cli.common import json_option, print_json
from guard.cli.progress import progress_bar
from guard.cli.run_options import RunCommand, given_flags
from guard.core.errors import GuardError, UsageError
from guard.core.text import plural, printable
from guard.core.units import parse_duration
from guard.launch.overwrite_check import plan_lines
from guard.machine.calibrate import Calibration, CalibrationRequest, with_targets
from guard.machine.calibrate import calibrate as run_calibration
from guard.machine.trial import PLACEHOLDER, Timing, Trial, TrialError
from guard.machine.trial_backup import TrialBackup
from guard.runs.options import OPTIONS
from guard.runs.settings import Settings
from guard.supervisor.job import Job
from guard.supervisor.session import Session
from guard.views.text import emit, phrases
from guard.views.wording import size

_SETTINGS = {
    *("max-ram", "max-vram", "max-system-ram", "python", "wait", "no-cgroup", "output-args"),
    *("gpu-pause-temp", "gpu-resume-temp", "gpu-abort-temp", "min-disk", "stall-timeout"),
    *("watch", "watch-only", "ignore", "pattern", "runs-dir"),
}
_FIRST, _LARGEST = 8, 65536
_COUNT = click.IntRange(min=1)


def _duration(ctx: click.Context, param: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else parse_duration(text)
    except ValueError as error:
        raise UsageError(f"{param.opts[0]}: {error}") from None


def _sizes(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    words = text.strip(" []").replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[1-9]\d{0,9}", word) for word in words):
        raise UsageError(f"--candidates: {text!r} is not a list of sizes like 16,32,64")
    return sorted(set(map(int, words)))


@click.command(
    cls=RunCommand,
    without=OPTIONS.keys() - _SETTINGS,
    context_settings={"allow_interspersed_args": False},
)
@click.argument("command", nargs=-1, required=True, metavar="SCRIPT_OR_COMMAND [ARGS]...")
@click.option(
    "--candidates",
    metavar="N,N,...",
    callback=_sizes,
    help=f"Try only these sizes.  [default: any up to {_LARGEST}, from {_FIRST}]",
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
    callback=_duration,
    help="How long each trial trains.  [default: 20s]",
)
@click.option(
    "--warmup",
    metavar="TIME",
    callback=_duration,
    help="Training begins this long after the start.  [default: at the first metric, "
    "or once the GPU is busy]",
)
@click.option(
    "--start-timeout",
    metavar="TIME",
    default="10m",
    callback=_duration,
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
            f"guard calibrate {shlex.quote(command[0])} --batch-size {{batch_size}}"
        )
    request, settings = _request(parameters), Settings(given_flags(parameters), Path.cwd())
    with Session(quiet=True, progress=progress_bar) as session:
        job = with_targets(Job(command=list(command), settings=settings, environment=os.environ))
        job.check_runnable()  # so that a typing error is told before anything is stored
        shelter = TrialBackup(session, job, in_place=in_place)
        if dry_run:
            lines = plan_lines(shelter.plan)
            print_json({"plan": lines}) if as_json else emit(lines)
            return
        try:
            found = run_calibration(
                session, shelter, request, lambda t: session.console.warn(_line(t))
            )
        except TrialError as error:
            session.console.flush()
            for line in error.output:
                click.echo(printable(line), err=True)
            error.args = (f"{error}{_misplaced(command)}",)
            raise
    if as_json:
        print_json(found)
    if found.largest_batch_size is None:
        raise GuardError(f"even a batch of {request.sizes[0]} is too large.")
    if not as_json:
        emit(_answer(found, request.sizes))


def _request(parameters: dict[str, Any]) -> CalibrationRequest:
    candidates, effective = parameters["candidates"], parameters["effective_batch"]
    sizes: Sequence[int] = range(1, min(_LARGEST, effective or _LARGEST) + 1)
    if candidates:
        sizes = [size for size in candidates if size <= (effective or size)]
        if not sizes:
            raise UsageError(f"every candidate is larger than --effective-batch {effective}")
    return CalibrationRequest(
        sizes=sizes,
        first=sizes[0] if candidates else _FIRST,
        repeats=parameters["repeats"],
        effective_batch=effective,
        timing=Timing(parameters["trial_time"], parameters["warmup"], parameters["start_timeout"]),
    )


def _misplaced(command: tuple[str, ...]) -> str:
    given = {word.partition("=")[0] for word in command}
    own = given & {"--candidates", "--effective-batch", "--repeats", "--trial-time", "--in-place"}
    return "".join(f"\nIf {flag} is meant for guard, put it before the script." for flag in own)


def _line(trial: Trial) -> str:
    if trial.reason:
        return f"batch size {trial.batch_size} is too large: {trial.reason.message.rstrip('.')}."
    peaks = " ".join(
        phrases(size("RAM {}", trial.ram_bytes), size("VRAM {}", trial.vram_bytes or None))
    )
    return f"batch size {trial.batch_size} fits" + (f": {peaks}." if peaks else ".")


def _answer(found: Calibration, sizes: Sequence[int]) -> list[str]:
    is_top = found.largest_batch_size == sizes[-1]
    lines = [f"Largest batch: {found.largest_batch_size}" + " (no larger one was tried)" * is_top]
    if steps := found.gradient_accumulation_steps:
        use = f"batch size {found.batch_size} with {plural(steps, 'accumulation step')}"
        lines.append(f"For an effective batch of {found.effective_batch}: {use}")
    return lines
