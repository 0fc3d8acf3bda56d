"""A framework's position in its training data, which its checkpoint leaves out.

A resume starts the same pass over the data with the same random state, draws the batches that were
done, and checks that the last of them is the one that the first attempt drew.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from . import digests, reachable, seeds, variables

# A loader may draw from the global generators, between the model's draws, and may work a batch
# ahead. So the state before each of the last few batches is kept.
_RECENT_DRAWS = 3
_START = -1
_MAX_FIELDS, _MAX_DEPTH = 16, 4


class Position:
    def __init__(self, loaders: Callable[[], list[Any]]) -> None:
        self._loaders = loaders
        self.count = 0  # of batches drawn in this pass
        self.is_replaying = False
        self._variables: variables.Variables | None = None
        self._random: dict[int, Any] = {}  # by `count`, before that draw
        self._changes: dict[int, variables.Changes] = {}  # of the loaders, for the first draw
        self._had_workers = False
        self._last: list[tuple[Any, Any]] = []  # the last batch's fields, with their versions
        self._is_edited = False  # whether the script changes its batches in place

    def note_loaders(self) -> variables.Variables:
        """What the loaders hold when this is first called counts as unchanged."""
        if self._variables is None:
            self._variables = variables.Variables(self._walk)
        return self._variables

    def _walk(self) -> dict[str, reachable.Place]:
        roots = {f"loader{number or ''}": one for number, one in enumerate(self._loaders())}
        left_out = {id(one): ("iterator",) for one in roots.values()}  # Ultralytics'
        return reachable.walk(roots, left_out, in_data=True)

    def before_pass(self) -> None:
        if not self.is_replaying:
            self.count, self._last = 0, []
            self._random = {_START: seeds.current_state()}
            self._changes = {_START: self.note_loaders().changes()}
            self._had_workers = has_live_workers(self._loaders())

    def before_draw(self) -> None:
        if self.is_replaying:
            return
        self._random[self.count] = seeds.current_state()
        if self.count == 0:
            self._changes[0] = self.note_loaders().changes()
        elif self.count > _RECENT_DRAWS:
            self._random.pop(self.count - _RECENT_DRAWS, None)

    def after_draw(self, batch: Any) -> None:
        if not self.is_replaying:
            self.count += 1
            self._is_edited = self._is_edited or self._last_was_edited()
            self._note(batch)

    def _note(self, batch: Any) -> None:
        """No digest is taken yet, which would cost time, and wait for a GPU."""
        fields = _fields(batch, 0)
        if self._is_edited:
            fields = [one.clone() if digests.is_tensor(one) else one for one in fields]
        self._last = [(field, _version(field)) for field in fields]

    def _last_was_edited(self) -> bool:
        return any(_version(field) != version for field, version in self._last)

    def _digest(self) -> list[int] | None:
        if not self._last or self._last_was_edited():
            return None
        return [digests.of(field) for field, _ in self._last]

    def state(self) -> dict[str, Any]:
        changes = {**self._changes, "now": self.note_loaders().changes()}
        return {
            "count": self.count,
            "random": dict(self._random),
            "changes": changes,
            "had_workers": self._had_workers,
            "is_edited": self._is_edited or self._last_was_edited(),
            "digest": self._digest(),
        }

    def replay(
        self,
        saved: dict[str, Any],
        start: Callable[[], Iterator[Any]],
        after: Callable[[], None] = lambda: None,
    ) -> list[str]:
        """Go to the saved position, and return why that was not exact.

        `start` begins a pass, and `after` does what the framework did since the last batch.
        """
        self.is_replaying = True
        loaders = self.note_loaders()
        for loader in self._loaders():
            if getattr(loader, "persistent_workers", False) and saved["had_workers"]:
                next(iter(loader))  # starting them draws a number, which this pass did not

        def go_to(count: int) -> None:
            if count in saved["changes"]:
                loaders.restore(saved["changes"][count])
            if count in saved["random"]:
                seeds.set_state(saved["random"][count])

        go_to(_START)
        iterator, batch = start(), None
        for count in range(saved["count"]):
            go_to(count)
            batch = next(iterator, None)
        after()
        self.is_replaying = False
        self.count, self._random = saved["count"], saved["random"]
        self._changes = {key: one for key, one in saved["changes"].items() if key != "now"}
        self._had_workers, self._is_edited = saved["had_workers"], saved["is_edited"]
        self._note(batch)
        reasons = variables.reasons(loaders.restore(saved["changes"]["now"]))
        if saved["digest"] is not None and saved["digest"] != self._digest():
            reasons.append("its loader did not give the same batches again")
        return reasons


def finish_state(state: dict[str, Any]) -> list[str]:
    """Make a Position's state ready to save. Returns why a resume from it will not be exact."""
    changes = state["changes"]
    changes.update({key: variables.without_stale(one) for key, one in changes.items()})
    reasons = variables.reasons([path for one in changes.values() for path in variables.lost(one)])
    if state["had_workers"]:
        reasons.append(PERSISTENT_WORKERS)
    if state["digest"] is None:
        reasons.append("guard could not check that it gets the same batches")
    return reasons


def rescale(saved: dict[str, Any], earlier_total: Any, total: Any) -> list[str]:
    """If an epoch now has another number of batches, go to the same share of it, and say so."""
    if earlier_total == total:
        return []
    if isinstance(earlier_total, int) and isinstance(total, int):
        saved["count"] = max(1, saved["count"] * total // earlier_total)
    saved["digest"] = None
    return [OTHER_BATCHES]


OTHER_BATCHES = "its data is divided into other batches now"
PERSISTENT_WORKERS = "a loader has persistent workers, whose random state is not saved"


def has_live_workers(loaders: list[Any]) -> bool:
    """Whether any of these has workers that stay from one pass to the next."""
    loaders = [getattr(one, "base_dataloader", one) for one in loaders]  # accelerate's
    iterators = (getattr(one, name, None) for one in loaders for name in ("_iterator", "iterator"))
    return any(hasattr(iterator, "_workers") for iterator in iterators)


class Counted:
    """An iterator of batches that tells a Position of each."""

    def __init__(
        self, iterator: Iterator[Any], before: Callable[[], None], after: Callable[[Any], None]
    ) -> None:
        self._iterator, self._before, self._after = iterator, before, after

    def __iter__(self) -> Counted:
        return self

    def __next__(self) -> Any:
        self._before()
        batch = next(self._iterator)
        self._after(batch)
        return batch


def _fields(batch: Any, depth: int) -> list[Any]:
    if (
        digests.is_tensor(batch)
        or digests.is_array(batch)
        or isinstance(batch, (str, bytes, float, int))
    ):
        return [batch]
    if isinstance(batch, Mapping):
        batch = batch.values()
    elif not isinstance(batch, (list, tuple)):
        batch = getattr(batch, "__dict__", {}).values()
    items = islice(batch, _MAX_FIELDS if depth < _MAX_DEPTH else 0)
    return [field for item in items for field in _fields(item, depth + 1)]


def _version(field: Any) -> Any:
    return field._version if digests.is_tensor(field) and not field.is_inference() else None
