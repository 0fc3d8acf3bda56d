"""A checkpoint's step and epoch, from its name and its contents.

The best evidence is a label in the name (`step=400`), then the contents, then a bare number.
"""

import os
import re
from typing import NamedTuple

from guard.checkpoints import names

# A number after one of these words is a setting, as in max_steps=1000.
_SETTING = re.compile(r"(?<![a-z])(?:max|total|num|n|warmup|accum)[-_]?(?:step|iter|epoch)s?.?\d+")
_STEP_WORD = r"(?:global_?|time)?step|iter|iteration|update"
_NUMBER = r"(?P<digits>\d{1,15})(?P<thousands>k(?![a-z]))?(?!\d)"
_LABELS = (
    # Composer writes ep3-ba400. In epochs10, the number is how many there are to be.
    re.compile(rf"(?<![a-z])(?P<word>(?:{_STEP_WORD})s?|ba|epoch|ep)[-_=]?{_NUMBER}"),
    re.compile(rf"(?<![a-z\d])(?<!\d\.){_NUMBER}[-_]?(?P<word>{_STEP_WORD}|epoch|ep)(?:s_|s?\b)"),
)
_LABEL_ALONE = re.compile(r"(?:(?:global_?)?step|iter|epoch)[-_=]?\d+")
_COUNTED = re.compile(r"(?:checkpoint|ckpt|chkpt|model)[-_]?(\d{1,18})(?:[-_.](?!of-)[a-z].*)?")
_RANK = re.compile(rf"[-_.]?{names.RANK.pattern}")
_DATE_OR_TIME = re.compile(r"20\d\d[01]\d[0-3]\d(?:\d{4}|\d{6})?|1[5-9]\d{8}")
_FAIRSEQ = re.compile(r"checkpoint_(\d{1,4})_(\d{1,18})\.pt")
# Keras's ModelCheckpoint puts the epoch in a name, and perhaps a loss: weights.03-0.45.h5.
_KERAS = re.compile(r"[a-z_]+[-_.](\d{1,5})(?:[-_][\w=.-]*)?(?:\.weights)?\.(?:keras|h5)")


class Position(NamedTuple):
    """How far training had come at a save."""

    step: int | None = None
    epoch: int | None = None

    def completed_by(self, other: "Position") -> "Position":
        """This position, with what it does not know taken from `other`."""
        return Position(
            other.step if self.step is None else self.step,
            other.epoch if self.epoch is None else self.epoch,
        )


def labelled(name: str) -> Position:
    """What a name states outright, as `epoch=3-step=400.ckpt` and `ppo_400_steps.zip` do."""
    name = _SETTING.sub("", name.lower())
    if match := _FAIRSEQ.fullmatch(name):
        return Position(int(match[2]), int(match[1]))
    found = Position()
    for label in _LABELS:
        for match in label.finditer(name):
            number = int(match["digits"]) * (1000 if match["thousands"] else 1)
            is_epoch = match["word"].startswith("ep")
            found = found.completed_by(Position(epoch=number) if is_epoch else Position(number))
        name = label.sub("", name)
    if found == Position() and (match := _KERAS.fullmatch(name)):
        return Position(epoch=int(match[1]))
    return found


def bare_number(name: str) -> int | None:
    """The number in `ckpt_400.pt` or `400/`, which has no label to say what it counts."""
    name = _RANK.sub("", name.lower()).lstrip("-_")
    match = _COUNTED.fullmatch(name) or re.fullmatch(r"(\d{1,18})", name)
    return int(match[1]) if match and not _DATE_OR_TIME.fullmatch(match[1]) else None


def position_of(
    path: str, contents: Position, number: int | None, *, number_first: bool = False
) -> Position:
    """The position of the checkpoint at `path`, whose name has the bare `number`.

    That is taken for the step unless it is too low for the epoch, or the contents state one. With
    `number_first` it wins over the contents, as a folder's files may count other things.
    """
    folder, name = os.path.split(path)
    label = labelled(name)
    found = label.completed_by(contents)
    if _LABEL_ALONE.fullmatch(parent := os.path.basename(folder).lower()):
        found = found.completed_by(labelled(parent))
    elif number is None and names.is_checkpoint_folder(parent):
        number = bare_number(parent)
    # Trainers often count epochs from 1 in names, and from 0 inside. A lower number is no step.
    is_too_low = number is not None and found.epoch is not None and number <= found.epoch + 1
    if number is None or is_too_low or label.step is not None:
        return found
    return found._replace(step=number) if number_first or found.step is None else found


def position_by_name(path: str, contents: Position | None = None) -> Position:
    """As `position_of`, with the bare number of the path's own name."""
    return position_of(path, contents or Position(), bare_number(os.path.basename(path)))
