"""guard completion: the shells' scripts, and what each kind of argument completes to.

click's own scripts for bash and fish cut a value at `=` or `,`, which every run of a sweep has in
its name. So those two have scripts of guard's.
"""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import click
from click.shell_completion import (
    CompletionItem,
    FishComplete,
    ShellComplete,
    ZshComplete,
    add_completion_class,
    get_completion_class,
    split_arg_string,
)

from guard.core.errors import GuardError

_BASH_SCRIPT = """\
%(complete_func)s() {
    local item
    while IFS= read -r item; do
        case $item in
            dir,*) compopt -o dirnames ;;
            file,*) compopt -o default ;;
            *) COMPREPLY+=("${item#*,}") ;;
        esac
    done < <(COMP_WORDS="${COMP_LINE:0:COMP_POINT}" COMP_CWORD="$2" \\
        %(complete_var)s=readline_complete %(prog_name)s 2>/dev/null)
}
complete -F %(complete_func)s %(prog_name)s
"""

_FISH_SCRIPT = """\
function %(complete_func)s
    set -l word (commandline -ct)
    set -l words (commandline -opc | string escape | string join ' ')
    for item in (COMP_WORDS="$words $word" COMP_CWORD="$word" \\
            %(complete_var)s=fish_complete %(prog_name)s 2>/dev/null)
        switch $item
            case 'dir,*'
                __fish_complete_directories "$word"
            case 'file,*'
                __fish_complete_path "$word"
            case '*'
                string replace 'plain,' '' -- $item
        end
    end
end
complete --no-files --command %(prog_name)s --arguments '(%(complete_func)s)'
"""


class _WholeWords(ShellComplete):
    """A shell replaces all of `--sweep=lr`, and click gives only what follows the `=`."""

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        items = super().get_completions(args, incomplete)
        if option := re.match("-[^=]*=", incomplete):
            for item in items:
                item.value = option[0] + item.value
        return items


class _Readline(_WholeWords):
    """For bash. COMP_WORDS is the line up to the cursor, and COMP_CWORD the end to replace."""

    name = "readline"
    source_template = _BASH_SCRIPT

    def get_completion_args(self) -> tuple[list[str], str]:
        *args, incomplete = split_arg_string(os.environ["COMP_WORDS"] + "\0")[1:] or [""]
        return args, incomplete.removesuffix("\0")

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        line, replaced = os.environ["COMP_WORDS"], os.environ["COMP_CWORD"]
        before = line.removesuffix(replaced)
        is_quoted = before.endswith(("'", '"'))
        replaced = replaced if is_quoted else "".join(split_arg_string(replaced))
        items = super().get_completions(args, incomplete)
        for item in items:
            rest = item.value[max(0, len(incomplete) - len(replaced)) :]
            special = {"'": "(?!)", '"': r'["$`\\]'}[before[-1]] if is_quoted else r"[^\w,=./:+%-]"
            item.value = re.sub(special, r"\\\g<0>", rest)
        return items

    def format_completion(self, item: CompletionItem) -> str:
        return f"{item.type},{item.value}"


class _Zsh(_WholeWords, ZshComplete):
    """With click's own script."""


class _Fish(_WholeWords, FishComplete):
    source_template = _FISH_SCRIPT

    def format_completion(self, item: CompletionItem) -> str:
        help = " ".join((item.help or "").split())
        return f"{item.type},{item.value}\t{help}".removesuffix("\t")


add_completion_class(_Readline)
add_completion_class(_Zsh)
add_completion_class(_Fish)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that makes Tab complete commands and runs.

    \b
    Run one of these once, and start a new shell:
      guard completion bash >> ~/.bashrc
      guard completion zsh >> ~/.zshrc     # after compinit
      guard completion fish > ~/.config/fish/completions/guard.fish
    """
    kind = get_completion_class("readline" if shell == "bash" else shell)
    assert kind
    click.echo(kind(ctx.find_root().command, {}, "guard", "_GUARD_COMPLETE").source().rstrip())


class _Completed(click.types.StringParamType):
    """Text that completes to what `find` gives."""

    def __init__(self, find: Callable[[click.Context], Iterable[str]]) -> None:
        self._find = find

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        with suppress(GuardError, OSError):
            found = (text for text in self._find(ctx) if text.startswith(incomplete))
            return [CompletionItem(text) for text in dict.fromkeys(found) if text.isprintable()]
        return []


def add_completions(command: click.Command) -> None:
    """Make each text parameter of a command and its subcommands complete as its metavar says."""
    for param in (param for param in command.params if param.type is click.STRING):
        words = set(re.findall(r"[A-Z_]+", param.metavar or ""))
        if param.name == "sweep":
            param.type = _Completed(_sweeps)
        elif words & {"RUN", "JOB", "REF", "A", "B"}:
            param.type = _Completed(_runs)
        elif words == {"COMMAND"}:
            param.type = _Completed(_commands)
        elif words == {"DIR"}:
            param.type = click.Path(file_okay=False)
        elif words & {"FILE", "PATH", "ARGS"}:
            param.type = click.Path()
    for subcommand in command.commands.values() if isinstance(command, click.Group) else ():
        add_completions(subcommand)


def _runs(ctx: click.Context) -> list[str]:
    from guard.runs.lookup import runs_by_name

    by_name = runs_by_name(_runs_dir(ctx))
    return [*by_name, *(run.id for runs in by_name.values() for run in runs)]


def _sweeps(ctx: click.Context) -> Iterable[str]:
    from guard.runs.sweeps import sweeps_in

    return sweeps_in(_runs_dir(ctx))


def _commands(ctx: click.Context) -> list[str]:
    from guard.cli.help import context_of

    found = context_of(ctx.find_root(), ctx.params.get("names") or ())
    return found.command.list_commands(found) if isinstance(found.command, click.Group) else []


def _runs_dir(ctx: click.Context) -> Path:
    from guard.cli.common import chosen_runs_dir

    given = ctx.params.get("runs_dir")
    return chosen_runs_dir(ctx, None, given and str(given))
