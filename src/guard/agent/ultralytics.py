"""Ultralytics.

Its checkpoint has only averaged weights in half precision, and resumes at the next epoch. So a
snapshot has a second file with the full state. The loop keeps its place in local variables: a
resume sets those by running it once on a batch, and then restores the state over that step's.
"""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Collection, Iterator
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import Any

from . import batches, calls, faults, reachable, resume
from .trainer import this

_FILE, _FULL_FILE = "last.pt", "full_precision.pt"
_FIELDS = ("best_fitness", "fitness", "metrics", "tloss", "loss", "accumulate", "stop")
_NOT_REAPPLIED = ("model", "resume", "project", "name", "save_dir", "exist_ok", "pretrained")


def attach(module: Any) -> None:
    """A trainer takes its `resume` argument when it is made, so a call begins there."""
    base = module.BaseTrainer
    real_init, real_train = base.__init__, base.train
    made: list[Train] = []  # the call whose trainer has not yet begun

    @wraps(real_init)
    def __init__(trainer: Any, *arguments: Any, **named: Any) -> None:
        made.clear()
        call = Train.of(real_init, (trainer, *arguments), named)
        if call is None:
            return real_init(trainer, *arguments, **named)  # type: ignore[no-any-return]
        made.append(call)
        faults.guarded(call.pass_resume)()
        real_init(*call.given.args, **call.given.kwargs)
        return None

    @wraps(real_train)
    def train(trainer: Any, *arguments: Any, **named: Any) -> Any:
        if not made or made[0].trainer is not trainer:
            return real_train(trainer, *arguments, **named)
        with made.pop().running():
            return real_train(trainer, *arguments, **named)

    base.__init__, base.train = __init__, train


class Train(calls.Call):
    framework = "ultralytics"

    def pass_resume(self) -> None:
        if not self.source:
            return
        overrides = self.arguments["overrides"] = self.arguments.get("overrides") or {}
        overrides["resume"] = self.source  # in place: `Model.train` looks at it again

        def reapply(*_: Any) -> None:  # it has taken every argument from the checkpoint
            for name, value in overrides.items():
                if name not in _NOT_REAPPLIED and value is not None:
                    setattr(self.trainer.args, name, value)

        self.watch(self.trainer, "check_resume", after=reapply)

    def prepare(self) -> None:
        trainer = self.trainer
        self._batch = self._stepped_batch = -1  # counted from the first epoch's first
        self._is_pretending = self._had_iterator = False
        self._pass: Iterator[Any] = iter(())
        self._reasons: list[str] = []
        self.replace(trainer, "run_callbacks", self._run_callbacks)
        self.watch(trainer, "optimizer_step", after=self._after_optimizer_step)
        self.watch(
            trainer, "save_metrics", after=lambda metrics: self.on_metrics(this.step, metrics)
        )
        self.replace(trainer, "resume_training", self._resume_training)
        self.set_attribute(sys.modules["ultralytics.engine.trainer"], "enumerate", self._enumerate)
        if getattr(trainer, "world_size", 0) > 1:
            self.problem = (
                "it trains on several GPUs, through a script that it writes anew each time"
            )
        self.begin(lambda: vars(trainer.args))

    def weights(self) -> dict[str, Any]:
        return dict(self.trainer.model.named_parameters())

    def loaders(self) -> list[Any]:
        return [self.trainer.train_loader]

    def roots(self) -> tuple[dict[str, Any], dict[int, Collection[str] | None]]:
        trainer = self.trainer
        base = sys.modules["ultralytics.engine.trainer"].BaseTrainer
        own = (kind for kind in type(trainer).__mro__ if kind.__module__.startswith("ultralytics"))
        names = frozenset().union(*map(reachable.names_used_by, (base, *own)))
        left_out: dict[int, Collection[str] | None] = {id(trainer): names}
        left_out[id(trainer.model)] = ("criterion",)
        left_out.update(dict.fromkeys(map(id, (trainer.optimizer, trainer.ema.ema))))
        callbacks = {event: [*added] for event, added in trainer.callbacks.items()}
        roots = {"model": trainer.model, "stopper": trainer.stopper, "callbacks": callbacks}
        return {"trainer": trainer, **roots}, left_out

    def done_fraction(self) -> float | None:
        return float(self._batch + 1) / (len(self.trainer.train_loader) * self.trainer.epochs)

    # Hooks.

    def _run_callbacks(self, real: Any, event: str) -> None:
        if not self._is_pretending:
            real(event)
        faults.guarded(self._on_event)(event)

    def _on_event(self, event: str) -> None:
        trainer = self.trainer
        if event == "on_pretrain_routine_end":
            self.position.note_loaders()
            self.watch(
                trainer.validator, "update_metrics", after=lambda *_: self.offer_in_evaluation()
            )
        elif event == "on_train_batch_end" and self._is_pretending:
            self._resume()
        elif event == "on_train_batch_end" and self._batch == self._stepped_batch:
            self.offer_snapshot()
        elif event == "on_fit_epoch_end":
            self.after_evaluation()
        elif event == "on_model_save":
            self.on_save(trainer.last, step=this.step)

    def _after_optimizer_step(self) -> None:
        if not self._is_pretending:
            self._stepped_batch = self._batch
            this.count_step()

    def _enumerate(self, iterable: Any, start: int = 0) -> Iterator[Any]:
        is_data = iterable is getattr(self.trainer, "train_loader", None)
        return self._numbered_batches() if is_data else enumerate(iterable, start)

    def _numbered_batches(self) -> Iterator[Any]:
        loader, done = self.trainer.train_loader, 0
        first = len(loader) * self.trainer.epoch
        if self.saved:
            batch = faults.guarded(self._replay)(first)
            self._is_pretending, done = True, self.position.count
            yield self._stepped_batch - first, batch
        else:
            faults.guarded(self.position.before_pass)()
            self._had_iterator, self._pass = (
                getattr(loader, "iterator", None) is not None,
                iter(loader),
            )
        for number, batch in enumerate(self.counted(self._pass), done):
            self._batch = first + number
            yield number, batch
        faults.guarded(self.before_evaluation)()

    # Saving.

    def progress(self) -> dict[str, Any]:
        trainer = self.trainer
        criterion = vars(trainer.model.criterion)
        fields = {name: getattr(trainer, name) for name in _FIELDS}
        return {
            "epoch": trainer.epoch,
            "batches": len(trainer.train_loader),
            "unstepped": self._batch - self._stepped_batch,
            "had_iterator": self._had_iterator,
            "fields": fields | {"loss": trainer.loss.detach()},
            "criterion": {
                name: one for name, one in criterion.items() if type(one) in (int, float)
            },
            "gradients": calls.gradients(self.weights()),
            "inexact_because": ["it trains for a time, by the clock"] if trainer.args.time else [],
        }

    def _full_state(self) -> dict[str, Any]:
        trainer = self.trainer
        parts = {name: getattr(trainer, name) for name in ("model", "optimizer", "scaler")}
        return parts | {"ema": trainer.ema.ema}

    def write(self, folder: str, progress: dict[str, Any]) -> str | None:
        trainer = self.trainer
        paths = {"wdir": Path(folder), "last": Path(folder, _FILE), "best": Path(os.devnull)}
        usual = {name: getattr(trainer, name) for name in (*paths, "save_period")}
        vars(trainer).update(paths, save_period=0)
        try:
            sys.modules["ultralytics.engine.trainer"].BaseTrainer.save_model(trainer)
        finally:
            vars(trainer).update(usual)
        state = {name: one.state_dict() for name, one in self._full_state().items()}
        sys.modules["torch"].save(
            state | {"updates": trainer.ema.updates}, f"{folder}/{_FULL_FILE}"
        )
        return _FILE

    # Resuming.

    def _resume_training(self, real: Any, checkpoint: Any) -> None:
        with faults.contained():
            self.note_variables()
            self.note_optimizers([self.trainer.optimizer], [])
        if self.saved:  # the real one refuses a checkpoint of the last epoch
            self.trainer.start_epoch = self.saved["progress"]["epoch"]
            return
        real(checkpoint)
        if self.source and self.trainer.start_epoch:
            faults.guarded(self.finish_resume)(self.facts.get("step", 0))
        elif self.source:
            resume.refuse(f"Ultralytics did not load {self.source}")

    def _replay(self, first: int) -> Any:
        """Go to the position in the data, and return a batch."""
        assert self.saved is not None
        loader, position, progress = (
            self.trainer.train_loader,
            self.saved["position"],
            self.saved["progress"],
        )
        last = deque[Any](maxlen=1)

        def start() -> Iterator[Any]:
            loader.reset()
            if progress["had_iterator"] and not loader.num_workers:  # it runs on across epochs
                loader.iterator = loader._get_iterator()
                deque(islice(loader.iterator._sampler_iter, len(loader)), maxlen=0)
            self._pass = iter(loader)
            return batches.Counted(self._pass, lambda: None, last.append)

        self._reasons = batches.rescale(position, progress["batches"], len(loader))
        self._reasons += self.position.replay(position, start)
        self._had_iterator, self._batch = progress["had_iterator"], first + position["count"] - 1
        self._stepped_batch = self._batch - progress["unstepped"]
        return last.pop()

    def _resume(self) -> None:
        assert self.saved is not None and self.source is not None
        trainer, progress = self.trainer, self.saved["progress"]
        path = Path(self.source).with_name(_FULL_FILE)
        state = sys.modules["torch"].load(path, map_location="cpu", weights_only=False)
        for name, one in self._full_state().items():
            one.load_state_dict(state[name])
        trainer.ema.updates = state["updates"]
        vars(trainer).update(progress["fields"])
        vars(trainer.model.criterion).update(progress["criterion"])
        calls.set_gradients(self.weights(), progress["gradients"])
        self._is_pretending = False
        self.finish_resume(self.saved["step"], self._reasons)
