"""Pairs the checkpoints of two sides, and compares each pair file by file and tensor by tensor."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import BinaryIO, Literal, TypeVar

from msgspec import structs

from guard.core.progress import OnProgress
from guard.formats.base import STEP_KEYS, Tensor, Torn, Unchecked
from guard.formats.distcp import metadata_names, read_item_names
from guard.formats.values import ArrayDigest, FileValues, read_values
from guard.store import DamagedError
from guard.verify.fields import FieldFilter, same
from guard.verify.findings import (
    CheckpointComparison,
    CheckpointOutcome,
    Difference,
    TensorDifference,
    UnpairedCheckpoint,
)
from guard.verify.sides import CheckpointFiles, HashedFile, Side

T = TypeVar("T")

_MAX_LISTED = 20  # the differing tensors, and values, that are listed for one checkpoint
_TEXT_SUFFIXES = (".json", ".jsonl", ".txt", ".md", ".log", ".csv", ".yaml", ".yml", ".toml")
_NO_TENSOR_SUFFIXES = (*_TEXT_SUFFIXES, ".metadata")
_NUMBERS_DIFFER = "its numbers differ"


def _pair_by_keys(
    a: Sequence[T], b: Sequence[T], *keys: Callable[[T], Hashable]
) -> tuple[list[tuple[T, T]], list[T], list[T]]:
    """Pair the items of `a` and `b`. Returns the pairs in the order of `a`, and each side's rest.

    Each key is tried in turn on the items still unpaired. Items with the same key pair up in order,
    but only if both sides have equally many: otherwise there is no telling which is which.
    """
    partners: dict[int, int] = {}
    for key in keys:
        groups: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side, (items, taken) in enumerate(((a, set(partners)), (b, set(partners.values())))):
            for index, item in enumerate(items):
                if index not in taken:
                    groups[key(item)][side].append(index)
        for left, right in groups.values():
            if len(left) == len(right):
                partners.update(zip(left, right, strict=True))
    taken = set(partners.values())
    return (
        [(a[index], b[partners[index]]) for index in sorted(partners)],
        [item for index, item in enumerate(a) if index not in partners],
        [item for index, item in enumerate(b) if index not in taken],
    )


def pair_checkpoints(
    a: list[CheckpointFiles], b: list[CheckpointFiles]
) -> tuple[list[tuple[CheckpointFiles, CheckpointFiles]], list[UnpairedCheckpoint]]:
    """Pair by step, and within a step by name. Checkpoints with no step come last."""
    a, b = _latest_by_step(_as_known_to(a, b)), _latest_by_step(_as_known_to(b, a))
    pairs, only_a, only_b = _pair_by_keys(
        a,
        b,
        lambda checkpoint: (checkpoint.step, checkpoint.path.parts[-2:]),
        lambda checkpoint: (checkpoint.step, checkpoint.path.name),
        lambda checkpoint: (checkpoint.step, "" in checkpoint.files and checkpoint.path.suffix),
        lambda checkpoint: checkpoint.step,
    )
    paired_steps = {first.step for first, _ in pairs}
    # At a step where both have unpaired weights, those may be counterparts that differ.
    left_a, left_b = ({s.step for s in left if not s.auxiliary} for left in (only_a, only_b))
    return pairs, [
        *_unpaired("a", only_a, a, paired_steps, left_a & left_b),
        *_unpaired("b", only_b, b, paired_steps, left_a & left_b),
    ]


def _as_known_to(own: list[CheckpointFiles], other: list[CheckpointFiles]) -> list[CheckpointFiles]:
    """`own`, without the steps that only the agent gave, if the other run had no agent to."""
    stepless = {checkpoint.path.name for checkpoint in other if checkpoint.step is None}
    return [
        replace(c, step=None) if c.seen_by_agent and c.path.name in stepless else c for c in own
    ]


def _latest_by_step(versions: list[CheckpointFiles]) -> list[CheckpointFiles]:
    """Sort by step, keeping only the last of the versions written to one path at one step."""
    newest = {
        (checkpoint.step, checkpoint.path, *checkpoint.files): checkpoint for checkpoint in versions
    }
    latest = [s for s in versions if newest[(s.step, s.path, *s.files)] is s]
    return sorted(latest, key=lambda checkpoint: (checkpoint.step is None, checkpoint.step))


def _unpaired(
    side: Literal["a", "b"],
    left: list[CheckpointFiles],
    every: list[CheckpointFiles],
    paired_steps: set[int | None],
    ambiguous_steps: set[int | None],
) -> list[UnpairedCheckpoint]:
    """Describe the checkpoints `left` over, marking each that may be its side's final one."""
    last_step = max(
        (checkpoint.step for checkpoint in every if checkpoint.step is not None), default=None
    )
    newest = next((checkpoint for checkpoint in reversed(every) if not checkpoint.auxiliary), None)

    def is_last(checkpoint: CheckpointFiles) -> bool:
        if checkpoint.step in ambiguous_steps & {None, last_step}:
            return True
        if checkpoint.step is None:
            return checkpoint is newest
        return checkpoint.step == last_step and last_step not in paired_steps

    return [
        UnpairedCheckpoint(side=side, step=s.step, path=str(s.path), last=is_last(s)) for s in left
    ]


class _GoneError(Exception):
    """The recorded bytes are neither on disk nor in the store."""


def compare_checkpoints(
    a: tuple[Side, CheckpointFiles],
    b: tuple[Side, CheckpointFiles],
    fields: FieldFilter,
    on_progress: OnProgress,
) -> CheckpointComparison:
    """Compare two checkpoints by hash, and look inside the files whose hashes differ."""
    return _PairComparer(a, b, fields, on_progress).compare()


class _PairComparer:
    """Collects the differences of one pair of checkpoints."""

    def __init__(
        self,
        a: tuple[Side, CheckpointFiles],
        b: tuple[Side, CheckpointFiles],
        fields: FieldFilter,
        on_progress: OnProgress,
    ) -> None:
        self._sides, self._fields, self._on_progress = (a, b), fields, on_progress
        self._a, self._b = a[1], b[1]
        self._tensors: list[TensorDifference] = []
        self._values: list[Difference] = []
        self._compared = self._skipped = 0
        self._gone_reason: str | None = None
        self._unreadable_reason: str | None = None
        self._shares_weights = False  # a file that may hold tensors has the same bytes in both

    def compare(self) -> CheckpointComparison:
        a, b = self._a, self._b
        names = sorted(a.files, key=lambda name: ("model" not in name, name))
        pairs, only_a, only_b = _pair_by_keys(
            names, sorted(b.files), str, lambda n: os.path.splitext(n)[1]
        )
        if len(only_a) == len(only_b) == 1 and not pairs:
            pairs = [(only_a.pop(), only_b.pop())]
        identical = not only_a and not only_b
        for name_a, name_b in pairs:
            if a.files[name_a].sha256 != b.files[name_b].sha256:
                identical = False
                self._compare_files(name_a, name_b)
            elif not name_a.lower().endswith(_NO_TENSOR_SUFFIXES):
                self._shares_weights = True
        for name in only_a:
            self._add_file_difference(name, a.files[name], None, "it is only in the first")
        for name in only_b:
            self._add_file_difference(name, None, b.files[name], "it is only in the second")
        self._values.sort(key=lambda value: not value.counts)
        outcome = "identical_bytes" if identical else self._outcome()
        return CheckpointComparison(
            step=a.step if a.step == b.step else None,
            a=str(a.path),
            b=str(b.path),
            outcome=outcome,
            hash_only=self._unreadable_reason or self._gone_reason,
            tensors_compared=self._compared,
            tensors_differing=len(self._tensors),
            tensors=self._tensors[:_MAX_LISTED],
            values_differing=len(self._values),
            values=self._values[:_MAX_LISTED],
        )

    def _outcome(self) -> CheckpointOutcome:
        if self._tensors or self._unreadable_reason or any(value.counts for value in self._values):
            return "different"
        # If no tensor was compared, only a single file that holds none can be said to agree.
        is_plain_file = "" in self._a.files and not self._skipped
        if self._gone_reason or not (self._compared or self._shares_weights or is_plain_file):
            return "undecided"
        return "identical_tensors"

    def _compare_files(self, name_a: str, name_b: str) -> None:
        file_a, file_b = self._a.files[name_a], self._b.files[name_b]
        try:
            with ExitStack() as stack:
                stream_a, values_a = _open_and_parse(*self._sides[0], name_a, stack)
                stream_b, values_b = _open_and_parse(*self._sides[1], name_b, stack)
                self._compare_tensors(name_a, values_a, stream_a, values_b, stream_b)
                self._compare_values(name_a, values_a, values_b)
        except (_GoneError, DamagedError) as error:
            if name_a.lower().endswith(_NO_TENSOR_SUFFIXES):
                self._add_file_difference(name_a, file_a, file_b, str(error))
            else:
                self._gone_reason = self._gone_reason or str(error)
        except (Torn, Unchecked) as error:
            self._add_file_difference(name_a, file_a, file_b, str(error))

    def _add_file_difference(
        self, name: str, a: HashedFile | None, b: HashedFile | None, why: str
    ) -> None:
        """Add a differing file that cannot be parsed. It counts unless it cannot hold weights."""
        field = f"values.{name or self._a.path.name}"
        counts = self._fields.counts(field, not name.lower().endswith(_NO_TENSOR_SUFFIXES))
        self._values.append(
            Difference(field=field, a=a and a.sha256, b=b and b.sha256, counts=counts)
        )
        if counts and not self._unreadable_reason:
            self._unreadable_reason = f"{name}: {why}" if name else why

    def _compare_tensors(
        self, file: str, a: FileValues, stream_a: BinaryIO, b: FileValues, stream_b: BinaryIO
    ) -> None:
        from guard.verify.tensors import compare_tensors  # imports numpy, which is slow

        done_bytes, total_bytes = 0, stream_a.seek(0, os.SEEK_END)

        def advance(count: int) -> None:
            nonlocal done_bytes
            done_bytes = min(done_bytes + count, total_bytes)
            self._on_progress(f"Comparing {file or self._a.path.name}", done_bytes, total_bytes)

        # Tied weights are one view under several names, and are compared once.
        tied: dict[tuple[Tensor, Tensor], TensorDifference | None] = {}
        for name in a.tensors | b.tensors:
            if not self._fields.counts(f"tensors.{name}"):
                self._skipped += 1
                continue
            if name in a.tensors and name in b.tensors:
                first, second = (structs.replace(side.tensors[name], name="") for side in (a, b))
                views = first, second
                if views not in tied:
                    tied[views] = compare_tensors(
                        a.tensors[name], stream_a, b.tensors[name], stream_b, advance
                    )
                self._add_tensor(name, file, tied[views])
            else:
                problem = f"only in the {'first' if name in a.tensors else 'second'}"
                self._add_tensor(name, file, TensorDifference(name=name, problem=problem))

    def _add_tensor(self, name: str, file: str, found: TensorDifference | None) -> None:
        self._compared += 1
        if found:
            self._tensors.append(structs.replace(found, name=name, file=file or None))

    def _compare_values(self, file: str, a: FileValues, b: FileValues) -> None:
        # Paths, times and counters differ even between equivalent runs, so by default only the
        # step counts. But in a checkpoint with no tensors, the values are all there is.
        is_plain = not file and not a.tensors and not b.tensors
        values_count = is_plain and not self._a.auxiliary
        label = self._a.path.name if is_plain else file
        for name in a.values | b.values:
            first, second = a.values.get(name), b.values.get(name)
            if isinstance(first, ArrayDigest) or isinstance(second, ArrayDigest):
                if self._fields.counts(f"tensors.{name}"):
                    found = TensorDifference(name=name, problem=_NUMBERS_DIFFER)
                    self._add_tensor(name, file, None if first == second else found)
            elif not same(first, second):
                field = ".".join(filter(None, ("values", label, name)))
                is_step = name in STEP_KEYS and None not in (first, second)
                counts = self._fields.counts(field, values_count or is_step)
                self._values.append(Difference(field=field, a=first, b=second, counts=counts))


def _open_and_parse(
    side: Side, checkpoint: CheckpointFiles, name: str, stack: ExitStack
) -> tuple[BinaryIO, FileValues]:
    stream = side.open(checkpoint.files[name])
    if stream is None:
        raise _GoneError(f"that of {side.label} is gone or overwritten, and not in the store")
    stack.enter_context(stream)
    return stream, read_values(stream, _distcp_names(side, checkpoint, name))


def _distcp_names(side: Side, checkpoint: CheckpointFiles, name: str) -> dict[int, str]:
    """The names of a .distcp file's tensors, which are kept in the .metadata beside it."""
    folder, file = os.path.split(name)
    indexes = (checkpoint.files.get(os.path.join(folder, index)) for index in metadata_names(file))
    metadata = next(filter(None, indexes), None)
    if file.endswith(".distcp") and metadata and (stream := side.open(metadata)):
        with stream, suppress(Torn, Unchecked):
            return read_item_names(stream).get(file, {})
    return {}
