"""Telling a stream of independent files, such as a data set's shards, from the parts of a save.

A save has few files, unless their names say that they are a model's. So many recent files of one
type in one folder, with no such word in their names or the folder's, are a *stream*.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from guard.checkpoints.names import RANK, final_name, is_checkpoint_folder, matches

_MOST_UNNAMED_PARTS = 8

_NUMBER = re.compile(
    r"(?P<part>(?:rank|shard|part|layer|expert|chunk)[-_]?\d+|\d+-of-|__\d+_\d+\.distcp)|\d+"
)
_OF_A_MODEL = re.compile(
    r"model|weights|ckpt|chkpt|checkpoint|snapshot|optim|sched|layer|expert|\.distcp"
    r"|(?<![a-z])(?:last|latest|best|ema|step|epoch|iter)(?![a-z])"
)
_HASH_OR_NUMBER = re.compile(r"/[0-9a-f-]{2,}(?=/|$)|\d+")

_Place = tuple[str, str]  # a folder, less its hashes and numbers, and a suffix


class Streams:
    """The streams among the files that it has been told of. Those that fit `patterns` are none."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._places: dict[str, _Place | None] = {}  # by path
        self._kinds: defaultdict[_Place, set[str]] = defaultdict(set)
        self.count = 0

    def add(self, path: str) -> None:
        """Note a file that was written lately. Those of several ranks or steps count as one."""
        if path in self._places:
            return
        place = self._places[path] = None if matches(path, self._patterns) else _place_of(path)
        if place and path not in self:
            folder, name = os.path.split(path)
            self._kinds[place].add(RANK.sub("", kind_of(f"{folder}/{final_name(name)}")))
            self.count += path in self

    def __contains__(self, path: str) -> bool:
        place = self._places.get(path)
        return place is not None and len(self._kinds[place]) > _MOST_UNNAMED_PARTS


def kind_of(path: str) -> str:
    """What the file shares with its like in the next save: its path, less all but part numbers."""
    folder, name = os.path.split(path)
    numbered, kept = (folder, name) if _is_in_checkpoint(folder) else (path, "")
    return _NUMBER.sub(lambda number: number["part"] or "", numbered) + kept


def _place_of(path: str) -> _Place | None:
    """None for a file that is named as a model's."""
    folder, name = os.path.split(path)
    if _is_in_checkpoint(folder) or _OF_A_MODEL.search(
        f"{os.path.basename(folder)}/{name}".lower()
    ):
        return None
    return _HASH_OR_NUMBER.sub("", folder), os.path.splitext(final_name(name))[1]


def _is_in_checkpoint(folder: str) -> bool:
    return any(map(is_checkpoint_folder, folder.split("/")[-2:]))
