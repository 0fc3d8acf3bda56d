"""guard replay: run it again from its record, and verify the result against the original."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

from guard.cli.common import print_lines, run_argument
from guard.cli.run_options import (
    RunCommand,
    as_start_errors,
    dry_run_option,
    given_flags,
    in_place_option,
    open_session,
    runs_dir_of,
    secret_option,
)
from guard.cli.verify import check_output, field_options, print_report, report_options
from guard.core.progress import no_progress
from guard.launch.from_record import Secrets
from guard.launch.overwrite_check import plan_lines
from guard.runs.lookup import find_run
from guard.verify.compare import verify_runs
from guard.verify.fields import FieldFilter
from guard.verify.interrupt import add_resume_check
from guard.verify.replay import ReplayOptions, prepare_replay, run_replay


@click.command(
    cls=RunCommand,
    without=("input", "config", "restart", "ignore"),
    default_name="RUN's name with -replay added",
)
@run_argument
@click.option("--interrupt", is_flag=True, help="End it midway and resume it, to test resuming.")
@click.option(
    "--input",
    "extra_inputs",
    metavar="PATH",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="Also put this in the checkout, as it is now.",
)
@field_options
@report_options
@dry_run_option
@in_place_option
@secret_option
def replay(
    reference: str | None,
    interrupt: bool,
    extra_inputs: tuple[Path, ...],
    match: tuple[str, ...],
    ignore: tuple[str, ...],
    output: Path | None,
    as_json: bool,
    dry_run: bool,
    in_place: bool,
    secrets: tuple[str, ...],
    **parameters: Any,
) -> None:
    """Run it again from its record, and verify the result.

    The replay is a run of its own, in a scratch checkout of the recorded commit and diff, with the
    original's --input data, interpreter and limits. Exits 0 only if the two agree.

    \b
    Examples:
      guard replay baseline
      guard replay baseline --interrupt
    """
    options = ReplayOptions(
        flags=given_flags(parameters),
        secrets=Secrets(secrets),
        fields=FieldFilter(match, ignore),
        extra_inputs=list(extra_inputs),
        interrupt=interrupt,
        in_place=in_place,
    )
    check_output(output)
    with as_start_errors():
        original = find_run(runs_dir_of(dict(options.flags)), reference)
        if dry_run:
            with prepare_replay(original, options, no_progress) as planned:
                print_lines(plan_lines(planned.plan))
            return
    with open_session(dict(options.flags)) as session:
        with as_start_errors(), ExitStack() as stack:
            with session.progress() as on_progress:
                planned = stack.enter_context(prepare_replay(original, options, on_progress))
            if as_json:
                stack.enter_context(_stdout_to_stderr())
            outcome, unproven = run_replay(session, planned, options)
        if outcome.manifest.state != "completed" and not unproven:
            session.console.warn("the replay did not complete, so it is not verified.")
            session.exit_as(outcome)
        with session.progress() as on_progress:
            report = verify_runs([original, outcome.run], options.fields, on_progress)
    if interrupt:
        report = add_resume_check(report, original, outcome.run, unproven)
    print_report(report, output, as_json)
    if not report.ok or unproven:
        raise click.exceptions.Exit(1)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Send the script's stdout to stderr, so that it does not mix with the JSON report."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
