"""The two formats of `torch.save`: a zip of a pickle and its storages, and the legacy stream."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from guard.formats import npz, stable_baselines
from guard.formats.base import (
    DTYPES,
    ITEM_BYTES,
    MAX_NESTING,
    MAX_PICKLE_OPCODES,
    MAX_TENSORS,
    UNREADABLE,
    ByteRange,
    Contents,
    SavedObject,
    Tensor,
    Torn,
    Unchecked,
    find_epoch,
    find_step,
    names_optimizer,
)
from guard.formats.pickle import Global, Instance, Persistent, Pickle, as_mapping, read_pickle
from guard.formats.zip import ZipMember, read_archives

LEGACY_MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

_STORAGE_DTYPES = {storage: name for name, _, storage, _ in DTYPES if storage}
_REBUILDERS = {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor"}
_MODULE_INTERNALS = {"_modules", "_parameters", "_buffers"}  # not part of a tensor's name
_MAX_NAME_CHARACTERS = 300
_MAX_DIMENSIONS = 64


class _Storage(Struct):
    key: str
    dtype: str
    size_bytes: int


def check_zip(source: ByteRange) -> Contents:
    """Check a torch archive, several end to end (a .distcp file), or a zip of any other kind."""
    archives = read_archives(source)
    if len(archives) == 1 and stable_baselines.is_model(archives[0]):
        return stable_baselines.check_members(archives[0], check_torch_archive)
    if not all(map(_is_torch_archive, archives)):
        return npz.check_members([member for members in archives for member in members])
    if len(archives) == 1:
        return _check_archive(archives[0])
    found = [
        replace(tensor, name=f"{number}.{tensor.name}".rstrip("."))
        for number, members in enumerate(archives)
        for tensor in _check_archive(members).tensors
    ]
    return Contents("distcp", found, has_tensors=bool(found))


def check_torch_archive(source: ByteRange) -> Contents:
    """Check one archive of `torch.save` that lies inside another file."""
    if has_legacy_magic(source.head(32)):
        return check_legacy(source)
    archives = read_archives(source)
    return _check_archive(archives[0] if archives else [])


def load_zip(source: ByteRange) -> list[SavedObject]:
    saved = []
    for members in read_archives(source):
        if not _is_torch_archive(members):
            raise Unchecked(UNREADABLE)
        tensors, main = _check_archive(members).tensors, find_pickle(members)
        assert main, "_check_archive has found it"
        root = read_pickle(main.data, digests=True).root
        saved.append(SavedObject([*tensors, *_unnamed_storages(members, tensors)], root))
    return saved


def find_pickle(members: list[ZipMember]) -> ZipMember | None:
    """The archive's `NAME/data.pkl`, if torch wrote it."""
    return next((m for m in members if m.name.partition("/")[2] == "data.pkl"), None)


def _is_torch_archive(members: list[ZipMember]) -> bool:
    """Whether torch wrote it, even if the save failed and left a valid zip with no pickle."""
    inner = {member.name.partition("/")[2] for member in members}
    return "data.pkl" in inner or inner <= {"version", "byteorder", ".data/serialization_id"}


def _check_archive(members: list[ZipMember]) -> Contents:
    main = find_pickle(members)
    if main is None:
        raise Torn("it has no data.pkl")
    prefix = main.name.removesuffix(".pkl") + "/"
    stored = {m.name.removeprefix(prefix): m for m in members if m.name.startswith(prefix)}
    if main.compressed or any(member.compressed for member in stored.values()):
        raise Unchecked("it was compressed after torch saved it")
    pickle = read_pickle(main.data)
    for storage in _storages(pickle).values():
        if storage.key not in stored:
            raise Torn(f"storage {storage.key[:40]} is missing from it")
        if stored[storage.key].data.size_bytes < storage.size_bytes:
            raise Torn(f"storage {storage.key[:40]} is too short")
    if not any(member.name.endswith("/version") for member in members):
        raise Torn("it has no version record")
    return _contents("torch-zip", pickle, {key: member.data for key, member in stored.items()})


def _unnamed_storages(members: list[ZipMember], tensors: list[Tensor]) -> Iterator[Tensor]:
    """Storages that no named tensor views, such as the scales of one quantized by channel."""
    named = {tensor.offset for tensor in tensors}
    for member in members:
        name, data = member.name.partition("/")[2], member.data
        if name.startswith(("data/", "constants/")) and data.start not in named:
            yield Tensor(name, "uint8", (data.size_bytes,), (1,), 0, data.start, data.size_bytes)


def has_legacy_magic(head: bytes) -> bool:
    return LEGACY_MAGIC in head


def check_legacy(source: ByteRange) -> Contents:
    """Check the format from before torch 1.6: five pickles, then the storages."""
    pickles, at = [], 0
    for _ in ("magic", "protocol", "system", "object", "storage keys"):
        pickles.append(read_pickle(source.part(at, source.size_bytes - at)))
        at += pickles[-1].size_bytes
    storages, keys = _storages(pickles[3]), pickles[4].root
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise Torn("its list of storages is damaged")
    if sorted(keys) != sorted(storages):
        raise Torn("its list of storages does not match its tensors")
    storage_ranges = {}
    for storage in map(storages.__getitem__, keys):
        count = int.from_bytes(source.read(at, 8), "little")
        if count * ITEM_BYTES[storage.dtype] != storage.size_bytes:
            raise Torn(f"storage {storage.key[:40]} has the wrong size")
        storage_ranges[storage.key] = source.part(at + 8, storage.size_bytes)
        at += 8 + storage.size_bytes
    if at < source.size_bytes:
        raise Unchecked(f"{source.size_bytes - at:,} bytes follow what torch saved")
    return _contents("torch-legacy", pickles[3], storage_ranges)


def load_legacy(source: ByteRange) -> list[SavedObject]:
    tensors = check_legacy(source).tensors
    for _ in ("magic", "protocol", "system"):
        source = ByteRange(source.file, source.start + read_pickle(source).size_bytes)
    return [SavedObject(tensors, read_pickle(source, digests=True).root)]


def _storages(pickle: Pickle) -> dict[str, _Storage]:
    return {s.key: s for reference in pickle.references if (s := _storage(reference))}


def _storage(reference: object) -> _Storage | None:
    match reference:
        case Persistent(("storage", Global(name=kind), str(key), _, int(count), *_)) if count >= 0:
            dtype = _STORAGE_DTYPES.get(kind, "uint8")  # UntypedStorage counts bytes
            return _Storage(key, dtype, count * ITEM_BYTES[dtype])
        case Persistent(("storage", *_)):
            raise Torn("its pickle names a storage that is not one")
    return None


def _contents(format: str, pickle: Pickle, storage_ranges: dict[str, ByteRange]) -> Contents:
    top = as_mapping(pickle.root)
    contents = Contents(format, step=find_step(top), epoch=find_epoch(top))
    for name, value in _walk(pickle.root):
        if tensor := _tensor(name, value, storage_ranges):
            contents.tensors.append(tensor)
            if len(contents.tensors) > MAX_TENSORS:
                raise Unchecked(f"it is over the limit of {MAX_TENSORS:,} tensors")
        if "param_groups" in as_mapping(value) or (tensor and names_optimizer(name)):
            contents.has_optimizer = True
    contents.has_tensors = bool(contents.tensors)
    return contents


def _tensor(name: str, value: object, storage_ranges: dict[str, ByteRange]) -> Tensor | None:
    """`value` as a tensor, if it is a tensor or a bare storage."""
    args = _tensor_args(value)
    storage = _storage(args[0] if args else value)
    if storage is None:
        return None
    count = storage.size_bytes // ITEM_BYTES[storage.dtype]
    place = storage_ranges[storage.key]
    whole = Tensor(name, storage.dtype, (count,), (1,), 0, place.start, place.size_bytes)
    match args:
        case None:
            return whole
        case (_, int(offset), shape, strides, *rest):
            view = replace(
                whole, shape=_sizes(shape), strides=_sizes(strides), storage_offset=offset
            )
            if len(rest) > 2 and isinstance(rest[2], Global):  # dtypes newer than typed storages
                view = replace(view, dtype=rest[2].name)
            if len(view.shape) == len(view.strides) and _fits_storage(view):
                return view
    raise Torn("one of its tensors does not fit its storage")


def _fits_storage(tensor: Tensor) -> bool:
    packed = tensor.dtype == "uint8"  # may be a quantized type with several values per byte
    return tensor.storage_offset >= 0 and (
        packed or 0 in tensor.shape or tensor.end_bytes <= tensor.size_bytes
    )


def _sizes(value: object) -> tuple[int, ...]:
    """`value` as a validated shape or strides."""
    if (
        isinstance(value, tuple)
        and len(value) <= _MAX_DIMENSIONS
        and all(isinstance(n, int) and 0 <= n < 2**63 for n in value)
    ):
        return value
    raise Torn("one of its tensors has no valid shape")


def _tensor_args(value: object) -> tuple[object, ...] | None:
    """The arguments of torch's rebuild function, if `value` is a pickled tensor."""
    match value:
        case Instance(Global(name="_rebuild_from_type_v2"), (maker, _, args, *_)):
            value = Instance(maker, args)  # a subclass of Tensor
    match value:
        case Instance(Global(name=name), tuple(args)) if name in _REBUILDERS and args:
            return args
    return None


def _walk(root: object) -> Iterator[tuple[str, object]]:
    """Each object that can hold a tensor, with its dotted name. Shared ones are entered once."""
    seen: set[int] = set()
    path = [iter([("", root)])]
    for _ in range(2 * MAX_PICKLE_OPCODES):
        while (entry := next(path[-1], None)) is None:
            path.pop()
            if not path:
                return
        name, value = entry
        if not isinstance(value, dict | list | tuple | Instance | Persistent):
            continue
        yield entry
        if id(value) not in seen and not _tensor_args(value):
            seen.add(id(value))
            path.append(_children(name, value))
            if len(path) > 2 * MAX_NESTING:  # an object is two levels: itself and its attributes
                break
    raise Unchecked(f"it is nested past the limit of {MAX_NESTING} objects")


def _children(name: str, value: object) -> Iterator[tuple[str, object]]:
    entries: Iterable[tuple[object, object]] = ()
    if isinstance(value, Instance):
        yield name, value.items
        yield name, value.state
        if isinstance(value.args, tuple) and value.args:
            is_parameter = isinstance(value.maker, Global) and "_parameter" in value.maker.name
            yield name, value.args[0] if is_parameter else value.args
    elif isinstance(value, dict):
        entries = value.items()
    elif isinstance(value, list | tuple):
        entries = enumerate(value)
    for index, (key, child) in enumerate(entries):
        label = key if isinstance(key, str | int) else index
        joined = name if label in _MODULE_INTERNALS else f"{name}.{label}" if name else str(label)
        yield joined[-_MAX_NAME_CHARACTERS:], child
