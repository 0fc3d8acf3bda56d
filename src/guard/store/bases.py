"""Choosing the earlier file that a new one is stored as a difference from."""

import os
import re
from functools import lru_cache
from typing import Generic, TypeVar

T = TypeVar("T")


class DeltaBases(Generic[T]):
    """Chooses the earlier file to encode a new one against, by the similarity of their paths.

    A poor choice costs time and space, never correctness.
    """

    def __init__(self) -> None:
        self._newest: dict[tuple[str, ...], T] = {}

    def add(self, path: str, version: T) -> None:
        self._newest.update(dict.fromkeys(_similarity_keys(path), version))

    def find(self, path: str) -> T | None:
        return next(
            (self._newest[key] for key in _similarity_keys(path) if key in self._newest), None
        )


@lru_cache(maxsize=256)  # each file is a candidate base for many
def _similarity_keys(path: str) -> list[tuple[str, ...]]:
    """Keys that similar paths share, the closest kind of match first.

    checkpoint-500/model.pt and checkpoint-1000/model.pt share the second.
    """
    folder, name = os.path.split(path)
    any_folder, any_name = (re.sub(r"\d+", "0", part) for part in (folder, name))
    return [
        ("path", path),
        ("numbered folder", any_folder, name),
        ("numbered name", any_folder, any_name),
        ("name", any_name),
        ("suffix", os.path.splitext(name)[1]),
    ]
