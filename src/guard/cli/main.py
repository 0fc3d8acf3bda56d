"""The `guard` command: the list of subcommands, and how errors become exit statuses.

To add a subcommand, write its click command in a module of this package, list its name in
`_SECTIONS`, and import it in `_load`.
"""

import os
import signal
import sys
from typing import TYPE_CHECKING

import click

from guard.core import __version__
from guard.core.errors import GuardError
from guard.core.text import guard_message

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# The commands, in the order and under the headings of `guard --help`.
_SECTIONS = {
    "Run": ("exec", "attach", "pause", "resume", "stop", "snapshot", "branch", "eval"),
    "Look": ("status", "ls", "show", "logs", "stack", "top", "serve", "report", "diff", "which"),
    "Prove": ("verify", "replay"),
    "Keep": ("store", "push", "pull", "prune", "rm"),
    "Machine": ("profile", "calibrate", "daemon", "submit", "queue", "service"),
    "Help": ("help", "completion"),
}


def _load(name: str) -> click.Command:
    """Import one command. Each has its own import, so that none pays for another's modules."""
    command: click.Command
    match name:
        case "exec":
            from guard.cli.exec import execute as command
        case "attach":
            from guard.cli.attach import attach as command
        case "pause":
            from guard.cli.control import pause as command
        case "resume":
            from guard.cli.control import resume as command
        case "stop":
            from guard.cli.control import stop as command
        case "snapshot":
            from guard.cli.control import snapshot as command
        case "branch":
            from guard.cli.branch import branch as command
        case "eval":
            from guard.cli.branch import evaluate as command
        case "status":
            from guard.cli.status import status as command
        case "ls":
            from guard.cli.ls import ls as command
        case "show":
            from guard.cli.show import show as command
        case "logs":
            from guard.cli.logs import logs as command
        case "stack":
            from guard.cli.stack import stack as command
        case "top":
            from guard.cli.top import top as command
        case "serve":
            from guard.cli.serve import serve as command
        case "report":
            from guard.cli.report import report as command
        case "diff":
            from guard.cli.verify import diff as command
        case "which":
            from guard.cli.verify import which as command
        case "verify":
            from guard.cli.verify import verify as command
        case "replay":
            from guard.cli.replay import replay as command
        case "store":
            from guard.cli.store import store as command
        case "push":
            from guard.cli.remote import push as command
        case "pull":
            from guard.cli.remote import pull as command
        case "prune":
            from guard.cli.prune import prune as command
        case "rm":
            from guard.cli.rm import rm as command
        case "profile":
            from guard.cli.profile import profile as command
        case "calibrate":
            from guard.cli.calibrate import calibrate as command
        case "daemon":
            from guard.cli.daemon import daemon as command
        case "submit":
            from guard.cli.submit import submit as command
        case "queue":
            from guard.cli.queue import queue as command
        case "service":
            from guard.cli.daemon import service as command
        case "help":
            from guard.cli.help import show_help as command
        case "completion":
            from guard.cli.completion import completion as command
        case _:
            raise LookupError(f"{name} is in _SECTIONS, but _load does not import it")
    return command


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for names in _SECTIONS.values() for name in names]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        command = _load(cmd_name) if cmd_name in self.list_commands(ctx) else None
        if command and ctx.resilient_parsing:  # a shell is asking for completions
            from guard.cli.completion import add_completions

            add_completions(command)
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        """Without the commands' help, for which all of them would have to be imported."""
        from click.shell_completion import CompletionItem

        names = (name for name in self.list_commands(ctx) if name.startswith(incomplete))
        return [*map(CompletionItem, names), *click.Command.shell_complete(self, ctx, incomplete)]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{n:10}", _load(n).get_short_help_str(65)) for n in names])


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="guard")
def guard() -> None:
    """Supervise a training run: protect the machine, keep the checkpoints, record it all.

    \b
    Example:
      guard exec --max-ram 12G train.py --lr 3e-4
    """


def main() -> None:
    if sys.platform != "linux":
        sys.exit("guard: runs only on Linux and WSL2, because it works through /proc")
    if "_GUARD_COMPLETE" in os.environ:
        _load("completion")  # which tells click of its shells
    try:
        sys.exit(guard.main(prog_name="guard", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except GuardError as error:
        _fail(str(error), error.exit_code)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1)
    except click.Abort:
        # Only dying of SIGINT ends the shell loop that called us; exiting 130 does not.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)


def _fail(message: str, exit_code: int) -> None:
    click.echo(guard_message(*message.split("\n")), err=True)
    sys.exit(exit_code)
