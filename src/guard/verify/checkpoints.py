"""Two checkpoints, file by file and tensor by tensor.

Which checkpoint of one run answers to which of another.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import BinaryIO, Literal, TypeVar

from msgspec import structs

from guard.core.progress import OnProgress
from guard.formats.base import STEP_KEYS, Tensor, Torn, Unchecked
from guard.formats.distcp import read_item_names
from guard.formats.values import ArrayDigest, FileValues, read_values
from guard.store import DamagedError
from guard.verify.fields import FieldFilter, same
from guard.verify.findings import (
    CheckpointComparison,
    Difference,
    Outcome,
    TensorDifference,
    Unpaired,
)
from guard.verify.sides import File, Saved, Side

T = TypeVar("T")

_LISTED = 20  # differing tensors, and values, of one checkpoint
_TEXT_SUFFIXES = (".json", ".jsonl", ".txt", ".md", ".log", ".csv", ".yaml", ".yml", ".toml")
_NO_TENSORS = (*_TEXT_SUFFIXES, ".metadata")
_NUMBERS_DIFFER = "its numbers differ"


def pair_up(
    a: Sequence[T], b: Sequence[T], *keys: Callable[[T], Hashable]
) -> tuple[list[tuple[T, T]], list[T], list[T]]:
    """Pairs in the order of `a`, and what is left of each side.

    Each key is tried in turn on what is left. Items with the same key pair up in order, but only
    if both sides have as many: otherwise there is no telling which is which.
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
    a: list[Saved], b: list[Saved]
) -> tuple[list[tuple[Saved, Saved]], list[Unpaired]]:
    """By step, and within a step by name. Those that have no step come last."""
    a, b = _in_order(a), _in_order(b)
    pairs, only_a, only_b = pair_up(
        a,
        b,
        lambda saved: (saved.step, saved.path.parts[-2:]),
        lambda saved: (saved.step, saved.path.name),
        lambda saved: (saved.step, "" in saved.files and saved.path.suffix),
        lambda saved: saved.step,
    )
    paired_steps = {first.step for first, _ in pairs}
    # Where both have weights left over, those may be each other's counterparts, and differ.
    left_a, left_b = ({s.step for s in left if not s.beside_weights} for left in (only_a, only_b))
    return pairs, [
        *_unpaired("a", only_a, a, paired_steps, left_a & left_b),
        *_unpaired("b", only_b, b, paired_steps, left_a & left_b),
    ]


def _in_order(versions: list[Saved]) -> list[Saved]:
    """Of several that were written to one path at one step, the last stands."""
    newest = {(saved.step, saved.path, *saved.files): saved for saved in versions}
    standing = [s for s in versions if newest[(s.step, s.path, *s.files)] is s]
    return sorted(standing, key=lambda saved: (saved.step is None, saved.step))


def _unpaired(
    side: Literal["a", "b"],
    left: list[Saved],
    every: list[Saved],
    paired_steps: set[int | None],
    doubtful_steps: set[int | None],
) -> list[Unpaired]:
    last_step = max((saved.step for saved in every if saved.step is not None), default=None)

    newest = next((saved for saved in reversed(every) if not saved.beside_weights), None)

    def is_last(saved: Saved) -> bool:
        if saved.step in doubtful_steps & {None, last_step}:
            return True
        if saved.step is None:
            return saved is newest
        return saved.step == last_step and last_step not in paired_steps

    return [Unpaired(side=side, step=s.step, path=str(s.path), last=is_last(s)) for s in left]


class _Gone(Exception):
    """The recorded bytes cannot be had."""


def compare_checkpoints(
    a: tuple[Side, Saved], b: tuple[Side, Saved], fields: FieldFilter, on_progress: OnProgress
) -> CheckpointComparison:
    return _Pair(a, b, fields, on_progress).compare()


class _Pair:
    def __init__(
        self,
        a: tuple[Side, Saved],
        b: tuple[Side, Saved],
        fields: FieldFilter,
        on_progress: OnProgress,
    ) -> None:
        self._sides, self._fields, self._on_progress = (a, b), fields, on_progress
        self._a, self._b = a[1], b[1]
        self._tensors: list[TensorDifference] = []
        self._values: list[Difference] = []
        self._compared = self._skipped = 0
        self._gone: str | None = None
        self._opaque: str | None = None
        self._shares_weights = False  # a file that may hold tensors has the same bytes in both

    def compare(self) -> CheckpointComparison:
        a, b = self._a, self._b
        names = sorted(a.files, key=lambda name: ("model" not in name, name))
        pairs, only_a, only_b = pair_up(
            names, sorted(b.files), str, lambda n: os.path.splitext(n)[1]
        )
        if len(only_a) == len(only_b) == 1 and not pairs:
            pairs = [(only_a.pop(), only_b.pop())]
        identical = not only_a and not only_b
        for name_a, name_b in pairs:
            if a.files[name_a].sha256 != b.files[name_b].sha256:
                identical = False
                self._compare_files(name_a, name_b)
            elif not name_a.lower().endswith(_NO_TENSORS):
                self._shares_weights = True
        for name in only_a:
            self._note_file(name, a.files[name], None, "it is only in the first")
        for name in only_b:
            self._note_file(name, None, b.files[name], "it is only in the second")
        self._values.sort(key=lambda value: not value.counts)
        outcome = "identical_bytes" if identical else self._outcome()
        return CheckpointComparison(
            step=a.step if a.step == b.step else None,
            a=str(a.path),
            b=str(b.path),
            outcome=outcome,
            hash_only=self._opaque or self._gone,
            tensors_compared=self._compared,
            tensors_differing=len(self._tensors),
            tensors=self._tensors[:_LISTED],
            values_differing=len(self._values),
            values=self._values[:_LISTED],
        )

    def _outcome(self) -> Outcome:
        if self._tensors or self._opaque or any(value.counts for value in self._values):
            return "different"
        # With no tensor compared, only a lone file that has none can be said to agree.
        is_plain_file = "" in self._a.files and not self._skipped
        if self._gone or not (self._compared or self._shares_weights or is_plain_file):
            return "undecided"
        return "identical_tensors"

    def _compare_files(self, name_a: str, name_b: str) -> None:
        file_a, file_b = self._a.files[name_a], self._b.files[name_b]
        try:
            with ExitStack() as stack:
                stream_a, held_a = _read(*self._sides[0], name_a, stack)
                stream_b, held_b = _read(*self._sides[1], name_b, stack)
                self._compare_tensors(name_a, held_a, stream_a, held_b, stream_b)
                self._compare_values(name_a, held_a, held_b)
        except (_Gone, DamagedError) as error:
            if name_a.lower().endswith(_NO_TENSORS):
                self._note_file(name_a, file_a, file_b, str(error))
            else:
                self._gone = self._gone or str(error)
        except (Torn, Unchecked) as error:
            self._note_file(name_a, file_a, file_b, str(error))

    def _note_file(self, name: str, a: File | None, b: File | None, why: str) -> None:
        """A file that differs and cannot be looked into. Only text is sure to hold no weights."""
        field = f"values.{name or self._a.path.name}"
        counts = self._fields.counts(field, not name.lower().endswith(_NO_TENSORS))
        self._values.append(
            Difference(field=field, a=a and a.sha256, b=b and b.sha256, counts=counts)
        )
        if counts and not self._opaque:
            self._opaque = f"{name}: {why}" if name else why

    def _compare_tensors(
        self, file: str, a: FileValues, stream_a: BinaryIO, b: FileValues, stream_b: BinaryIO
    ) -> None:
        from guard.verify.tensors import compare_tensors  # numpy

        done_bytes, total_bytes = 0, stream_a.seek(0, os.SEEK_END)

        def advance(count: int) -> None:
            nonlocal done_bytes
            done_bytes = min(done_bytes + count, total_bytes)
            self._on_progress(f"Comparing {file or self._a.path.name}", done_bytes, total_bytes)

        tied: dict[tuple[Tensor, Tensor], TensorDifference | None] = {}
        for name in a.tensors | b.tensors:
            if not self._fields.counts(f"tensors.{name}"):
                self._skipped += 1
                continue
            if name in a.tensors and name in b.tensors:
                views = replace(a.tensors[name], name=""), replace(b.tensors[name], name="")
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
        # Paths, times and counters differ between runs that are the same in all that matters.
        # But where there are no tensors, the values are the checkpoint.
        is_plain = not file and not a.tensors and not b.tensors
        is_all = is_plain and not self._a.beside_weights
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
                counts = self._fields.counts(field, is_all or is_step)
                self._values.append(Difference(field=field, a=first, b=second, counts=counts))


def _read(subject: Side, saved: Saved, name: str, stack: ExitStack) -> tuple[BinaryIO, FileValues]:
    stream = subject.open(saved.files[name])
    if stream is None:
        raise _Gone(f"that of {subject.label} is gone or overwritten, and not in the store")
    stack.enter_context(stream)
    return stream, read_values(stream, _labels(subject, saved, name))


def _labels(subject: Side, saved: Saved, name: str) -> dict[int, str]:
    """A .distcp file's tensors are named in the .metadata beside it."""
    folder, file = os.path.split(name)
    metadata = saved.files.get(os.path.join(folder, ".metadata"))
    if file.endswith(".distcp") and metadata and (stream := subject.open(metadata)):
        with stream, suppress(Torn, Unchecked):
            return read_item_names(stream).get(file, {})
    return {}
