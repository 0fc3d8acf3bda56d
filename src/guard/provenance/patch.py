"""One file's change as a patch for `git apply`, with no secret in it.

`git diff` with its output redacted would not do: a patch applies only if its context and removed
lines match the commit, and a secret that spans lines cannot be recognised from a hunk alone.
"""

import base64
import hashlib
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from difflib import Match, SequenceMatcher
from itertools import accumulate

from msgspec import Struct

from guard.provenance.redaction import Redactor, is_code
from guard.provenance.secret_names import MARKER

_MAX_MATCHING_STEPS = 2_000_000  # under a second; lines left unmatched then count as replaced

Opcode = tuple[str, int, int, int, int]  # as difflib's: a tag, the old lines, the new lines


class FileVersion(Struct):
    """A file on one side of a change."""

    mode: str
    data: bytes
    blob: str = ""  # its object id, on the committed side


class _Side:
    """One version's lines, the same lines redacted, and the keys of the secrets on each line."""

    def __init__(self, path: str, version: FileVersion | None, redactor: Redactor) -> None:
        text = version.data.decode(errors="surrogateescape") if version else ""
        redacted, keys = redactor.text(text, code=is_code(path))
        self.lines, self.redacted = _lines(text), _lines(redacted)
        remaining = iter(keys)
        self.keys = [
            [next(remaining, "") for _ in range(shown.count(MARKER.encode()))]
            if shown != line
            else []
            for line, shown in zip(self.lines, self.redacted, strict=True)
        ]


def make(
    path: str, old: FileVersion | None, new: FileVersion | None, redactor: Redactor
) -> tuple[bytes, list[str]]:
    """The patch, empty if nothing differs, and the key of each secret redacted from added lines."""
    if old and new and old.mode[:2] != new.mode[:2]:  # a file became a link, or the reverse
        added, keys = make(path, None, new, redactor)
        return make(path, old, None, redactor)[0] + added, keys
    if (old and (old.mode, old.data)) == (new and (new.mode, new.data)):
        return b"", []
    before, after = _Side(path, old, redactor), _Side(path, new, redactor)
    opcodes = _opcodes(before.lines, after.lines)
    keys = [
        key
        for tag, *_, start, end in opcodes
        for line in (after.keys[start:end] if tag != "equal" else [])
        for key in line
    ]
    for context in (3, 1):  # with no context, git would apply a hunk only at the file's end
        hunks = list(_hunks(opcodes, context))
        if not any(any(before.keys[hunk[0][1] : hunk[-1][2]]) for hunk in hunks):
            names = (
                f"--- {_file_label('a', path, old)}\n+++ {_file_label('b', path, new)}\n".encode()
            )
            body = b"".join(line for hunk in hunks for line in _unified(hunk, before, after))
            return _header(path, old, new) + (names + body if body else b""), keys
    assert old, "only a committed version has lines to show"
    if new is None:
        return removal(path, old), []
    return _header(path, old, new) + _binary_delta(old, opcodes, before, after), keys


def removal(path: str, old: FileVersion) -> bytes:
    """A patch that deletes a file without including its contents."""
    return _header(path, old, None) + _binary_patch(old.blob, "0" * len(old.blob), "literal", b"")


def _lines(text: str) -> list[bytes]:
    *whole, last = text.encode(errors="surrogateescape").split(b"\n")
    return [line + b"\n" for line in whole] + ([last] if last else [])


class _BoundedMatcher(SequenceMatcher[bytes]):
    """Gives up after `_MAX_MATCHING_STEPS`, since difflib takes cubic time at worst."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, old, new)
        counts, self._steps = Counter(new), 0
        most = len(new) // 100 + 1  # difflib skips a line that is more common, in a long text
        self._steps_to = [0, *accumulate(1 + counts[line] * (counts[line] <= most) for line in old)]

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        self._steps += self._steps_to[-1 if ahi is None else ahi] - self._steps_to[alo]
        if self._steps > _MAX_MATCHING_STEPS:
            return Match(alo, blo, 0)
        return super().find_longest_match(alo, ahi, blo, bhi)


def _opcodes(old: list[bytes], new: list[bytes]) -> list[Opcode]:
    head = _common_start(old, new)
    tail = _common_start(old[head:][::-1], new[head:][::-1])
    old_end, new_end = len(old) - tail, len(new) - tail
    middle = _BoundedMatcher(old[head:old_end], new[head:new_end]).get_opcodes()
    return [
        ("equal", 0, head, 0, head),
        *((tag, a + head, b + head, c + head, d + head) for tag, a, b, c, d in middle),
        ("equal", old_end, len(old), new_end, len(new)),
    ]


def _common_start(old: list[bytes], new: list[bytes]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(old), len(new)))


def _hunks(opcodes: list[Opcode], context: int) -> Iterator[list[Opcode]]:
    """Changes that lie close together, with up to `context` unchanged lines at each end."""
    hunk: list[Opcode] = []
    for index, (tag, a, b, c, d) in enumerate(opcodes):
        at_an_end = index in (0, len(opcodes) - 1)
        if tag != "equal" or (b - a <= 2 * context and not at_an_end):
            hunk.append((tag, a, b, c, d))
            continue
        kept = min(context, b - a)
        if len(hunk) > 1:
            yield [*hunk, (tag, a, a + kept, c, c + kept)]
        hunk = [(tag, b - kept, b, d - kept, d)]


def _unified(hunk: list[Opcode], before: _Side, after: _Side) -> Iterator[bytes]:
    (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = hunk[0], hunk[-1]
    yield f"@@ -{_range(old_start, old_end)} +{_range(new_start, new_end)} @@\n".encode()
    for tag, a, b, c, d in hunk:
        lines = [(b" " if tag == "equal" else b"-") + line for line in before.lines[a:b]]
        lines += [b"+" + line for line in after.redacted[c:d] if tag != "equal"]
        for line in lines:
            yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _range(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _binary_delta(old: FileVersion, opcodes: list[Opcode], before: _Side, after: _Side) -> bytes:
    """A binary patch, which refers to the old lines by offset and so reveals none of them."""
    steps, result, offset = [], [], 0
    for tag, a, b, c, d in opcodes:
        was = b"".join(before.lines[a:b])
        now = was if tag == "equal" else b"".join(after.redacted[c:d])
        if tag != "equal":
            pieces = (now[start : start + 127] for start in range(0, len(now), 127))
            steps += [bytes([len(piece)]) + piece for piece in pieces]
        elif was:
            steps.append(b"\xff" + offset.to_bytes(4, "little") + len(was).to_bytes(3, "little"))
        result.append(now)
        offset += len(was)
    data = b"".join(result)
    if not data:  # git refuses a delta of under four bytes
        return _binary_patch(old.blob, _blob_id(data, old.blob), "literal", data)
    delta = _varint(len(old.data)) + _varint(len(data)) + b"".join(steps)
    return _binary_patch(old.blob, _blob_id(data, old.blob), "delta", delta)


def _blob_id(data: bytes, like: str) -> str:
    """git's object id for `data`, with the same hash function as the id `like`."""
    algorithm = "sha1" if len(like) == 40 else "sha256"
    return hashlib.new(algorithm, b"blob %d\0" % len(data) + data).hexdigest()


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _binary_patch(old_blob: str, new_blob: str, form: str, data: bytes) -> bytes:
    packed = zlib.compress(data)
    lines = [f"index {old_blob}..{new_blob}\nGIT binary patch\n{form} {len(data)}".encode()]
    for start in range(0, len(packed), 52):
        piece = packed[start : start + 52]
        length = ord("A") + len(piece) - 1 if len(piece) <= 26 else ord("a") + len(piece) - 27
        lines.append(bytes([length]) + base64.b85encode(piece, pad=True))
    return b"\n".join(lines) + b"\n\n"


def _header(path: str, old: FileVersion | None, new: FileVersion | None) -> bytes:
    header = f"diff --git {_quote_path('a/' + path)} {_quote_path('b/' + path)}\n"
    if old and new:
        header += f"old mode {old.mode}\nnew mode {new.mode}\n" if old.mode != new.mode else ""
    elif old:
        header += f"deleted file mode {old.mode}\n"
    elif new:
        header += f"new file mode {new.mode}\n"
    return header.encode()


def _file_label(side: str, path: str, version: FileVersion | None) -> str:
    return _quote_path(f"{side}/{path}") if version else "/dev/null"


def _quote_path(name: str) -> str:
    escaped = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}"
        for byte in os.fsencode(name)
    )
    return name if escaped == name and " " not in name else f'"{escaped}"'
