"""Types, limits and helpers that the readers of all formats share."""

import re
from collections.abc import Iterable, Mapping
from typing import BinaryIO, NamedTuple

from msgspec import Struct

# These limits bound the time and memory spent on one file. A file over any of them is unchecked.
MAX_HEADER_BYTES = 16 * 1024 * 1024  # JSON, or a zip's directory: some 100,000 tensors
MAX_TENSORS = 200_000
MAX_NESTING = 100
MAX_PICKLE_OPCODES = 2_000_000  # a tensor takes about 30

UNREADABLE = "guard cannot read its format"

STEP_KEYS = (
    *("step", "global_step", "iter_num"),
    *("global_steps", "iteration", "num_timesteps", "ss_steps"),  # DeepSpeed, Megatron, SB3, kohya
)
EPOCH_KEYS = ("epoch", "current_epoch", "ss_epoch")
# mmengine and fairseq keep theirs further down. Elsewhere a nested `epoch` may be a setting.
_NESTED_STEPS = (("meta", "iter"), ("optimizer_history", -1, "num_updates"))
_NESTED_EPOCHS = (("meta", "epoch"), ("extra_state", "train_iterator", "epoch"))
_OPTIMIZER_NAME = re.compile(
    r"(?:^|[./])(?:optim|optimizers?|optimizer_states?|exp_avg|momentum_buffer|param_groups)"
    r"(?:$|[./])"
)

# torch's name, safetensors' name, torch's storage class, bytes per element
DTYPES = (
    ("float64", "F64", "DoubleStorage", 8),
    ("float32", "F32", "FloatStorage", 4),
    ("float16", "F16", "HalfStorage", 2),
    ("bfloat16", "BF16", "BFloat16Storage", 2),
    ("float8_e4m3fn", "F8_E4M3", None, 1),
    ("float8_e4m3fnuz", "F8_E4M3FNUZ", None, 1),
    ("float8_e5m2", "F8_E5M2", None, 1),
    ("float8_e5m2fnuz", "F8_E5M2FNUZ", None, 1),
    ("float8_e8m0fnu", "F8_E8M0", None, 1),
    ("complex32", None, None, 4),
    ("complex64", "C64", "ComplexFloatStorage", 8),
    ("complex128", None, "ComplexDoubleStorage", 16),
    ("int64", "I64", "LongStorage", 8),
    ("int32", "I32", "IntStorage", 4),
    ("int16", "I16", "ShortStorage", 2),
    ("int8", "I8", "CharStorage", 1),
    ("uint64", "U64", None, 8),
    ("uint32", "U32", None, 4),
    ("uint16", "U16", None, 2),
    ("uint8", "U8", "ByteStorage", 1),
    ("bool", "BOOL", "BoolStorage", 1),
    ("qint32", None, "QInt32Storage", 4),
    ("qint8", None, "QInt8Storage", 1),
    ("quint8", None, "QUInt8Storage", 1),
)
ITEM_BYTES = {name: size for name, _, _, size in DTYPES}


class Torn(Exception):
    """The file is in a known format, but is truncated or corrupt."""


class Unchecked(Exception):
    """The file may be whole, but is past a limit or uses something that guard cannot read."""


class Tensor(Struct, frozen=True):
    """A view of the storage at `offset` in the file. Tied tensors share a storage.

    Element `(i, j)` is item `storage_offset + i * strides[0] + j * strides[1]` of that storage.
    """

    name: str  # the keys that lead to it, joined with dots
    dtype: str  # as torch names it, such as "bfloat16"
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage_offset: int
    offset: int
    size_bytes: int  # of the whole storage

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES.get(self.dtype, 1)

    @property
    def end_bytes(self) -> int:
        """Where in the storage its last element ends, if it has any."""
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return (self.storage_offset + reach + 1) * self.item_bytes


class Contents(Struct):
    """What a format's `check` found in an intact file."""

    format: str
    tensors: list[Tensor] = []
    step: int | None = None
    has_optimizer: bool = False
    has_tensors: bool = False
    epoch: int | None = None


class SavedObject(Struct):
    """One object that was saved to a file. A .distcp file holds several, other files one."""

    tensors: list[Tensor]
    root: object  # as `pickle.read_pickle` or `json.loads` gives it


class ByteRange:
    """Bytes `start` to `end` of a file. Reading past the end raises Torn."""

    def __init__(self, file: BinaryIO, start: int = 0, end: int | None = None) -> None:
        self.file = file
        self.start = start
        self.end = file.seek(0, 2) if end is None else end

    @property
    def size_bytes(self) -> int:
        return self.end - self.start

    def part(self, offset: int, size_bytes: int) -> "ByteRange":
        if offset < 0 or size_bytes < 0:
            raise Torn("an offset in it points outside the file")
        if (missing := offset + size_bytes - self.size_bytes) > 0:
            raise Torn(f"it ends at least {missing:,} bytes too soon")
        return ByteRange(self.file, self.start + offset, self.start + offset + size_bytes)

    def require(self, size_bytes: int) -> None:
        """Raise Torn if the range is shorter than `size_bytes`."""
        self.part(0, size_bytes)

    def read(self, offset: int, size_bytes: int) -> bytes:
        self.file.seek(self.part(offset, size_bytes).start)
        if size_bytes > MAX_HEADER_BYTES:
            raise Unchecked(f"its header is over the limit of {MAX_HEADER_BYTES >> 20} MiB")
        data = self.file.read(size_bytes)
        if len(data) < size_bytes:
            raise Torn("it shrank while it was read")
        return data

    def head(self, size_bytes: int) -> bytes:
        return self.read(0, min(size_bytes, self.size_bytes))


class Array(NamedTuple):
    """Numbers that can be read from a file. Unlike a Tensor, the store does not look for these."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: ByteRange
    deflated_at: int | None = None  # if `data` is compressed, where they start once it is inflated


def find_step(top: Mapping[object, object]) -> int | None:
    """The training step under one of STEP_KEYS in a checkpoint's top-level mapping."""
    return _first_count([*map(top.get, STEP_KEYS), *(_at(top, path) for path in _NESTED_STEPS)])


def find_epoch(top: Mapping[object, object]) -> int | None:
    """The epoch under one of EPOCH_KEYS, as the trainer counts it. A fraction is none."""
    return _first_count([*map(top.get, EPOCH_KEYS), *(_at(top, path) for path in _NESTED_EPOCHS)])


def _at(value: object, path: tuple[str | int, ...]) -> object:
    for key in path:
        if isinstance(value, list) and isinstance(key, int):
            value = value[key] if value else None
        else:
            value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _first_count(values: Iterable[object]) -> int | None:
    for value in values:
        if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value):
            return int(value)
        if isinstance(value, bool) or not isinstance(value, int | float):
            continue
        if 0 <= value < 2**63 and value % 1 == 0:
            return int(value)
    return None


def names_optimizer(name: str) -> bool:
    """Whether a tensor's dotted name marks it as optimizer state."""
    return _OPTIMIZER_NAME.search(name) is not None


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides, in elements, of a contiguous row-major tensor."""
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * max(shape[axis + 1], 1)
    return tuple(strides)
