"""Decides which differences count, from `--match` and `--ignore`. Fields have dotted names."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase

from guard.core.errors import UsageError
from guard.verify.findings import Difference

_RESULTS = ("metrics", "tensors", "values")  # every other field is an input


class FieldFilter:
    """The `--match` and `--ignore` patterns.

    Fields fall into four groups: inputs, metrics, tensors and values. A `--match` excludes the
    other fields of its own group, and leaves the other groups alone.
    """

    def __init__(self, match: Iterable[str] = (), ignore: Iterable[str] = ()) -> None:
        self.match, self.ignore = _split_commas(match), _split_commas(ignore)

    def check(self, names: Collection[str], inputs: Collection[str]) -> None:
        """Refuse a misspelled pattern, which would match nothing and so let any runs pass."""
        known = list(dict.fromkeys([*inputs, *_RESULTS]))
        for flag, patterns in (("--match", self.match), ("--ignore", self.ignore)):
            for pattern in patterns:
                if _root(pattern) not in known:
                    raise UsageError(
                        f"{flag} {pattern}: no such field; choose from {', '.join(known)}"
                    )
        for pattern in self.match:
            in_files = _root(pattern) in ("tensors", "values")
            if not in_files and not any(_covers(pattern, name) for name in names):
                raise UsageError(f"--match {pattern}: none of the runs records it")

    def counts(self, name: str, by_default: bool = True) -> bool:
        """Whether a difference in `name` makes runs disagree: `by_default`, unless overridden."""
        if any(_covers(pattern, name) for pattern in self.ignore):
            return False
        same_group = [pattern for pattern in self.match if _group(pattern) == _group(name)]
        if not same_group:
            return by_default
        covering = [pattern for pattern in same_group if _covers(pattern, name)]
        # `--match config` does not mean the output folder; `--match config.out` does.
        return any(by_default or p not in ("code", "config", "metrics") for p in covering)

    def differences(
        self, a: Mapping[str, object], b: Mapping[str, object], by_default: Callable[[str], bool]
    ) -> list[Difference]:
        """The fields whose values differ between `a` and `b`."""
        return [
            Difference(
                field=name, a=a.get(name), b=b.get(name), counts=self.counts(name, by_default(name))
            )
            for name in {**a, **b}
            if not same(a.get(name), b.get(name))
        ]


def same(a: object, b: object) -> bool:
    """Like ==, but NaN equals NaN, and a number equals its text, as safetensors stores it."""
    if isinstance(a, str) != isinstance(b, str):
        with suppress(ValueError):
            a, b = (float(side) if isinstance(side, str) else side for side in (a, b))
    return a == b or json.dumps(a) == json.dumps(b)


def flattened(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Each leaf of nested dicts that is not None, with its dotted name."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flattened(f"{name}.{key}", item)
    elif value is not None:
        yield name, value


def _split_commas(typed: Iterable[str]) -> list[str]:
    return [part.strip() for text in typed for part in text.split(",") if part.strip()]


def _root(name: str) -> str:
    return name.partition(".")[0]


def _group(name: str) -> str:
    return _root(name) if _root(name) in _RESULTS else "inputs"


def _covers(pattern: str, name: str) -> bool:
    """Whether `pattern` is the field, a dotted prefix of it, or a glob that matches it."""
    return f"{name}.".startswith(f"{pattern}.") or fnmatchcase(name, pattern)
