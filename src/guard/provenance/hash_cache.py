"""The hashes of one input's files, kept between runs so that an unchanged file is read once."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from guard.core.atomic import write_atomic


class HashCache:
    """Entries are keyed by inode, size, mtime and ctime. No program can set a ctime back."""

    def __init__(self, input_path: str) -> None:
        home = os.environ.get("XDG_CACHE_HOME", "")
        folder = Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"))
        name = hashlib.sha256(os.fsencode(os.path.realpath(input_path))).hexdigest()
        self._file = folder / "guard/input-hashes" / name
        self._unsaved = False
        try:
            self._hashes = msgspec.json.decode(self._file.read_bytes(), type=dict[str, str])
        except (OSError, ValueError, msgspec.DecodeError):
            self._hashes = {}

    @staticmethod
    def key(found: os.stat_result) -> str:
        return f"{found.st_ino:x}.{found.st_size:x}.{found.st_mtime_ns:x}.{found.st_ctime_ns:x}"

    def get(self, key: str) -> str | None:
        return self._hashes.get(key)

    def put(self, key: str, sha256: str) -> None:
        self._hashes[key] = sha256
        self._unsaved = True

    def keep_only(self, keys: set[str]) -> None:
        self._hashes = {key: sha256 for key, sha256 in self._hashes.items() if key in keys}

    def save(self) -> None:
        if self._unsaved:
            with suppress(OSError):  # without the cache, the next run is slower and no less right
                self._file.parent.mkdir(parents=True, exist_ok=True)
                write_atomic(self._file, msgspec.json.encode(self._hashes), sync=False)
            self._unsaved = False
