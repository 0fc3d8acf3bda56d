"""Putting secrets back where a record has markers. A marker is never run."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from guard.core.errors import GuardError, UsageError
from guard.provenance.redaction import Redactor
from guard.provenance.secret_names import MARKER

Values = dict[str, list[str]]  # by key: one for each of its markers, and the last for the rest


class Secrets:
    """Those given as `--secret KEY=VALUE`, and then those of the environment."""

    def __init__(self, typed: Iterable[str] = ()) -> None:
        self._given: Values = defaultdict(list)
        for pair in typed:
            key, _, value = pair.partition("=")
            if not key.strip() or not value or MARKER in value:
                raise UsageError("--secret takes KEY=VALUE")
            self._given[_variable(key)].append(value)

    def values(self, key: str) -> list[str]:
        name = _variable(key)
        return self._given.get(name) or list(filter(None, [os.environ.get(name)]))

    def filled(
        self, texts: list[str], keys: list[str], where: str, found: Values | None = None
    ) -> list[str]:
        """`texts` with a value for each marker; `keys` names the markers in order.

        What was `found` in the original file comes after --secret, and before the environment.
        """
        known = {
            key: self._given.get(_variable(key)) or (found or {}).get(key) or self.values(key)
            for key in keys
        }
        if missing := [key for key in known if not known[key]]:
            raise GuardError(
                f"{where} had a secret, which guard did not record. Set "
                f"{' and '.join(map(_variable, missing))} in the environment, or add "
                + " ".join(f"--secret {key}=VALUE" for key in missing)
            )
        if sum(text.count(MARKER) for text in texts) != len(keys):
            raise GuardError(f"{where} has a {MARKER} that the run's record does not explain")
        waiting, used = iter(keys), Counter[str]()

        def fill(_: re.Match[str]) -> str:
            key = next(waiting)
            used[key] += 1
            value = known[key][min(used[key], len(known[key])) - 1]
            if key == _variable(key):
                os.environ[key] = value  # only from there will the next record know it as secret
            return value

        return [re.sub(MARKER, fill, text) for text in texts]


def secrets_in(text: str, *, code: bool) -> Values:
    """What redacting `text` would take out of it."""
    redacted, keys = Redactor().text(text, code=code)
    found: Values = defaultdict(list)
    waiting = iter(keys)
    for line, masked in zip(text.split("\n"), redacted.split("\n"), strict=True):
        if line != masked:
            match = re.fullmatch("(.+?)".join(map(re.escape, masked.split(MARKER))), line)
            for value, key in zip(match.groups() if match else (), waiting, strict=False):
                found[key].append(value)
    return found


def _variable(key: str) -> str:
    return re.sub(r"\W+", "_", key.strip()).strip("_").upper()
