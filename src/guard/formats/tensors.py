"""Where the tensors of a checkpoint lie in its file."""

from dataclasses import replace
from typing import BinaryIO

from guard.formats import zips
from guard.formats.layout import Contents, Tensor, Torn, Unchecked, Window
from guard.formats.others import check_npy
from guard.formats.safetensors import looks_like_safetensors, read_safetensors
from guard.formats.torch_save import LEGACY_MAGIC, is_torch_archive, read_archive, read_legacy

__all__ = ["Tensor", "read_zip", "tensors"]


def tensors(file: BinaryIO) -> list[Tensor]:
    """The tensors of a torch, safetensors or .distcp file; none if it is torn or something else.

    A .distcp file does not hold its tensors' names, so they are numbered. Raises only OSError.
    """
    window = Window(file)
    try:
        head = window.head(32)
        if head.startswith(zips.MAGIC):
            return read_zip(window).tensors
        if LEGACY_MAGIC in head:
            return read_legacy(window).tensors
        return read_safetensors(window).tensors if looks_like_safetensors(head) else []
    except (Torn, Unchecked):
        return []


def read_zip(window: Window) -> Contents:
    """A torch archive, several end to end, or a zip of any other kind."""
    archives = zips.read_archives(window)
    if not all(map(is_torch_archive, archives)):
        everything = [member for members in archives for member in members]
        for member in everything:
            if member.name.endswith(".npy"):
                check_npy(member)
        names = [member.name for member in everything]
        return Contents("zip", has_tensors=any(name.endswith((".npy", ".h5")) for name in names))
    if len(archives) == 1:
        return read_archive(archives[0])
    found = [
        replace(tensor, name=f"{number}.{tensor.name}".rstrip("."))
        for number, members in enumerate(archives)
        for tensor in read_archive(members).tensors
    ]
    return Contents("distcp", found, has_tensors=bool(found))
