"""A DataLoader's worker processes: the batches that they have ready, and each one's own state.

So a resume goes on in mid-epoch with the same augmentations, and loads nothing twice.
"""

from __future__ import annotations

import io
import itertools
import random
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

from .. import project, seeds
from . import pairing
from .baseline import fingerprint
from .capture import LARGE_BYTES, UNREAD, Rules, capture
from .describe import WORKERS_ITERATOR
from .graph import ATOMS, Graph, Place, shown
from .memory import Checksum, torch
from .restore import Restoration

_POSITION = (
    *("_guard_loader", "_base_seed", "_index_sampler", "_sampler_iter", "_num_yielded"),
    *("_send_idx", "_rcvd_idx", "_task_info", "_workers_status", "_workers_num_tasks"),
)
_ENDED = torch.utils.data._utils.worker._IterableDatasetStopIteration


class Request(NamedTuple):
    """Sent to a worker in place of an index, to get or to set its state."""

    known: list[str] | None
    state: bytes | None

    def _guard_answer(self, fetcher: Any) -> Any:
        return _answer(fetcher, *self)


def describe(iterator: Any) -> tuple[Any, dict[str, Any]]:
    """As `Rules.workers`, without a word to the workers."""
    parts = {name: value for name, value in vars(iterator).items() if name in _POSITION}
    turns = tuple(itertools.islice(iterator._worker_queue_idx_cycle, iterator._num_workers))
    return None, dict(sorted(parts.items())) | {"turns": turns}


def save(iterator: Any, known: list[str], reasons: list[str]) -> tuple[Any, dict[str, Any]]:
    """With each worker's state. `known` has the digests of the data that the set-up loads."""
    _receive_all(iterator)
    states = {}
    for worker, is_active in enumerate(iterator._workers_status):
        if is_active:
            states[worker], problems = _ask(iterator, worker, known, None)
            reasons += problems
        elif iterator._persistent_workers:
            reasons.append("a loader's worker that had run out of data could not be saved")
    return {"states": states, "known": known}, describe(iterator)[1]


def _receive_all(iterator: Any) -> None:
    """Take in each batch that was asked for, as the iterator does with one that comes early."""
    tasks, is_active = iterator._task_info, iterator._workers_status
    while any(len(task) == 1 and is_active[task[0]] for task in tasks.values()):
        number, batch = iterator._get_data()
        iterator._tasks_outstanding -= 1
        if not isinstance(batch, _ENDED):
            tasks[number] += (batch,)
            continue
        if iterator._persistent_workers:
            is_active[batch.worker_id] = False
        else:
            _end_worker(iterator, batch.worker_id)
        iterator._try_put_index()


def _end_worker(iterator: Any, worker: int) -> None:
    """Not while it still holds the lock of the queue that all the workers answer on."""
    with iterator._worker_result_queue._wlock:
        pass
    iterator._mark_worker_as_unavailable(worker)


def _ask(iterator: Any, worker: int, known: list[str] | None, state: bytes | None) -> Any:
    iterator._index_queues[worker].put((-1, Request(known, state)))
    _, answer = iterator._get_data()
    if isinstance(answer, torch._utils.ExceptionWrapper):
        answer.reraise()
    return answer


def start(iterator: Any, facts: dict[str, Any], parts: dict[str, Any]) -> list[str]:
    """Start the workers of an iterator that is still empty. Returns why that is not exact."""
    settings = parts["_guard_loader"]
    is_batched = settings["batch_sampler"] is not None
    idle = {"_index_sampler": (), "_auto_collation": is_batched, "generator": None}
    idle["multiprocessing_context"] = settings["_DataLoader__multiprocessing_context"]
    base = WORKERS_ITERATOR.__base__
    real = base.__init__

    def with_the_same_seed(self: Any, loader: Any) -> None:
        real(self, loader)
        self._base_seed = parts["_base_seed"]

    base.__init__ = with_the_same_seed
    try:
        iterator.__init__(SimpleNamespace(**settings | idle))
    finally:
        base.__init__ = real
    if iterator._num_workers != len(parts["turns"]):
        raise ValueError("the number of workers has changed")
    answers = [_ask(iterator, n, facts["known"], state) for n, state in facts["states"].items()]
    vars(iterator).update({name: value for name, value in parts.items() if name in _POSITION})
    iterator._worker_queue_idx_cycle = itertools.cycle(parts["turns"])
    for worker, is_active in enumerate(parts["_workers_status"]):
        if not (is_active or iterator._persistent_workers):  # it had run out of data, and ended
            _ask(iterator, worker, None, None)
            iterator._workers_status[worker] = True
            _end_worker(iterator, worker)
    return [reason for reasons in answers for reason in reasons]


def _answer(fetcher: Any, known: list[str] | None, state: bytes | None) -> Any:
    """In a worker: give its state, or take it. Either way, with why a resume is not exact.

    Given neither `known` nor `state`, it runs out of data.
    """
    if known is None:
        raise StopIteration
    live = _capture(fetcher, known)
    if state is None:
        saved = io.BytesIO()
        torch.save(live.as_tensors() | {"random": seeds.current_state()}, saved)
        opaque = (place for node, place in zip(live.nodes, live.places) if node.kind == "opaque")
        return saved.getvalue(), [f"a worker's {shown(p.label)} could not be saved" for p in opaque]

    loaded = torch.load(io.BytesIO(state), weights_only=True)
    graph = Graph.from_tensors(loaded)
    restoration = Restoration(graph, live, pairing.pair(graph, live))
    for label, value in restoration.restore(graph.nodes[0].parts).items():
        module, _, name = label.partition(":")
        project.namespaces().get(module, {})[name] = value
    restoration.start(start)
    seeds.set_state(loaded["random"])
    return restoration.inexact_because


def _capture(fetcher: Any, known: list[str]) -> Graph:
    """The fetcher holds the dataset. Of the globals, only numbers and generators are a worker's.

    A dataset that is read by index is taken not to change its large data in a worker: reading it
    all there would make the worker copy it.
    """
    is_indexed = not hasattr(fetcher, "dataset_iter")

    def leave_out(place: Place, value: Any) -> str | None:
        if is_indexed or not place.is_from_set_up:
            return UNREAD if is_indexed else None
        return digest if (digest := fingerprint(value)) in known else None

    variables = {"<worker>:loader": fetcher} | {
        f"{module}:{name}": value
        for module, namespace in project.namespaces().items()
        for name, value in namespace.items()
        if not name.startswith("__") and (type(value) in ATOMS or _is_generator(value))
    }
    graph = capture(variables, Rules(variables, (), leave_out, describe))
    for number, node in enumerate(graph.nodes):
        block = graph.blocks[node.facts["block"]] if node.kind in ("tensor", "array") else None
        if block is None or block.is_left_out or not (is_indexed or graph.places[number][1]):
            continue
        is_data = block.size >= LARGE_BYTES and (is_indexed or str(Checksum(block)) in known)
        if is_data or block.is_shared or block.device != "cpu":
            block.holder, block.is_left_out = number, True
    return graph


def _is_generator(value: Any) -> bool:
    kinds = [random.Random, torch.Generator]
    if numpy := sys.modules.get("numpy.random"):
        kinds += [numpy.Generator, numpy.RandomState]
    return issubclass(type(value), tuple(kinds))
