"""A framework's position in its training data, which its checkpoint leaves out.

A resume starts the same pass over the data with the same random state, draws the batches that were
done, and checks that the last of them is the one that the first attempt drew.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from .. import faults, seeds
from . import digests, variables

OTHER_BATCHES = "its data is divided into other batches now"

# A loader may draw from the global generators, between the model's draws, and may work a batch
# ahead. So the random state before each of the last few batches is kept.
_RECENT_DRAWS = 3
_START = -1
_MAX_FIELDS, _MAX_DEPTH = 16, 4


class Position:
    def __init__(self) -> None:
        self.count = 0  # of batches drawn in this pass
        self._variables = variables.Variables()
        self._is_replaying = False
        self._random: dict[int, Any] = {}  # by `count`, before that draw
        self._changes: dict[int, variables.Changes] = {}  # the same, up to the first draw
        self._worker_reasons: list[str] = []
        self._last: list[tuple[Any, Any]] = []  # the last batch's fields, with their versions

    @faults.guarded
    def before_pass(self, loaders: list[Any]) -> None:
        if not self._is_replaying:
            self._variables.add(variables.named(loaders))
            self.count, self._last, self._worker_reasons = 0, [], worker_reasons(loaders)
            self._random = {_START: seeds.current_state()}
            self._changes = {_START: self._variables.changes()}

    @faults.guarded
    def before_draw(self) -> None:
        if not self._is_replaying:
            self._random[self.count] = seeds.current_state()
            if self.count == 0:
                self._changes[0] = self._variables.changes()
            elif self.count > _RECENT_DRAWS:
                self._random.pop(self.count - _RECENT_DRAWS, None)

    @faults.guarded
    def after_draw(self, batch: Any) -> None:
        """No digest is taken yet, which would cost time, and wait for a GPU."""
        self.count += 1
        self._last = [(field, _version(field)) for field in _fields(batch, 0)]

    def counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        self.before_draw()
        for batch in batches:
            self.after_draw(batch)
            yield batch
            self.before_draw()

    def _digest(self) -> int | None:
        if not self._last or any(_version(field) != version for field, version in self._last):
            return None  # the script has changed the batch in place
        return digests.of([field for field, _ in self._last])

    def state(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "random": dict(self._random),
            "changes": dict(self._changes),
            "changes_now": self._variables.changes(),
            "worker_reasons": self._worker_reasons,
            "digest": self._digest(),
        }

    def replay(
        self,
        saved: dict[str, Any],
        loaders: list[Any],
        start: Callable[[], Iterator[Any]],
        after: Callable[[], None] = lambda: None,
    ) -> list[str]:
        """Go to the saved position, and return why that was not exact.

        `start` begins a pass, and `after` does what the framework did since the last batch.
        """
        self._variables.add(variables.named(loaders))
        self._is_replaying, self._worker_reasons = True, saved["worker_reasons"]
        self._random, self._changes = saved["random"], saved["changes"]
        for loader in loaders:
            if self._worker_reasons and getattr(loader, "persistent_workers", False):
                next(iter(loader))  # starting them draws a number, which this pass did not
        self._go_to(_START)
        batches, batch = start(), None
        for count in range(saved["count"]):
            self._go_to(count)
            batch = next(batches, None)
        after()
        self.after_draw(batch)
        self.count, self._is_replaying = saved["count"], False
        reasons = self._variables.restore(saved["changes_now"])
        if saved["digest"] not in (None, self._digest()):
            reasons.append("its loader did not give the same batches again")
        return reasons

    def _go_to(self, count: int) -> None:
        if count in self._changes:
            self._variables.restore(self._changes[count])
        if count in self._random:
            seeds.set_state(self._random[count])


def unsaved(state: dict[str, Any]) -> list[str]:
    """Why a resume from this state of a Position will not be exact."""
    changes = (*state["changes"].values(), state["changes_now"])
    reasons = [reason for one in changes for reason in variables.unsaved(one)]
    if state["digest"] is None:
        reasons.append("guard could not check that it gets the same batches")
    return [*state["worker_reasons"], *reasons]


def rescale(saved: dict[str, Any], earlier_total: Any, total: Any) -> list[str]:
    """If an epoch now has another number of batches, go to the same share of it, and say so."""
    if earlier_total == total:
        return []
    if isinstance(earlier_total, int) and isinstance(total, int):
        saved["count"] = max(1, saved["count"] * total // earlier_total)
    saved["digest"] = None
    return [OTHER_BATCHES]


def worker_reasons(loaders: list[Any]) -> list[str]:
    """Why a resume is not exact, if any of these has workers left from an earlier pass."""
    loaders = [getattr(one, "base_dataloader", one) for one in loaders]  # accelerate's
    has_workers = any(hasattr(getattr(one, "_iterator", None), "_workers") for one in loaders)
    return ["a loader has persistent workers, whose state is not saved"] if has_workers else []


def _fields(batch: Any, depth: int) -> list[Any]:
    if digests.is_array(batch) or type(batch) in (str, bytes, float, int):
        return [batch]
    if isinstance(batch, Mapping):
        batch = batch.values()
    elif not isinstance(batch, (list, tuple)):
        batch = getattr(batch, "__dict__", {}).values()
    items = islice(batch, _MAX_FIELDS if depth < _MAX_DEPTH else 0)
    return [field for item in items for field in _fields(item, depth + 1)]


def _version(field: Any) -> Any:
    return field._version if digests.is_tensor(field) and not field.is_inference() else None
