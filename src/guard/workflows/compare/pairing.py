"""Which checkpoint of one run answers to which of another."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, TypeVar

from guard.workflows.compare.findings import Unpaired
from guard.workflows.compare.subjects import Saved

T = TypeVar("T")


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
