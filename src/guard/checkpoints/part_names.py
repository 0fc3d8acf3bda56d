"""Whether two files' names are those of parts of one save, as model.pt and optimizer.pt are.

A name is split into its *part*, which says what it holds (`optimizer`, `G`, `rank1`), and its
*label*, which is all else and says which save it is (`100`, `best`, `resnet`). The name of a file
in a rank's own folder begins with that folder: `rank1/ckpt.pt`.
"""

import os
import re
from typing import NamedTuple

from guard.checkpoints.names import RANK, is_checkpoint_folder

# The number in each of these counts ranks or shards, and so is the same in every save.
_PIECE = re.compile(rf"{RANK.pattern}|(?:rng_state|random_states)[-_]\d+|\d+-of-\d+")
# As _PIECE, but data is named so too.
_DEVICE = re.compile(r"(?<![a-z])(?:shard|part|gpu|worker|proc|process|node)[-_=]?\d+")
_RANK_FOLDER = re.compile(
    rf"(?!lora)(?:[a-z]+[-_])?(?:(rank)[-_=]?\d+|{_DEVICE.pattern})", re.IGNORECASE
)
# The number in ckpt_1.pt, ckpt_r1.pt or ckpt_400_1.pt may be a rank, or may count the saves.
_PERHAPS_RANK = re.compile(
    r"((?:.*(?:(?<![a-z])r|ckpt|checkpoint|state|model|shard|part|\d[-_]))[-_.]?)"
    r"(\d{1,4})(\.[a-z.]+)"
)
_OF_TRAINING = re.compile(r"model|ckpt|checkpoint|optim|state|weights")
_OPTIMIZER = re.compile(r"(?<![a-z])(?:optimi[sz]er|optim|opt(?!-\d)|adamw?)[sgd]?(?![a-z])")
# Any of these is the model, so model.pt and weights.pt are two saves, and not two parts.
_MODEL = re.compile(
    r"(?<![a-z])(?:(?:model|net|network)(?:[-_]?states?)?|weights|params)(?![a-z])|state_?dict"
)
_STATE = re.compile(
    r"(?<![a-z])(?:(?:lr_?)?sched(?:uler)?|(?:grad_?)?scaler|rng|random|sampler|(?:data)?loader"
    r"|(?:(?:train|trainer|training|extra)[-_]?)?states?|trainer|meta|replay|buffer)(?![a-z])"
)
_NETWORK = re.compile(
    r"(?<![a-z])(?:(?:net)?[gd](?:_[ab])?|gen|generator|disc?|discriminator|ema|actor|policy|value"
    r"|(?:critic|qf?)_?[12](?!\d)|critic|target|enc|encoder|dec|decoder|student|teacher|backbone"
    r"|head|classifier|projector|unet|vae)(?![a-z])"
)


class PartName(NamedTuple):
    part: frozenset[str]
    label: frozenset[str]
    is_state: bool  # it holds what only a resume needs, such as the optimizer
    is_optimizer: bool
    is_piece: bool  # it is one rank's, or one numbered shard


def split(path: str) -> tuple[str, str]:
    """The folder that all the files of a save are under, and this one's name from there.

    A rank's folder holds the file, or a save folder. One that is named as a rank may also hold the
    file's folder, whatever its name; /mnt/gpu1/project/ is just a place.
    """
    parts = path.split("/")
    for index in reversed(range(1, len(parts) - 1)):
        depth = len(parts) - 1 - index
        if (match := _RANK_FOLDER.fullmatch(parts[index])) and (
            depth <= (2 if match[1] else 1) or is_checkpoint_folder(parts[index + 1])
        ):
            return "/".join(parts[:index]), "/".join(parts[index:])
    return os.path.split(path)


def folder_number(name: str) -> int | None:
    """The number of the folder like rank1/ or gpu1/ that a name begins with, if it does."""
    top = name.partition("/")[0]
    return int(re.findall(r"\d+", top)[0]) if _RANK_FOLDER.fullmatch(top) else None


def is_one_ranks(folder: str, world_size: int | None) -> bool:
    """Whether a folder like rank1/ or gpu1/ is a rank's, and not a sweep's trial or just a place.

    Its number must be a rank's, and those numbered 0 and 1 must be there; rank0/ may be alone.
    Unless it is named as a rank, the job must be known to have several.
    """
    above, name = os.path.split(folder)
    if (number := folder_number(name)) is None:
        return False
    is_named = RANK.search(name.lower()) is not None
    if not (number < world_size if world_size else is_named):
        return False
    stem = name.rstrip("0123456789")
    return all(
        any(os.path.isdir(f"{above}/{stem}{first:0{w}}") for w in (1, len(name) - len(stem)))
        for first in ((0,) if is_named and number == 0 else (0, 1))
    )


def save_folder(name: str) -> str | None:
    """The `step_5` of a name like rank1/step_5/model.pt."""
    parts = name.split("/")
    return parts[1] if len(parts) > 2 and is_checkpoint_folder(parts[1]) else None


def parse(name: str) -> PartName:
    rest = name.lower().removesuffix(".tar").rpartition(".")[0]
    found: dict[re.Pattern[str], list[str]] = {}
    devices = [_DEVICE] if "/" in rest or _OF_TRAINING.search(rest) else []
    for pattern in (_PIECE, *devices, _OPTIMIZER, _MODEL, _STATE, _NETWORK):
        found[pattern] = pattern.findall(rest)
        rest = pattern.sub(" ", rest)
    del found[_MODEL]
    part, label = frozenset(word for words in found.values() for word in words), _words(rest)
    if folder := save_folder(name):  # which alone says what save it is: every file in it is a part
        part, label = part | (label - _words(folder)) | {shape(name)}, _words(folder)
    return PartName(
        part=part,
        label=label,
        is_state=bool(found[_OPTIMIZER] or found[_STATE]),
        is_optimizer=bool(found[_OPTIMIZER]),
        is_piece=bool(found[_PIECE] or found.get(_DEVICE)),
    )


def _words(text: str) -> frozenset[str]:
    return frozenset(word.lstrip("0") or "0" for word in re.findall(r"[^\W\d_]+|\d+", text))


def are_siblings(one: PartName, other: PartName) -> bool:
    """Whether they are different parts with one label.

    State may leave out some of the label, as optimizer.pt does beside resnet_100.pt. The best
    model is saved at times of its own, though.
    """
    if one.part == other.part:
        return False
    return one.label == other.label or any(
        state.is_state and state.label < model.label and "best" not in model.label - state.label
        for state, model in ((one, other), (other, one))
    )


def possible_rank(name: str) -> tuple[str, int] | None:
    """The name without a number that may be a rank though nothing says so, and that number."""
    match = _PERHAPS_RANK.fullmatch(name.lower())
    return (match[1] + match[3], int(match[2])) if match else None


def shape(name: str) -> str:
    """What a name has in common with the same file's in other saves: `rank1_#.pt`."""
    kept = f"{_PIECE.pattern}|{_DEVICE.pattern}|{_NETWORK.pattern}"
    return re.sub(rf"({kept})|\d+", lambda match: match[1] or "#", name, flags=re.IGNORECASE)
