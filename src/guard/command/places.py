"""The places that a command's arguments name for its output."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from guard.core import procfs
from guard.core.paths import within

_OUTPUT = re.compile(r"out|save|dest|result")
_INPUT = re.compile(
    r"data|input|pretrain|resume|init|load|from|cache|config|name_or_path|tokenizer|vocab|teacher"
)
_PLACE = re.compile(r"ckpt|checkpoint|log|dir|folder|work|exp|run|path|root|prefix|^-?\w?$")
_MAX_WORDS = 256
_MAX_PLACES = 32  # a shell can expand a glob to thousands of arguments


def named_places(
    command: Sequence[str], cwd: str, is_checkpoint_folder: Callable[[str], bool]
) -> list[str]:
    """The real paths that might be written to, whether or not they exist yet."""
    places: dict[str, None] = {}
    for key, value in _options(command):
        if len(places) == _MAX_PLACES:
            break
        if not value or len(value) > 1024 or "://" in value or "\0" in value:
            continue
        certain = _OUTPUT.search(key)
        if certain or (_PLACE.search(key) and not _INPUT.search(key)):
            path = os.path.realpath(os.path.join(cwd, os.path.expanduser(value)))
            is_input = os.path.isfile(path) or is_checkpoint_folder(os.path.basename(path))
            if certain or not (is_input or within(cwd, path)):
                places[path] = None
    return list(places)


def named_by(pids: Iterable[int], is_checkpoint_folder: Callable[[str], bool]) -> list[str]:
    """The places named by these processes, which is where `bash train.sh` keeps its arguments."""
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
    """What each argument would name if it were a path, short of the folders that hold `cwd`."""
    words = (word for argument in command[1:] for word in (argument, *argument.split()))
    values = (word.rpartition("=")[2] for word in islice(words, _MAX_WORDS))
    paths = (
        os.path.realpath(os.path.join(cwd, os.path.expanduser(value)))
        for value in dict.fromkeys(values)
        if value and value[0] != "-" and "\0" not in value and len(value) < 1024
    )
    return [path for path in dict.fromkeys(paths) if not within(cwd, path)]


def _options(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """`--key value`, `--key=value` and `key=value` as pairs; a positional value's key is empty."""
    key = ""
    for word in command[1:]:
        if key == "-c":
            yield from (option for option in _options(word.split()) if len(option[0]) > 2)
        elif assigned := re.fullmatch(r"([-+\w.]+)=(.*)", word):
            yield assigned[1].lower(), assigned[2]
        elif word.startswith("-"):
            key = word.lower()
            continue
        else:
            yield key, word
        key = ""
