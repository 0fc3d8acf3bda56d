"""guard branch and guard eval."""

from contextlib import ExitStack
from typing import Any

import click

from guard.cli.common import print_lines, say
from guard.cli.run_options import (
    OPTIONS_BEFORE_SCRIPT,
    RunCommand,
    as_start_errors,
    command_argument,
    dry_run_option,
    fetch,
    given_flags,
    in_place_option,
    open_session,
    runs_dir_of,
    secret_option,
)
from guard.core.errors import UsageError
from guard.launch import backup
from guard.launch.branch import BranchPoint, branch_plan, eval_plan, run_branch, run_eval
from guard.launch.from_record import Secrets
from guard.launch.lock import locked_run
from guard.launch.overwrite_check import plan_lines
from guard.launch.selection import select
from guard.runs.lookup import find_run
from guard.runs.run import RunFolder


@click.command(cls=RunCommand, default_name="RUN's name with -branch added")
@click.argument("reference", metavar="RUN[@STEP]", required=False)
@click.argument("arguments", nargs=-1, metavar="[-- ARGS...]")
@dry_run_option
@in_place_option
@secret_option
@click.option("--put-back", is_flag=True, help="Only restore RUN's files, after guard was killed.")
def branch(
    reference: str | None,
    arguments: tuple[str, ...],
    dry_run: bool,
    in_place: bool,
    secrets: tuple[str, ...],
    put_back: bool,
    **parameters: Any,
) -> None:
    """Start a new run from a copy of another's checkpoint.

    It has the parent's command, directory, config and limits. ARGS are added to the script's own.
    After the @ comes a number, last, best or snapshot. The parent's checkpoints are kept from harm.

    \b
    Example:
      guard branch baseline@4000 -- --lr 1e-4
    """
    flags, secret_values = given_flags(parameters), Secrets(secrets)
    if reference and reference.startswith("-"):  # `guard branch -- --lr 1e-4`
        arguments = (reference, *arguments)
        reference = None
    if put_back:
        if arguments or dry_run:
            raise UsageError("--put-back takes only a run")
        _restore_backup(find_run(runs_dir_of(flags), reference))
        return
    with as_start_errors(), ExitStack() as stack:
        fetch(flags, reference)
        origin = BranchPoint(*select(runs_dir_of(flags), reference, say))
        planning = branch_plan(origin, list(arguments), flags, secret_values, in_place=in_place)
        if dry_run:
            print_lines(plan_lines(stack.enter_context(planning)))
            return
        session = stack.enter_context(open_session(flags))
        outcome = run_branch(session, origin, stack.enter_context(planning), secret_values)
    session.exit_as(outcome)


class _EvalCommand(RunCommand):
    """Options may come before or after RUN, but everything after the script is the script's."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = (p for p in self.params if isinstance(p, click.Option) and not p.is_flag)
        take_values = {flag for option in options for flag in option.opts}

        def past_options(at: int) -> int:
            while at < len(args) and args[at].startswith("-") and args[at] != "--":
                at += 2 if args[at] in take_values else 1
            return at

        at = past_options(0)
        if at < len(args) and args[at] != "--":
            end = past_options(at + 1)
            rest = args[end + 1 :] if args[end : end + 1] == ["--"] else args[end:]
            args = [*args[:at], *args[at + 1 : end], args[at], *rest]
        return super().parse_args(ctx, args)


@click.command(
    "eval",
    cls=_EvalCommand,
    without=("restart", "self-resuming"),
    context_settings=OPTIONS_BEFORE_SCRIPT,
)
@click.argument("reference", metavar="RUN[@STEP]")
@command_argument
@dry_run_option
@in_place_option
def evaluate(
    reference: str, command: tuple[str, ...], dry_run: bool, in_place: bool, **parameters: Any
) -> None:
    """Run a script against a checkpoint, as a run of its own.

    The script gets a copy of the checkpoint as {checkpoint} and GUARD_CHECKPOINT, and the run's
    config, in a JSON file, as {config} and GUARD_CONFIG. After the @ comes a number, last, best or
    snapshot.

    \b
    Example:
      guard eval baseline@best score.py --weights {checkpoint} --out {output_dir}
    """
    flags = given_flags(parameters)
    with as_start_errors(), ExitStack() as stack:
        fetch(flags, reference)
        origin = BranchPoint(*select(runs_dir_of(flags), reference, say))
        planning = eval_plan(origin, list(command), flags, in_place=in_place)
        if dry_run:
            print_lines(plan_lines(stack.enter_context(planning)))
            return
        session = stack.enter_context(open_session(flags))
        outcome = run_eval(session, origin, stack.enter_context(planning))
    session.exit_as(outcome)


def _restore_backup(run: RunFolder) -> None:
    if not backup.has_pending_backup(run):
        say(f"{run.id} has nothing to put back.")
        return
    with open_session({}) as session, locked_run(run, "protect"):
        backup.restore_backup(session, run)
