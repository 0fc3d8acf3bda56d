"""A run's best values, and RUN@best: the trainer's own best.*, or the save after the best value."""

import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from guard.core.errors import GuardError
from guard.metrics import names
from guard.metrics.matching import Matches, match, written_s
from guard.metrics.ranges import best_end, read_ranges
from guard.metrics.ranking import Metric, ranking_metric
from guard.runs.checkpoints import named_path
from guard.runs.good import is_guess, is_healthy, is_own
from guard.runs.pick import abandoned, name_pattern, rank
from guard.runs.records import Attempt, Checkpoint, Manifest, Metrics
from guard.runs.run import RunFolder

_FOLDER_WORDS = {"best", "model", "checkpoint", "ckpt"}
_ADVICE = "pick a step, or last"


class Best(NamedTuple):
    """The best checkpoint by the records, which may be torn or gone, and the reason."""

    checkpoint: Checkpoint
    why: str  # as in "it followed the lowest val_loss, 0.3 at epoch 2"
    copies: list[Checkpoint]  # the whole ones that hold the same model, the most fitting first


def best_values(run: RunFolder, manifest: Manifest) -> Metrics:
    """Each loss's and score's best finite value, among those that no resume has superseded."""
    ranges = read_ranges(run, manifest.metrics).items()
    return {name: best_end(name, values) for name, values in ranges if names.has_direction(name)}


def find_best(
    run: RunFolder, checkpoints: Sequence[Checkpoint], attempts: Sequence[Attempt]
) -> Best:
    """`checkpoints` are all of the run's. Raises GuardError if nothing shows which is best."""
    saves = _models(checkpoints)
    named = [save for save in saves if _is_named_best(save) and is_healthy(save)]
    # With several, such as a top three or one for each metric, the newest need not be the best.
    if len({named_path(save) for save in named if save.present}) > 1 or not named:
        try:
            save, why = _by_metric(run, saves, abandoned(checkpoints, attempts))
            return Best(save, why, _copies(save, saves, checkpoints, attempts))
        except GuardError:
            if not named:
                raise
    copies = _copies(named[-1], saves, checkpoints, attempts)
    copies.sort(key=lambda copy: copy is not named[-1])
    return Best(named[-1], "the trainer saved it as its best", copies)


def _models(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """The run's saves of a model, in the order written. An unread one may be such a save."""
    own = [c for c in checkpoints if is_own(c)]
    if any(c.role != "artifact" for c in own):
        own = [c for c in own if c.role != "artifact" or c.state in ("torn", "missed")]
    if any(c.role != "artifact" and not is_guess(c) for c in own):
        series = {name_pattern(c) for c in own if not is_guess(c)}
        own = [c for c in own if name_pattern(c) in series]
    return sorted(own, key=lambda c: (c.attempt, written_s(c), c.number))


def _is_named_best(checkpoint: Checkpoint) -> bool:
    """Whether it is like best.pt, model_best.pth.tar, checkpoint-best or best_model/model.pt."""
    folder, name = os.path.split(named_path(checkpoint))
    words, folder_words = set(names.words(name)), set(names.words(os.path.basename(folder)))
    is_best = "best" in words or ("best" in folder_words and folder_words <= _FOLDER_WORDS)
    return is_best and words.isdisjoint({"last", "latest"})


def _by_metric(
    run: RunFolder, saves: list[Checkpoint], left_behind: set[int]
) -> tuple[Checkpoint, str]:
    # One value, such as a final test's, says nothing of which of several saves is better.
    metric = ranking_metric(run, min_values=min(len(saves), 2))
    if metric is None:
        raise GuardError(
            f"{run.id} logged no loss or score to compare its saves by, so none is best; {_ADVICE}"
        )
    matches = [
        (value, save)
        for value, save in _matches(run, metric, saves)
        if math.isfinite(value.value) and is_healthy(save) and save.number not in left_behind
    ]
    if not matches:
        raise GuardError(f"no checkpoint of {run.id} has a finite {metric.name}; {_ADVICE}")
    value, save = min(matches, key=lambda pair: metric.badness(pair[0]))  # the first, in a tie
    return save, f"it followed {metric.phrase(value)}"


def _matches(run: RunFolder, metric: Metric, saves: list[Checkpoint]) -> Matches:
    matches: Matches = []
    for attempt in sorted({save.attempt for save in saves}):
        values = [value for value in metric.values if value.attempt == attempt]
        found = match(values, [save for save in saves if save.attempt == attempt])
        if found is None:
            raise GuardError(
                f"nothing shows which save of {run.id} followed which {metric.name}; {_ADVICE}"
            )
        matches += found
    if names.is_loss(metric.name) and not names.is_held_out(metric.name):
        # A training loss varies from batch to batch, so only the last before each save counts.
        return list({save.number: (value, save) for value, save in matches}.values())
    return matches


def _copies(
    save: Checkpoint,
    saves: list[Checkpoint],
    checkpoints: Sequence[Checkpoint],
    attempts: Sequence[Attempt],
) -> list[Checkpoint]:
    """The save, those with its bytes, and those saved next to it at its step under other names."""
    same = {c.number for c in saves if c is save or (save.sha256 and c.sha256 == save.sha256)}
    position, index = (save.attempt, save.step, save.epoch), saves.index(save)
    if save.step is not None or save.epoch is not None:
        for side in (saves[index + 1 :], saves[:index][::-1]):
            patterns = {name_pattern(save)}
            for other in side:
                is_apart = (other.attempt, other.step, other.epoch) != position
                if is_apart or name_pattern(other) in patterns:
                    break
                patterns.add(name_pattern(other))
                same.add(other.number)
    return rank(checkpoints, attempts, "last", lambda c: c.number in same)
