"""The provenance that is collected before the child starts, in a millisecond or two.

That is the commit, the redacted command, and the bytes of the config files, which the user may edit
as soon as the run has started.
"""

import os
import time
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from msgspec import Struct, field

from guard.command.arguments import parse_arguments
from guard.command.parse import Invocation, parse_command
from guard.core.errors import UsageError
from guard.core.paths import repository_root, upward
from guard.provenance.redaction import Redactor, is_code, redact_command
from guard.provenance.secret_names import words

_MAX_SYMBOLIC_DEPTH = 5  # as in git

MAX_CONFIG_BYTES = 1024 * 1024
_MAX_GUESSED_CONFIGS = 32  # a glob over a dataset's JSON files must not delay the start

CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet")
CONFIG_WORDS = {"config", "configs", "cfg", "conf", "flagfile", "hparams"}
_TEXT_SUFFIXES = ("", ".py", ".txt", ".args", ".flags", ".env")
_OUTPUT_WORDS = {"out", "output", "save", "log", "result", "results", "report"}
_DATA_WORDS = {"data", "dataset", "train", "val", "valid", "validation", "test", "eval", "vocab"}


def head_commit(cwd: Path) -> str | None:
    """HEAD's commit, read from git's files because starting git would delay every run.

    None outside a repository, before its first commit, or if it keeps its refs in reftables.
    """
    root = repository_root(cwd)
    if root is None:
        return None
    git_dir = root / ".git"
    if link := _read(git_dir):  # a worktree or a submodule
        git_dir = root / link.removeprefix("gitdir: ")
    common = git_dir / _read(git_dir / "commondir")
    value = _read(git_dir / "HEAD")
    for _ in range(_MAX_SYMBOLIC_DEPTH):
        if value.startswith("ref:"):
            name = value.removeprefix("ref:").strip()
            value = _read(git_dir / name) or _read(common / name) or _packed_ref(common, name)
    return value if len(value) in (40, 64) and not value.strip("0123456789abcdef") else None


def _packed_ref(git_dir: Path, name: str) -> str:
    before, found, _ = f"{_read(git_dir / 'packed-refs')}\n".partition(f" {name}\n")
    return before.rpartition("\n")[2] if found else ""


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except (OSError, ValueError):
        return ""


class ConfigFile(Struct, kw_only=True):
    """A config file as it was when the run started."""

    path: str
    data: bytes | None  # None if it is too large to copy, or cannot be read
    for_launcher: bool = False  # such as accelerate's; not merged into the script's config


class CaptureRequest(Struct, kw_only=True):
    """The input of `capture`. It holds secrets, so it is only ever sent through a pipe."""

    command: list[str]
    cwd: str
    python: str | None
    commit: str | None
    # A file with a later ctime has changed since the run began. The key is the one that a running
    # supervisor of an earlier release sends.
    started_ns: int = field(name="opened_ns")
    configs: list[ConfigFile]
    inputs: list[str]
    pin: str | None = None  # the folder of pinned code, which has its own record of the commit
    environment: dict[str, str] | None = None  # the run's, if that is not the worker's own

    def redactor(self) -> Redactor:
        """One that knows the secrets of the environment, the command, the configs and `.env`."""
        redactor = Redactor()
        redactor.command(self.command)
        # A script that loads its own variables, with python-dotenv, finds them in these.
        paths = (str(folder / ".env") for folder in upward(Path(self.cwd)))
        variables = [ConfigFile(path=p, data=_read_if_small(p)) for p in paths if os.path.isfile(p)]
        for file in (*variables, *self.configs):
            redactor.text(decode(file.data or b""), code=is_code(file.path))
        return redactor


def decode(data: bytes) -> str:
    """A config file's text."""
    import json

    return data.decode(json.detect_encoding(data), errors="replace")


class StartupFacts:
    """Collects the facts on construction. Raises UsageError for a bad --config or --input.

    `source_of` gives the file to read for a config's path.
    """

    def __init__(
        self,
        command: list[str],
        cwd: Path,
        *,
        configs: list[str],
        inputs: list[str],
        source_of: Callable[[str], str] = str,
    ) -> None:
        self._started_ns = time.time_ns()
        self._unredacted = command
        self._cwd = cwd
        self._inputs = list(
            dict.fromkeys(_require_readable("--input", path, cwd) for path in inputs)
        )
        self._configs = read_configs(command, cwd, configs, source_of)
        self.commit = head_commit(cwd)
        self.command, self.redactions = redact_command(command)

    def request(self, python: str | None, pin: Path | None = None) -> CaptureRequest:
        return CaptureRequest(
            command=self._unredacted,
            cwd=str(self._cwd),
            python=python,
            commit=self.commit,
            started_ns=self._started_ns,
            configs=self._configs,
            inputs=self._inputs,
            pin=str(pin) if pin else None,
        )


def _absolute(typed: str, cwd: Path) -> str:
    path = cwd / os.path.expanduser(typed)
    # Collapsing `link/..` textually would name a different file.
    return os.path.realpath(path) if ".." in path.parts else str(path)


def _require_readable(
    flag: str, typed: str, cwd: Path, source_of: Callable[[str], str] = str
) -> str:
    path = source_of(_absolute(typed, cwd))
    wanted = "file" if flag == "--config" else "file or folder"
    if not typed or not os.path.exists(path):
        raise UsageError(f"{flag} {typed}: no such {wanted}")
    if not (os.path.isfile(path) or (flag == "--input" and os.path.isdir(path))):
        raise UsageError(f"{flag} {typed}: not a regular {wanted}")
    if not os.access(path, os.R_OK):
        raise UsageError(f"{flag} {typed}: permission denied")
    return _absolute(typed, cwd)


def read_configs(
    command: list[str], cwd: Path, given: list[str], source_of: Callable[[str], str]
) -> list[ConfigFile]:
    """Read the files given with --config, and those that the command line seems to name."""

    def existing(candidates: Iterator[str]) -> list[str]:
        # Regular files only: reading `--config <(...)` would drain the pipe before the script does.
        paths = (_absolute(typed, cwd) for typed in candidates)
        files = (path for path in paths if os.path.isfile(source_of(path)))
        return list(islice(files, _MAX_GUESSED_CONFIGS))

    call = parse_command(command)
    launcher = existing(_config_candidates(call.launcher_arguments))
    script = [_require_readable("--config", path, cwd, source_of) for path in given]
    script += existing(_hydra_config(call)) + existing(_config_candidates(call.arguments))
    return [
        ConfigFile(path=path, data=_read_if_small(source_of(path)), for_launcher=path not in script)
        for path in dict.fromkeys(launcher + script)
    ]


def _options(arguments: list[str]) -> Iterator[tuple[str, str]]:
    """Each value with its option's name, if any. A word like `a=b` is read both whole and split."""
    for argument in parse_arguments(arguments):
        yield argument.previous_flag, argument.word
        if argument.value is not None:
            yield argument.name, argument.value


def _config_candidates(arguments: list[str]) -> Iterator[str]:
    for option, value in _options(arguments):
        if value.startswith("@"):  # argparse's file of arguments
            yield value[1:]
        for path in dict.fromkeys([value, *value.split(",")]):
            if _is_config(option, path):
                yield path


def _is_config(option: str, path: str) -> bool:
    """Guess from the option's name and the path whether the value is a config file."""
    suffix = os.path.splitext(path)[1].lower()
    if path.startswith("-") or suffix not in CONFIG_SUFFIXES + _TEXT_SUFFIXES:
        return False
    option_words = set(words(option))
    if option_words & CONFIG_WORDS or option == "-c":
        return True
    if suffix == ".py":  # as nanoGPT and OpenMMLab take them
        return not CONFIG_WORDS.isdisjoint(words(path))
    is_data = (
        suffix == ".json" and option_words & _DATA_WORDS and not CONFIG_WORDS & set(words(path))
    )
    return suffix in CONFIG_SUFFIXES and not option_words & _OUTPUT_WORDS and not is_data


def _hydra_config(call: Invocation) -> Iterator[str]:
    """Possible paths of a Hydra config: its name has no suffix, and is relative to the script."""
    given = dict(_options(call.arguments))
    if name := given.get("--config-name") or given.get("-cn"):
        file = name if name.endswith(".yaml") else f"{name}.yaml"
        folder = given.get("--config-path") or given.get("-cp")
        for guess in [folder] if folder else ["conf", "config", "configs"]:
            yield os.path.join(os.path.dirname(call.programs[-1]), guess, file)
        if folder := given.get("--config-dir") or given.get("-cd"):
            yield os.path.join(folder, file)


def _read_if_small(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes() if os.path.getsize(path) <= MAX_CONFIG_BYTES else None
    except OSError:
        return None
