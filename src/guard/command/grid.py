"""A sweep's grid: reading `--grid KEY=V1,V2`, and giving one combination to a command."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path

from guard.command.arguments import named_values
from guard.command.edit import shell_line_index, with_options
from guard.command.places import is_output_option
from guard.core.errors import UsageError

MAX_RUNS = 10_000

Params = dict[str, str]

_KEY = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_RESERVED = ("output_dir", "run_id", "checkpoint")
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({_KEY.pattern})\}}", re.ASCII)  # ${...} is Hydra's
_QUOTED = re.compile(r"""\s*("(?:[^"]|"")*"|'(?:[^']|'')*')\s*(?=,|\Z)""")


def combinations(grids: Sequence[str]) -> list[Params]:
    """Each combination of the values, with the last key changing fastest. Raises UsageError."""
    grid: dict[str, list[str]] = {}
    for text in grids:
        key, values = _parse(text)
        if key.replace("-", "_") in (other.replace("-", "_") for other in grid):
            raise UsageError(f"--grid {key} is given twice; give its values once, with commas")
        grid[key] = values
    if (count := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise UsageError(f"the grid has {count:,} runs, and the most is {MAX_RUNS:,}")
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def _parse(text: str) -> tuple[str, list[str]]:
    key, has_values, rest = text.partition("=")
    key = key.strip().removeprefix("--")
    if not (has_values and _KEY.fullmatch(key)):
        raise UsageError(
            f"--grid takes KEY=VALUE,VALUE, such as lr=1e-3,3e-4, and not {text[:80]!r}"
        )
    if key in _RESERVED:
        raise UsageError(f"--grid {key}: guard fills in {{{key}}} itself; choose another key")
    try:
        values = list(_values(rest))
    except ValueError as error:
        raise UsageError(f"--grid {key}: {error}") from None
    if len(set(values)) < len(values):
        raise UsageError(f"--grid {key}: a value is given twice")
    return key, values


def _values(text: str) -> Iterator[str]:
    """Split at each comma that is not quoted, escaped or in brackets. Raises ValueError."""
    start = 0
    while start <= len(text):
        if quoted := _QUOTED.match(text, start):
            quote, end = quoted[1][0], quoted.end()
            yield quoted[1][1:-1].replace(quote * 2, quote)
        else:
            end = _end_of_bare_value(text, start)
            if not (value := text[start:end].strip()):
                raise ValueError('a value is empty; if that is meant, write ""')
            if value[0] in "'\"":
                raise ValueError("a value's quote is not closed at its end")
            yield value.replace("\\,", ",")
        start = end + 1


def _end_of_bare_value(text: str, start: int) -> int:
    depth = 0
    for mark in re.compile(r"\\,|[][(){},]").finditer(text, start):
        if mark[0] == "," and depth == 0:
            return mark.start()
        depth = max(0, depth + (mark[0] in "[({") - (mark[0] in "])}"))
    if depth:
        raise ValueError("a bracket is not closed; to keep it so, put the value in quotes")
    return len(text)


def unplaced_keys(command: list[str], params: Mapping[str, str]) -> list[str]:
    """Those for which the command has no `{KEY}`."""
    placed = {key for word in command for key in _PLACEHOLDER.findall(word)}
    return [key for key in params if key not in placed]


def keys_only_in_outputs(command: list[str], params: Mapping[str, str]) -> list[str]:
    """Those whose `{KEY}` is only in the path that the script saves to, and so sets nothing."""
    outputs = [value for name, value in named_values(command) if is_output_option(name, value)]
    in_all, in_outputs = (Counter(_PLACEHOLDER.findall(" ".join(w))) for w in (command, outputs))
    return [key for key in params if 0 < in_all[key] <= in_outputs[key]]


def unfilled_placeholders(command: list[str], params: Mapping[str, str]) -> list[str]:
    """Those that are a whole value. One within a name may be for the script to fill in."""
    matches = filter(None, (_PLACEHOLDER.fullmatch(word.rpartition("=")[2]) for word in command))
    return [match[0] for match in matches if match[1] not in (*params, *_RESERVED)]


def with_params(command: list[str], cwd: Path, params: Mapping[str, str]) -> list[str]:
    """The command with each value for its `{KEY}`, or else as `--KEY VALUE`. Raises GuardError."""
    line = shell_line_index(command)
    words = [filled(w, params, _for_shell if at == line else None) for at, w in enumerate(command)]
    for key in unplaced_keys(command, params):
        is_like_a_flag = params[key].startswith("-")
        option = [f"--{key}={params[key]}"] if is_like_a_flag else [f"--{key}", params[key]]
        words = with_options(words, cwd, option)
    return words


def filled(
    text: str, params: Mapping[str, str], quote: Callable[[str, str], str] | None = None
) -> str:
    """`text` with each `{KEY}` replaced. `quote` is given the value, and the text before it."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in params:
            return match[0]
        return quote(params[match[1]], text[: match.start()]) if quote else params[match[1]]

    return _PLACEHOLDER.sub(value, text)


def _for_shell(value: str, before: str) -> str:
    """The value as one word of a shell line, whichever quote is open where it stands."""
    if (word := shlex.quote(value)) == value:
        return value
    for quote in ("", '"', "'"):
        try:
            shlex.split(before + quote)
        except ValueError:
            continue
        return quote + word + quote
    raise UsageError(f"cannot put {value!r} after a backslash in the shell line")
