"""A `guard …` command about a run, for a message to suggest. It can be run as it stands."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.runs.pick import Pick
from guard.runs.run import RunFolder
from guard.runs.settings import Settings


class CommandLine(NamedTuple):
    """The words after `guard`, in two parts, because further options must go between them."""

    head: Sequence[str]
    tail: Sequence[str] = ()  # the script's command or arguments

    def adding(self, *options: str) -> "CommandLine":
        return CommandLine([*self.head, *options], self.tail)

    def __str__(self) -> str:
        return shlex.join(["guard", *self.head, *self.tail])


def line_for(verb: str, run: RunFolder, pick: Pick | None = None) -> CommandLine:
    """`guard VERB RUN@PICK`, with --runs-dir if the run would not be found from here."""
    reference = run.id if pick is None else f"{run.id}@{pick}"
    return line_in(run.runs_dir, verb, reference)


def line_in(runs_dir: Path, verb: str, *arguments: str) -> CommandLine:
    """`guard VERB ARGUMENTS`, with --runs-dir unless that is the working directory's own."""
    line = CommandLine([*verb.split(), *arguments])
    with suppress(GuardError, OSError):
        if runs_dir == Settings({}, Path.cwd()).runs_dir:
            return line
    return line.adding("--runs-dir", shown(runs_dir))
