"""The parser of a script's arguments, which works without knowing the script's own parser.

It knows flags (`--lr 3e-4`, `--lr=3e-4`, `--amp`), Hydra-style pairs (`lr=3e-4`, `+lr=3e-4`) and
positional values. Some words are ambiguous: the second is a value in `--resume epoch=3.ckpt`, but a
pair in `--amp lr=3e-4`. An `Argument` holds both readings, so that the caller can choose.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_FLAG = re.compile(r"(--?[^\W\d][^\s=]*|--$)(?:=(.*))?", re.DOTALL)  # `-1` is a value
_PAIR = re.compile(r"(\+{0,2}[^\W\d][\w./@-]*)=(.*)", re.DOTALL)


class Argument(NamedTuple):
    """One word of a command line."""

    word: str
    name: str  # `--lr` or `+lr`, as typed; empty if the word is neither a flag nor a pair
    value: str | None  # what follows the `=` after the name
    previous_flag: str  # the word before, if that is a flag with no `=`

    @property
    def is_flag(self) -> bool:
        return self.name.startswith("-")

    @property
    def is_bare_flag(self) -> bool:
        """Whether it is a flag with no `=`, so that the next words may be its values."""
        return self.is_flag and self.value is None

    @property
    def is_pair(self) -> bool:
        return bool(self.name) and not self.is_flag

    @property
    def key(self) -> str:
        """The name as a setting: `batch_size` for `--batch-size` or `+batch_size`."""
        return self.name.lstrip("+-").replace("-", "_")


def parse_arguments(words: Iterable[str]) -> list[Argument]:
    arguments: list[Argument] = []
    for word in words:
        match = _FLAG.fullmatch(word) or _PAIR.fullmatch(word)
        name, value = (match[1], match[2]) if match else ("", None)
        previous_flag = arguments[-1].name if arguments and arguments[-1].is_bare_flag else ""
        arguments.append(Argument(word, name, value, previous_flag))
    return arguments


def parse_options(words: Iterable[str]) -> list[list[Argument]]:
    """Group each bare flag with the values that follow it. Any other word is a group by itself.

    The values end at the next flag or pair, except that the first may look like a pair.
    """
    options: list[list[Argument]] = []
    for argument in parse_arguments(words):
        is_value = not argument.name or (argument.is_pair and argument.previous_flag)
        if is_value and options and options[-1][0].is_bare_flag:
            options[-1].append(argument)
        else:
            options.append([argument])
    return options


def named_values(words: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each value that might be a path, with the name of its flag or pair, or "" if it has none.

    A word with a slash before its `=`, such as `runs/lr=0.1`, is read as a path and not as a pair.
    """
    for argument in parse_arguments(words):
        if argument.value is not None and "/" not in argument.name:
            yield argument.name, argument.value
        elif not argument.word.startswith("-"):
            yield argument.previous_flag, argument.word
