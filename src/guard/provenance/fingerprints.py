"""Redacts a run's output long after it was printed, when its secrets are no longer at hand.

A script may print a secret with no name beside it, and the shell that later runs `guard report` or
`guard push` may not have the variable. So the run's folder keeps a salted hash of each value that
was known to be secret. Only the run's owner can read that file, and it is never pushed.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from msgspec import Struct

from guard.core import jsonio
from guard.core.units import MIB
from guard.provenance.redaction import Redactor
from guard.runs.run import RunFolder

_FILE = ".fingerprints"
_HASHED_CHARACTERS = 64  # of a longer value; this bounds the work at each place in the text


class _Fingerprint(Struct):
    head: str  # the first two characters, by which the places to hash are found
    length: int
    salt: bytes
    digest: bytes


def note(run: RunFolder, values: Iterable[str]) -> None:
    """Keep what `redact_output` needs to recognise these values."""
    salt = os.urandom(16)
    found = (_Fingerprint(value[:2], len(value), salt, _digest(value, salt)) for value in values)
    _append(run, b"".join(map(jsonio.encode, found)))


def copy(source: RunFolder, run: RunFolder) -> None:
    with suppress(FileNotFoundError):
        _append(run, (source.path / _FILE).read_bytes())


def _append(run: RunFolder, lines: bytes) -> None:
    if lines:
        with suppress(OSError):  # guard's own disk write never fails a run
            descriptor = os.open(run.path / _FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            with open(descriptor, "wb") as file:
                file.write(lines)


def redact_output(run: RunFolder, text: str, redactor: Redactor | None = None) -> str:
    """What the run printed, without any secret that is known now or was known as it started."""
    redactor = redactor or Redactor()
    with suppress(OSError):
        for fingerprint in jsonio.read_lines(run.path / _FILE, _Fingerprint):
            for value in _matches(fingerprint, text):
                redactor.remember("secret", value)
    return redactor.text(text)[0]


def is_secret_in(run: RunFolder, paths: Iterable[Path]) -> bool:
    """Whether one of these files holds a value that the run knew to be secret. Raises OSError."""
    notes = run.path / _FILE
    fingerprints = list(jsonio.read_lines(notes, _Fingerprint)) if notes.exists() else []
    for path in paths if fingerprints else ():
        with path.open("rb") as file:
            text = ""
            while chunk := file.read(MIB):
                text = text[-_HASHED_CHARACTERS:] + chunk.decode("latin-1")
                if any(any(_matches(fingerprint, text)) for fingerprint in fingerprints):
                    return True
    return False


def _matches(fingerprint: _Fingerprint, text: str) -> Iterator[str]:
    start = -1
    while (start := text.find(fingerprint.head, start + 1)) >= 0:
        candidate = text[start : start + min(fingerprint.length, _HASHED_CHARACTERS)]
        if _digest(candidate, fingerprint.salt) == fingerprint.digest:
            yield text[start : start + fingerprint.length]
            start += max(0, fingerprint.length - 1)


def _digest(value: str, salt: bytes) -> bytes:
    data = value[:_HASHED_CHARACTERS].encode(errors="backslashreplace")
    return blake2b(salt + data, digest_size=16).digest()
