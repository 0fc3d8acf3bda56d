"""Records a run's config: its files are copied, parsed and merged, then the arguments applied.

YAML, JSON and TOML are parsed to plain data, and nothing in them is executed. The script's
arguments are interpreted by common conventions, since its parser is unknown.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from guard.command.arguments import parse_arguments, parse_options
from guard.command.parse import parse_command
from guard.core import permissions
from guard.core.atomic import write_atomic
from guard.core.hashing import Changed, hash_file
from guard.core.toml import parse_toml
from guard.core.units import format_size
from guard.provenance import settings
from guard.provenance.redaction import Redactor, is_code
from guard.provenance.startup import MAX_CONFIG_BYTES, CaptureRequest, ConfigFile, decode
from guard.runs.records import Input, Redaction
from guard.runs.run import RunFolder

# YAML's aliases let a file of a few lines stand for billions of values, or contain itself.
_MAX_VALUES = 20_000
_MAX_DEPTH = 32
_MAX_CHARACTERS = 2 * MAX_CONFIG_BYTES
_MAX_NUMBER_LENGTH = 400  # YAML's numbers in base 60 take quadratic time
_TOO_DEEP = f"it is nested too deeply (over {_MAX_DEPTH} levels)"
_TOO_MANY = f"it has more than {_MAX_VALUES:,} values"

_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,18}|[1-9][0-9]{0,2}(?:_[0-9]{3}){1,5})")
_FLOAT = re.compile(r"[-+]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)|[0-9]+(?=[eE]))(?:[eE][-+]?[0-9]{1,2})?")
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}
_TAKES_PAIRS = ("opts", "options", "cfg_options", "set", "override", "overrides", "multirun", "m")


class _TooLargeError(ValueError):
    """A config is past one of the limits on parsing."""


class _Loader(yaml.SafeLoader):
    """Reads `3e-4` as a number, which YAML 1.1 does not, and a tagged value as if it had no tag.

    It counts each alias as all that it stands for, and stops at a limit before expanding any.
    """

    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._nodes = self._characters = self._depth = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        nodes, characters = self._nodes, self._characters
        self._depth += 1
        if self._depth > _MAX_DEPTH + 1:
            raise _TooLargeError(_TOO_DEEP)
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node
        length = len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if length > _MAX_NUMBER_LENGTH:
            node.tag = self.DEFAULT_SCALAR_TAG
        if node.end_mark is None:  # an alias of what it is inside
            raise _TooLargeError(_TOO_DEEP)
        own = (self._nodes - nodes + 1, self._characters - characters + length)
        size = self._sizes.setdefault(node, own)
        self._nodes, self._characters = nodes + size[0], characters + size[1]
        if self._nodes > 2 * _MAX_VALUES:  # keys are nodes too
            raise _TooLargeError(_TOO_MANY)
        if self._characters > _MAX_CHARACTERS:
            raise _TooLargeError(f"its aliases stand for over {_MAX_CHARACTERS:,} characters")
        return node


def _construct_untagged(loader: yaml.SafeLoader, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node)
    return node.value


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)[eE][-+]?[0-9]{1,2}$"),
    list("-+.0123456789"),
)
_Loader.add_multi_constructor("", lambda loader, _, node: _construct_untagged(loader, node))
for _tag in ("timestamp", "binary", "set"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _construct_untagged)


def _yaml(text: str) -> list[Any]:
    try:
        return list(yaml.load_all(text, _Loader))
    except _TooLargeError:
        raise
    except (
        ValueError,
        LookupError,
        ArithmeticError,
    ):  # from `!!int x` or `!!bool x`; x may be a secret
        raise ValueError("a value does not fit its type") from None


_PARSERS: dict[str, Callable[[str], list[Any]]] = {
    ".yaml": _yaml,
    ".yml": _yaml,
    ".json": lambda text: [json.loads(text)],
    ".toml": lambda text: [parse_toml(text)],
}


def parse(text: str, suffix: str) -> list[Any]:
    """The documents in a config file; none if its format is unknown.

    Raises ValueError, whose message never quotes the file, since that may hold secrets.
    """
    parser = _PARSERS.get(suffix.lower())
    if parser is None or not text.strip():
        return []
    try:
        counter = count()
        return [_to_json_types(document, 0, counter) for document in parser(text)]
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        # The part in quotes can be a whole value, such as a password that starts with `*`.
        raise ValueError(line + re.sub(r"""\ (['"]).{3,}\1""", "", error.problem or "")) from None
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except yaml.YAMLError:
        raise ValueError("it has characters that YAML does not allow") from None


def _to_json_types(value: Any, depth: int, counter: Iterator[int]) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if next(counter) > _MAX_VALUES:
        raise ValueError(_TOO_MANY)
    if isinstance(value, dict):
        return {_text(key): _to_json_types(item, depth + 1, counter) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_types(item, depth + 1, counter) for item in value]
    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**64):
        return value
    return _text(value)


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()  # JSON allows a lone surrogate


def argument_settings(arguments: list[str]) -> Iterator[tuple[str, Any]]:
    """Each dotted name and its value: `--lr 3e-4`, `--lr=3e-4`, `lr=3e-4`, `--amp`, `--ids 1 2`."""
    for option, *following in parse_options(arguments):
        values = [a.word for a in following] if option.value is None else [option.value]
        if not option.key:  # a positional value, or `--`
            yield from argument_settings(values)
        elif option.key in _TAKES_PAIRS and values and parse_arguments(values)[0].is_pair:
            if option.value is None:
                yield option.key, True
            yield from argument_settings(values)
        else:
            yield option.key, _option_value(values)


def _option_value(words: list[str]) -> Any:
    """True for a flag with no value; otherwise its value, or a list of several."""
    values: list[Any] = []
    for value in map(parse_value, words):
        if values and isinstance(value, str) != isinstance(values[0], str):
            break  # a positional argument, as in `--epochs 3 data/`
        values.append(value)
    return values if len(values) > 1 else values[0] if values else True


def parse_value(text: str) -> Any:
    """A command-line value as a number, list, mapping, boolean or None, or else as it is."""
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    if text.startswith("[") or (text.startswith("{") and ":" in text):  # not `{output_dir}`
        with suppress(ValueError):
            return parse(text, ".yaml")[0]
    return _CONSTANTS.get(text.lower(), text)


class RecordedConfigs(Struct):
    config: dict[str, Any]
    seed: int | None
    inputs: list[Input]
    redactions: list[Redaction]


def record(run: RunFolder, request: CaptureRequest, redactor: Redactor) -> RecordedConfigs:
    """Copy the config files to inputs/configs/, and merge them with the script's arguments.

    `redactor` is the request's own.
    """
    found = RecordedConfigs({}, None, [], [])
    parsed = [_read(file, request.started_ns) for file in request.configs]
    # A first pass teaches the redactor every secret: one may appear earlier under a harmless name.
    for _, documents in parsed:
        settings.redact("", documents, redactor)
    for file, (entry, documents) in zip(request.configs, parsed, strict=True):
        found.inputs.append(entry)
        if file.data is not None:
            entry.mode = permissions.for_copy(file.path, run.path)
        for document in documents:
            redacted = settings.redact("", document, redactor)
            if isinstance(redacted, dict) and not file.for_launcher:
                settings.merge(found.config, redacted)
        if file.data is not None:
            found.redactions += _copy(run, file.data, entry, redactor)

    command, _ = redactor.command(request.command)
    given = list(argument_settings(parse_command(command).arguments))
    found.seed = settings.find_seed(_apply_settings({}, given))
    _apply_settings(found.config, given)
    if found.seed is None:
        found.seed = settings.find_seed(found.config)
    return found


def _read(file: ConfigFile, started_ns: int) -> tuple[Input, list[Any]]:
    """A config file's manifest entry and its parsed documents."""
    entry = Input(kind="config", path=file.path)
    if file.data is None:
        entry.problem = f"too large to copy (over {format_size(MAX_CONFIG_BYTES)})"
        try:
            entry.sha256 = hash_file(file.path)
            now = os.stat(file.path)
            entry.size_bytes, entry.changed = now.st_size, now.st_ctime_ns > started_ns
        except Changed:
            entry.changed = True
        except OSError as error:
            entry.problem = f"cannot be read: {error.strerror}"
        return entry, []
    entry.sha256, entry.size_bytes = hashlib.sha256(file.data).hexdigest(), len(file.data)
    try:
        return entry, parse(decode(file.data), Path(file.path).suffix)
    except ValueError as error:
        entry.problem = f"cannot be parsed: {error}"
        return entry, []


def _copy(run: RunFolder, data: bytes, entry: Input, redactor: Redactor) -> list[Redaction]:
    """Write a redacted copy of a config file, and record it in `entry`."""
    text, keys = redactor.text(decode(data), code=is_code(entry.path))
    entry.problem = entry.problem and redactor.text(entry.problem)[0]
    try:
        copy = _unused_path(run.inputs_dir / "configs", os.path.basename(entry.path))
        copy.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(copy, text.encode() if keys else data, mode=entry.mode or permissions.DEFAULT)
    except OSError as error:
        entry.problem = f"cannot be copied: {error.strerror}"
        return []
    entry.copy = run.recorded(copy)
    return [Redaction(source="config", key=key, path=entry.path) for key in keys]


def _unused_path(folder: Path, name: str) -> Path:
    path, number = folder / name, 1
    while path.exists():
        number += 1
        path = folder / str(number) / name
    return path


def _apply_settings(config: dict[str, Any], given: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    for name, value in given:
        _assign(config, name, value)
    return config


def _assign(config: dict[str, Any], name: str, value: Any) -> None:
    """Set `optim.lr` within `optim`, and `batch_size` over a file's `batch-size`."""
    first, _, rest = name.partition(".")
    if rest and settings.spelling(config, name) not in config and name.count(".") < _MAX_DEPTH:
        section = config.setdefault(settings.spelling(config, first), {})
        if isinstance(section, dict):
            _assign(section, rest, value)
            return
    config[settings.spelling(config, name)] = value
