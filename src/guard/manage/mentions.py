"""The paths that a run's command, config and --input name."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, partial
from glob import iglob
from itertools import islice, product
from pathlib import Path

from guard.agent.pinned import source_of
from guard.command.arguments import named_values
from guard.command.places import is_output_option, mentioned_paths
from guard.core.errors import GuardError
from guard.provenance.configs import parse
from guard.provenance.pins import pin_folder
from guard.provenance.startup import decode, read_configs
from guard.runs.records import Manifest
from guard.runs.run import RunFolder

_MAX_MATCHES = 10_000  # of a pattern, which may be a dataset's
_MAX_EXPANSIONS = 256
_MAX_PATH = 4096
_SHELL_CWD = r'(\$PWD\b|\$\{PWD\}|\$\(pwd\)|`pwd`)"?'
_SEPARATORS = (r"""['"]""", r"\s", r"[;&|()<>`]", r"[][]", ",", ":")


class Mentions:
    """Gives real paths. Runs share most of their arguments and configs, so each is read once."""

    def __init__(self) -> None:
        self._paths_in = cache(_paths_in)
        self._parse = cache(parse)

    def named(self, run: RunFolder, manifest: Manifest) -> set[Path]:
        """Those in its command and its config."""
        is_recorded = manifest.state != "queued" and bool(manifest.attempts)
        files = [] if is_recorded else list(self._config_documents(run, manifest))
        return self._paths([_words(manifest), manifest.config, files], manifest)

    def outputs(self, manifest: Manifest) -> set[Path]:
        """Those where its command surely tells it to save."""
        pairs = named_values(_words(manifest))
        return self._paths([v for name, v in pairs if is_output_option(name, v)], manifest)

    def inputs(self, manifest: Manifest) -> set[Path]:
        given = manifest.options.get("input", ())  # a queued run has yet to record its inputs
        return self._paths([[entry.path for entry in manifest.inputs], given], manifest)

    def _paths(self, data: object, manifest: Manifest) -> set[Path]:
        return {path for text in _strings(data) for path in self._paths_in(text, manifest.cwd)}

    def _config_documents(self, run: RunFolder, manifest: Manifest) -> Iterator[object]:
        """What it would find in its config files if it started now."""
        given = list(_strings(manifest.options.get("config")))
        pin = pin_folder(run.runs_dir, manifest.pin) if manifest.pin else None
        with suppress(GuardError, OSError):
            source = partial(source_of, pin)
            for file in read_configs(manifest.command, Path(manifest.cwd), given, source):
                with suppress(ValueError):
                    yield self._parse(decode(file.data or b""), Path(file.path).suffix)


class PathUsers:
    """The id of a run that names each path, as itself or by a pattern with `**`."""

    def __init__(self) -> None:
        self._by_path: dict[Path, str] = {}
        self._by_pattern: dict[str, str] = {}

    def add(self, path: Path, run_id: str) -> None:
        self._by_path[path] = run_id
        if "**" in str(path):  # to fnmatch, any `*` spans folders, so this errs towards a match
            self._by_pattern[str(path).replace("**/", "*")] = run_id

    def get(self, path: Path) -> str | None:
        matching = (run for glob, run in self._by_pattern.items() if fnmatchcase(str(path), glob))
        return self._by_path.get(path) or next(matching, None)


def _paths_in(text: str, cwd: str) -> list[Path]:
    """The text as a path, and each of its parts, and all that those match as patterns.

    A pattern with `**` is left for `PathUsers` to match, since a walk of it may never end.
    """
    parts = {re.sub(_SHELL_CWD, ".", text)}
    for separator in _SEPARATORS:  # a path may contain any of them, so the uncut parts stay
        parts |= {piece for part in parts for piece in re.split(separator, part)}
    words = {word for part in parts if len(part) < _MAX_PATH for word in (part, *_expanded(part))}
    paths = list({path for word in words for path in mentioned_paths(["", word], cwd)})
    for pattern in [path for path in paths if re.search("[*?[]", path) and "**" not in path]:
        paths += map(os.path.realpath, islice(iglob(pattern), _MAX_MATCHES))
    return [Path(path) for path in paths if not path.startswith("/**")]  # cut from "$DATA"/**


def _expanded(word: str) -> Iterator[str]:
    """What a shell makes of `{a,b}`, with a pattern in the place of `{1..9}`."""
    pieces = re.split(r"\{([^{},]*,[^{}]*)\}", re.sub(r"\{\d+\.\.[\d.]+\}", "[0-9]*", word))
    choices = (piece.split(",") if at % 2 else [piece] for at, piece in enumerate(pieces))
    return map("".join, islice(product(*choices), _MAX_EXPANSIONS))


def _words(manifest: Manifest) -> list[str]:
    return [*manifest.command, *(word for added in manifest.added_arguments for word in added)]


def _strings(data: object) -> Iterator[str]:
    """Each string among the values of nested lists and dicts."""
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list | tuple):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _strings(item)
