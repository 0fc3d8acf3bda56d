"""What a path's name says: whether it is a checkpoint, or a draft of one.

A *draft* is a save under a temporary name, such as ckpt.pt.tmp, to be renamed when it is complete.
The keeper imports this module, so it stays light.
"""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from guard.core.descriptors import opened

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

# A rank in a name in lower case: rank1, mp_rank_00. A LoRA's rank is a size, and so is none.
RANK = re.compile(r"(?<![a-z])(?<!lora[-_])(?:(?:mp|tp|pp|dp|local|global)[-_]?)?rank[-_=]?\d+")
# Besides tensor files, these are parts of a save. Results and pictures come and go.
STATE_FILE = re.compile(r"(?:\.pkl|\.metadata|(?:state|meta|config)[^/]*\.json)$")

SETTINGS_FILE = "training_args.bin"  # Hugging Face's pickled arguments, which hold no state
# A zip's first entry has its name at byte 30, after that name's length at 26.
_STABLE_BASELINES_HEAD = re.compile(rb"PK\x03\x04.{22}\x04\x00..data", re.DOTALL)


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
    """Whether the name is a checkpoint's. A zip may be anything, so its first bytes are read."""
    if patterns and matches(path, patterns):
        return True
    if path.endswith(".zip"):
        return path.endswith("_steps.zip") or _is_stable_baselines_zip(path)
    return path.lower().endswith(SUFFIXES) and os.path.basename(path) != SETTINGS_FILE


def _is_stable_baselines_zip(path: str) -> bool:
    try:
        with opened(path, os.O_RDONLY | os.O_NONBLOCK) as descriptor:  # it may be a FIFO
            return _STABLE_BASELINES_HEAD.match(os.pread(descriptor, 34, 0)) is not None
    except OSError:
        return False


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
