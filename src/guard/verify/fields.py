"""Which differences count: `--match` and `--ignore`, over fields with dotted names."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase

from guard.core.errors import UsageError
from guard.verify.findings import Difference

RESULTS = ("metrics", "tensors", "values")  # every other field is an input


class FieldFilter:
    """Matching an input leaves out the other inputs; matching a metric, the other metrics."""

    def __init__(self, match: Iterable[str] = (), ignore: Iterable[str] = ()) -> None:
        self.match, self.ignore = _listed(match), _listed(ignore)

    def check(self, names: Collection[str], inputs: Collection[str]) -> None:
        """Refuse a misspelled field, which would otherwise pass by having nothing to differ in."""
        known = list(dict.fromkeys([*inputs, *RESULTS]))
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
        if any(_covers(pattern, name) for pattern in self.ignore):
            return False
        rivals = [pattern for pattern in self.match if _group(pattern) == _group(name)]
        if not rivals:
            return by_default
        covering = [pattern for pattern in rivals if _covers(pattern, name)]
        # `--match config` does not mean the output folder; `--match config.out` does.
        return any(by_default or p not in ("code", "config", "metrics") for p in covering)

    def differences(
        self, a: Mapping[str, object], b: Mapping[str, object], by_default: Callable[[str], bool]
    ) -> list[Difference]:
        return [
            Difference(
                field=name, a=a.get(name), b=b.get(name), counts=self.counts(name, by_default(name))
            )
            for name in {**a, **b}
            if not same(a.get(name), b.get(name))
        ]


def same(a: object, b: object) -> bool:
    """As ==, but NaN is NaN, and a number is the same written as text, as safetensors has it."""
    if isinstance(a, str) != isinstance(b, str):
        with suppress(ValueError):
            a, b = (float(side) if isinstance(side, str) else side for side in (a, b))
    return a == b or json.dumps(a) == json.dumps(b)


def flattened(name: str, value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flattened(f"{name}.{key}", item)
    elif value is not None:
        yield name, value


def _listed(typed: Iterable[str]) -> list[str]:
    return [part.strip() for text in typed for part in text.split(",") if part.strip()]


def _root(name: str) -> str:
    return name.partition(".")[0]


def _group(name: str) -> str:
    return _root(name) if _root(name) in RESULTS else "inputs"


def _covers(pattern: str, name: str) -> bool:
    return f"{name}.".startswith(f"{pattern}.") or fnmatchcase(name, pattern)
