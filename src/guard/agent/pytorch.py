"""PyTorch: seeing optimizer steps, the wait for data, and each `torch.save`.

Nothing here touches a tensor. Under `torch.compile` each hook is either left out of the graph or
run as it is, since its frame holds no tensor.
"""

from __future__ import annotations

import os
import sys
import time
from functools import cache, wraps
from typing import Any

from . import faults, kept_files, reports, seeds, trainer


def attach(torch: Any) -> None:
    seeds.attach("torch", torch)
    if torch.__version__ < "2.4":  # torch compares its version's numbers, not its text
        reports.warn(
            "old_torch", "guard can see and save a plain loop only with torch 2.4 or newer."
        )
        return
    _time_loaders(torch.utils.data.dataloader)
    _watch_saves(torch)
    _watch_steps(torch)


def _time_loaders(dataloader: Any) -> None:
    real_next, this = dataloader._BaseDataLoaderIter.__next__, trainer.this
    real_start = dataloader._MultiProcessingDataLoaderIter.__init__
    fetch = dataloader._utils.fetch

    def __next__(self: Any) -> Any:
        began_s = time.monotonic()
        try:
            return real_next(self)
        finally:
            this.wait_s += time.monotonic() - began_s

    def __init__(self: Any, loader: Any) -> None:
        # What it takes to start the same workers again. The loader itself would make a cycle.
        self._guard_loader = vars(loader) | {"_iterator": None}
        real_start(self, loader)

    dataloader._BaseDataLoaderIter.__next__ = __next__
    dataloader._MultiProcessingDataLoaderIter.__init__ = __init__
    for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
        fetcher.fetch = _answering_requests(fetcher.fetch)


def _answering_requests(real: Any) -> Any:
    """A loader's worker may be sent a `loops.workers.Request` in place of an index."""

    def fetch(self: Any, index: Any) -> Any:
        is_request = "_guard_answer" in type(index).__dict__  # a failed `hasattr` is slow
        return index._guard_answer(self) if is_request else real(self, index)

    return fetch


def _watch_saves(torch: Any) -> None:
    real = torch.save

    @wraps(real)
    def save(obj: Any, f: Any, *arguments: Any, **named: Any) -> Any:
        kept_files.keep(f, is_replaced=True)  # torch opens it in C++, where no audit hook sees
        result = real(obj, f, *arguments, **named)
        _report_save(f)
        return result

    torch.save = torch.serialization.save = save


@faults.guarded
def _report_save(file: Any) -> None:
    path = file if isinstance(file, (str, os.PathLike)) else getattr(file, "name", None)
    if isinstance(path, (str, os.PathLike)):
        trainer.this.report_save(path)


def _watch_steps(torch: Any) -> None:
    """Count each optimizer's steps or, in a script that has none, its backward passes."""
    optimizers, autograd = sys.modules["torch.optim.optimizer"], torch.autograd
    real_init, real_backward = optimizers.Optimizer.__init__, autograd.backward
    is_compiling = torch.compiler.is_compiling

    @wraps(real_init)
    def __init__(self: Any, *arguments: Any, **named: Any) -> None:
        real_init(self, *arguments, **named)
        if autograd.backward is backward:
            autograd.backward = real_backward
        if not is_compiling():
            _on_new_optimizer()

    @wraps(real_backward)
    def backward(*arguments: Any, **named: Any) -> Any:
        result = real_backward(*arguments, **named)
        after_step(None)
        return result

    def after_step(optimizer: Any, *_: Any) -> None:
        if is_compiling() or trainer.this.framework or faults.is_off:
            return
        try:  # as `faults.guarded` does, without the cost of its call
            _training().on_step(id(optimizer), sys._getframe(1))
        except Exception as error:
            faults.turn_off(error)

    optimizers.Optimizer.__init__, autograd.backward = __init__, backward
    optimizers.register_optimizer_step_post_hook(after_step)


@faults.guarded
def _on_new_optimizer() -> None:
    if trainer.this.framework is None:
        _training().on_new_optimizer()


@cache
def _training() -> Any:
    """Imported when it is first needed. An `import` statement would cost each step 1 µs."""
    from .loops import training

    return training.this
