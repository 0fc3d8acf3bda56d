"""Predicting from a run's checkpoints where its command saves."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable

from guard.core.paths import without_numbers
from guard.runs.checkpoints import loose_paths
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder

_NUMBER = "([0-9]+)"


class SavePaths:
    """The paths of these checkpoints, with any number where the run's own numbers count up.

    So `seed1/ckpt_100.pt` stands for `seed1/ckpt_200.pt`, but not for `seed2/ckpt_100.pt`.
    """

    def __init__(self, run: RunFolder, checkpoints: Iterable[Checkpoint]) -> None:
        series: dict[str, list[tuple[str, Checkpoint]]] = defaultdict(list)
        for checkpoint in checkpoints:
            for path in loose_paths(checkpoint):
                series[without_numbers(path)].append((run.absolute(path), checkpoint))
        self._patterns = [re.compile(_pattern(saves)) for saves in series.values()]

    def __contains__(self, path: str) -> bool:
        return any(pattern.fullmatch(path) for pattern in self._patterns)


def _pattern(series: list[tuple[str, Checkpoint]]) -> str:
    paths, saves = list(dict(series)), [checkpoint for _, checkpoint in series]
    pieces = [re.split(_NUMBER, path) for path in paths]  # every second piece is a number
    numbers = range(1, len(pieces[0]), 2)
    counting = {i for i in numbers if len({each[i] for each in pieces}) > 1}
    if len(paths) == 1:
        # One path cannot show which number counts: take any in its name, or else its step's.
        in_name = numbers[len(numbers) - len(re.findall(_NUMBER, os.path.basename(paths[0]))) :]
        counts = (saves[0].step, saves[0].epoch)
        counting = set(in_name) or {i for i in numbers[-1:] if int(pieces[0][i]) in counts}
        if len({c.step for c in saves}) > 1:
            counting = set()  # it was saved again under the same name
    return "".join("[0-9]+" if i in counting else re.escape(p) for i, p in enumerate(pieces[0]))
