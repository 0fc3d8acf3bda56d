"""Guess from a command's arguments where it writes its output."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from guard.command.arguments import named_values
from guard.core import procfs
from guard.core.paths import within

# An option names output if its name has an _OUTPUT word, or a _PLACE word and no _INPUT word.
# _PLACE also takes one-letter flags and positional values.
_OUTPUT = re.compile(r"out|save|dest|result")
_INPUT = re.compile(
    r"data|input|pretrain|resume|init|load|from|cache|config|name_or_path|tokenizer|vocab|teacher"
)
_PLACE = re.compile(r"ckpt|checkpoint|log|dir|folder|work|exp|run|path|root|prefix|^-?\w?$")
NOT_FOR_CHECKPOINTS = r"log|tensorboard|\btb|wandb|cache|sample|plot|metric|te?mp|profil"
_SURELY_OUTPUT = re.compile(
    r"(^|[-_.])(out(put|f)?|(out(put)?|save|results?|ckpt|checkpoints?|work|run|exp|default_root)"
    r"[-_.]?(dir|folder|path|file|root|to))$|^-o$|^--save$"
)
_MAX_WORDS = 256
_MAX_PLACES = 32  # a shell can expand a glob to thousands of arguments


def named_places(
    command: Sequence[str], cwd: str, is_checkpoint_folder: Callable[[str], bool]
) -> list[str]:
    """The real paths that the command may write to, whether or not they exist yet."""
    places: dict[str, None] = {}
    for name, value in _values_in(command):
        key = name.lower()
        if len(places) == _MAX_PLACES:
            break
        if not value or len(value) > 1024 or "://" in value or "\0" in value:
            continue
        is_output = _OUTPUT.search(key)
        if is_output or (_PLACE.search(key) and not _INPUT.search(key)):
            path = os.path.realpath(os.path.join(cwd, os.path.expanduser(value)))
            is_input = os.path.isfile(path) or is_checkpoint_folder(os.path.basename(path))
            if is_output or not (is_input or within(cwd, path)):
                places[path] = None
    return list(places)


def is_output_option(name: str, value: str) -> bool:
    """Whether it surely names where a script saves. `named_places` also takes mere guesses."""
    key = name.lower()
    is_other = re.search(NOT_FOR_CHECKPOINTS, key) or _INPUT.search(key)
    is_input = re.search("ckpt|checkpoint", key) and os.path.isfile(value)
    return bool(_SURELY_OUTPUT.search(key)) and not (is_other or is_input or value.isdecimal())


def named_by_processes(
    pids: Iterable[int], is_checkpoint_folder: Callable[[str], bool]
) -> list[str]:
    """The `named_places` of running processes, which show what `bash train.sh` has started."""
    commands = set()
    for pid in pids:
        with suppress(OSError):
            commands.add((tuple(procfs.command_line(pid)), os.readlink(f"/proc/{pid}/cwd")))
    return [
        place
        for command, cwd in commands
        for place in named_places(command, cwd, is_checkpoint_folder)
    ]


def mentioned_paths(command: Sequence[str], cwd: str) -> list[str]:
    """Every argument read as a path, whatever its option, except `cwd` and its parents."""
    split = (word for argument in command[1:] for word in (argument, *argument.split()))
    words = list(islice(split, _MAX_WORDS))
    values = [value for _, value in named_values(words)]
    values += words  # as in lr=0.1/last.pt
    values += (word.rpartition("=")[2] for word in words)  # as in --set=log_dir=/data/logs
    paths = (
        os.path.realpath(os.path.join(cwd, os.path.expanduser(value)))
        for value in dict.fromkeys(values)
        if value and value[0] != "-" and "\0" not in value and len(value) < 1024
    )
    return [path for path in dict.fromkeys(paths) if not within(cwd, path)]


def _values_in(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """The command's named values, and those of the long options inside a `-c` shell line."""
    for name, value in named_values(command[1:]):
        if name == "-c":
            inner = named_values(value.split()[1:])
            yield from (pair for pair in inner if len(pair[0]) > 2)
        else:
            yield name, value
