"""Which of the files in a run's folder are its record, and so travel with it."""

import os
import re
from collections.abc import Iterator

from guard.remotes.layout import PART_BYTES
from guard.runs.folder import RunFolder

_FOLDERS = ("inputs", "nodes")
_AT_THE_TOP = r"\w[\w.-]*\.(jsonl?|log|log\.1)|SHA256SUMS|\.self-resuming"
_LONGEST_NAME_BYTES = 255


def is_plain(path: str) -> bool:
    """Whether it is a relative path that cannot lead out of the folder that it is put in."""
    return "\0" not in path and all(
        part not in ("", ".", "..") and len(os.fsencode(part)) <= _LONGEST_NAME_BYTES
        for part in path.split("/")
    )


def is_record_file(path: str) -> bool:
    """The manifest travels apart. A branch's copy of its parent's checkpoint stays behind."""
    folder, is_inside, _ = path.partition("/")
    if is_inside:
        return folder in _FOLDERS and is_plain(path) and not path.startswith("inputs/checkpoint/")
    return path != "manifest.json" and bool(re.fullmatch(_AT_THE_TOP, path)) and is_plain(path)


def record_files(run: RunFolder) -> list[str]:
    found = [run.path / name for name in os.listdir(run.path)]
    found += [path for folder in _FOLDERS for path in (run.path / folder).rglob("*")]
    regular = (p for p in found if p.is_file() and not p.is_symlink() and p.suffix != ".tmp")
    return sorted(filter(is_record_file, map(run.recorded, regular)))


def parts_of(run: RunFolder, path: str) -> Iterator[bytes]:
    """The file as long as it is now, however it grows meanwhile."""
    try:
        with run.resolve(path).open("rb") as file:
            size_bytes = os.fstat(file.fileno()).st_size
            for start in range(0, size_bytes, PART_BYTES):
                yield file.read(min(PART_BYTES, size_bytes - start))
    except FileNotFoundError:
        return  # a log that was just rotated
