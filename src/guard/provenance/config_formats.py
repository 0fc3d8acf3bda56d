"""YAML, JSON and TOML as plain data that a manifest can hold. Nothing in them is executed."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import yaml

# YAML's aliases let a file of a few lines stand for billions of values, or contain itself.
_MAX_VALUES = 20_000
_MAX_DEPTH = 32


class _Loader(yaml.SafeLoader):
    """Reads `3e-4` as a number, which YAML 1.1 does not, and a tagged value as if it had no tag."""


def _untagged(loader: yaml.SafeLoader, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node)
    return node.value


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]{1,2}$"),
    list("-+.0123456789"),
)
_Loader.add_multi_constructor("", lambda loader, _, node: _untagged(loader, node))
for _tag in ("timestamp", "binary", "set"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _untagged)


def _yaml(text: str) -> list[Any]:
    try:
        return list(yaml.load_all(text, _Loader))
    except (ValueError, LookupError):  # from `!!int x` or `!!bool x`, and they quote the x
        raise ValueError("a value does not fit its type") from None


_PARSERS: dict[str, Callable[[str], list[Any]]] = {
    ".yaml": _yaml,
    ".yml": _yaml,
    ".json": lambda text: [json.loads(text)],
    ".toml": lambda text: [tomllib.loads(text)],
}


def parse(text: str, suffix: str) -> list[Any]:
    """The file's documents; none if its format is another. A ValueError quotes no line of it."""
    parser = _PARSERS.get(suffix.lower())
    if parser is None or not text.strip():
        return []
    try:
        counter = count()
        return [_plain(document, 0, counter) for document in parser(text)]
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        # The part in quotes can be a whole value, such as a password that starts with `*`.
        raise ValueError(line + re.sub(r"""\ (['"]).{3,}\1""", "", error.problem or "")) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except yaml.YAMLError:
        raise ValueError("it has characters that YAML does not allow") from None


def _plain(value: Any, depth: int, counter: Iterator[int]) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if next(counter) > _MAX_VALUES:
        raise ValueError(f"it has more than {_MAX_VALUES:,} values")
    if isinstance(value, dict):
        return {_text(key): _plain(item, depth + 1, counter) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1, counter) for item in value]
    if value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**64):
        return value
    return _text(value)


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()  # JSON can spell half a surrogate pair
