"""What a path's name says: whether it is a checkpoint, a draft of one, and of which step.

A *draft* is a save under a temporary name, such as ckpt.pt.tmp, to be renamed when it is complete.
The keeper imports this module, so it stays light.
"""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

SUFFIXES = (
    *(".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".distcp"),
    *(".keras", ".h5", ".npz", ".onnx", ".gguf"),
    ".pth.tar",  # torch.save's format, under the name that PyTorch's ImageNet example gives it
)

# What savers add to a name until the save is done: ckpt.pt.tmp, ckpt.tmp.pt, tmp-checkpoint-5.
_DRAFT = re.compile(
    r"^(?:\.|te?mp[-_.])+"
    r"|(?:\.orbax-checkpoint-tmp|[-_.](?:te?mp|part|partial|incomplete))(?:[-_.]?\d[\w-]*)?"
    r"(?=$|\.\w+$)"
    r"|~$"
)
_FOLDER = re.compile(
    r"(?:(?:checkpoint|ckpt|chkpt|global[-_]?step)[-_=]?|(?:step|iter|iteration|epoch)[-_=])\d+"
    r"(?:[-_](?:step|iter|epoch)[-_=]?\d+)?(?:\.ckpt)?"
    r"|checkpoint[-_](?:best|last|final)|.+\.ckpt"
)
_STEP = re.compile(r"(?<![a-z])(?:global_?)?(?:step|iter|iteration|update)s?[-_=]?(\d{1,18})(?!\d)")
_COUNTED = re.compile(r"(?:checkpoint|ckpt|chkpt|model)[-_]?(\d{1,18})(?:[-_.](?!of-)[a-z].*)?")


def matches(path: str, globs: Sequence[str]) -> bool:
    """Whether a glob fits the end of `path`: `*.pt` its name, `out/*.pt` its last two parts."""
    parts = path.split("/")
    for glob in globs:
        glob = os.path.normpath(glob)
        if "**" in glob:
            glob = glob.replace("**/", "*")
            if fnmatchcase(path, glob if glob.startswith("/") else f"*/{glob}"):
                return True
        elif fnmatchcase("/".join(parts[-glob.count("/") - 1 :]), glob):
            return True
    return False


def is_checkpoint_file(path: str, patterns: Sequence[str]) -> bool:
    return path.lower().endswith(SUFFIXES) or (bool(patterns) and matches(path, patterns))


def is_checkpoint_folder(name: str) -> bool:
    return _FOLDER.fullmatch(name.lower()) is not None


def final_name(name: str) -> str:
    """The name that a draft will have once it is complete. Any other name is returned as it is."""
    return _DRAFT.sub("", name)


def is_part_of_a_save(path: str, patterns: Sequence[str]) -> bool:
    """Whether `path` is a checkpoint, a draft of one, or a file in a checkpoint's folder."""
    folder, name = os.path.split(path)
    return (
        is_checkpoint_file(path, patterns)
        or is_checkpoint_file(f"{folder}/{final_name(name)}", patterns)
        or ".orbax-checkpoint-tmp" in folder
        or any(is_checkpoint_folder(final_name(part)) for part in folder.split("/")[-2:])
    )


def labelled_step(name: str) -> int | None:
    """The step that a name states outright, as `epoch=3-step=400.ckpt` does."""
    found = _STEP.search(name.lower())
    return int(found[1]) if found else None


def counted_step(name: str) -> int | None:
    """The number in `ckpt_400.pt`, which is a step unless the contents say otherwise."""
    found = _COUNTED.fullmatch(name.lower())
    return int(found[1]) if found else None
