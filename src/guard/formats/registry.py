"""The table of checkpoint formats, and detection of a file's format."""

from collections.abc import Callable, Collection

from msgspec import Struct

from guard.formats import hdf5, json, pickle, safetensors, torch_save, zip
from guard.formats.base import ByteRange, Contents, SavedObject

HEAD_BYTES = 32  # how much of a file's start a `has_magic` function is given

_TORCH_SUFFIXES = {".pt", ".pth", ".ckpt"}
_PICKLE_SUFFIXES = _TORCH_SUFFIXES | {".pkl", ".pickle"}

# A file with one of these suffixes starts with a magic number, so it is torn if it starts with
# zeros or ends inside one of MAGICS.
SUFFIXES_WITH_MAGIC = _PICKLE_SUFFIXES | {".npz", ".keras", ".h5", ".hdf5", ".onnx", ".gguf"}
MAGICS = (zip.MAGIC, b"\x80\x02" + torch_save.LEGACY_MAGIC, hdf5.MAGIC)


class FileFormat(Struct, frozen=True):
    """How to recognise and read one format. A file must match both `has_magic` and `suffixes`."""

    name: str
    # Validates the file's structure without reading tensor data. Raises Torn or Unchecked.
    check: Callable[[ByteRange], Contents]
    # Reads the tensors' positions and all other values, for comparing two files.
    load: Callable[[ByteRange], list[SavedObject]] | None = None
    has_magic: Callable[[bytes], bool] = lambda head: True
    suffixes: Collection[str] | None = None  # None for any suffix


JSON = FileFormat("json", json.check, json.load, suffixes={".json"})
PICKLE = FileFormat("pickle", pickle.check, pickle.load, pickle.has_magic, _PICKLE_SUFFIXES)

# The first match wins. Rows that go by content come before those that trust a suffix.
FORMATS = (
    FileFormat("safetensors", safetensors.check, safetensors.load, safetensors.has_magic),
    FileFormat(
        "torch-zip", torch_save.check_zip, torch_save.load_zip, zip.has_magic, _TORCH_SUFFIXES
    ),
    FileFormat("zip", torch_save.check_zip, torch_save.load_zip, zip.has_magic),
    FileFormat(
        "torch-legacy", torch_save.check_legacy, torch_save.load_legacy, torch_save.has_legacy_magic
    ),
    FileFormat("hdf5", hdf5.check, has_magic=hdf5.has_magic),
    FileFormat("safetensors", safetensors.check, safetensors.load, suffixes={".safetensors"}),
    JSON,
    PICKLE,
)


def detect_format(head: bytes, suffix: str = "") -> FileFormat | None:
    """The format of a file that starts with `head` and has this lower-case suffix, if known."""
    for format in FORMATS:
        if format.has_magic(head) and (format.suffixes is None or suffix in format.suffixes):
            return format
    return None
