"""The `guard` command. A subcommand's module is imported only when it is used."""

import os
import signal
import sys
from importlib import import_module

import click

from guard.core import __version__
from guard.core.errors import GuardError
from guard.core.text import guard_message

# Section of --help → command → where its click command is defined, under guard.cli.
_COMMANDS = {
    "Run": {
        "exec": "exec:execute",
        "pause": "control:pause",
        "resume": "control:resume",
        "stop": "control:stop",
        "branch": "branch:branch",
        "eval": "branch:evaluate",
    },
    "Look": {
        "status": "status:status",
        "ls": "ls:ls",
        "show": "show:show",
        "logs": "logs:logs",
        "top": "top:top",
        "report": "report:report",
        "diff": "diff:diff",
        "which": "which:which",
    },
    "Prove": {"verify": "verify:verify", "replay": "replay:replay"},
    "Keep": {
        "store": "store:store",
        "push": "remote:push",
        "pull": "remote:pull",
        "rm": "rm:rm",
    },
    "Machine": {
        "profile": "profile:profile",
        "calibrate": "calibrate:calibrate",
        "daemon": "daemon:daemon",
        "submit": "queue:submit",
        "queue": "queue:queue",
        "service": "daemon:service",
    },
}
_TARGETS = {name: target for section in _COMMANDS.values() for name, target in section.items()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_TARGETS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load(cmd_name) if cmd_name in _TARGETS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{n:9}", _load(n).get_short_help_str(66)) for n in names])


def _load(name: str) -> click.Command:
    module, _, attribute = _TARGETS[name].partition(":")
    command: click.Command = getattr(import_module(f"guard.cli.{module}"), attribute)
    return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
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
