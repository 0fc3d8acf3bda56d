"""Ultralytics.

Its checkpoint has only averaged weights in half precision, and resumes at the next epoch. So a
snapshot has a second file with the full state, and a resume does the rest of the epoch's steps. It
is never exact: the loader's workers draw their batches ahead, from one epoch into the next.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from functools import wraps
from itertools import islice
from pathlib import Path
from typing import Any

from .. import faults, resume
from ..trainer import this
from . import calls, hyperparameters

_FILE, _FULL_FILE = "last.pt", "full_precision.pt"
_FIELDS = ("best_fitness", "fitness", "metrics", "tloss", "loss_items", "loss_names")
_NOT_REAPPLIED = ("model", "resume", "project", "name", "save_dir", "exist_ok", "pretrained")
_INEXACT = "Ultralytics' loader starts again, with other images for the rest of the epoch"


def attach(module: Any) -> None:
    """A trainer takes its `resume` argument when it is made, so a call begins there."""
    base = module.BaseTrainer
    real_init, real_train = base.__init__, base.train
    made: list[Train] = []  # the call whose trainer has not yet begun

    @wraps(real_init)
    def __init__(*arguments: Any, **named: Any) -> None:
        made.clear()
        if call := Train.of(real_init, arguments, named):
            made.append(call)
            faults.guarded(call.pass_resume)()
            arguments, named = call.given.args, call.given.kwargs
        real_init(*arguments, **named)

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

        self.hooks.watch(self.trainer, "check_resume", after=reapply)

    def prepare(self) -> None:
        trainer = self.trainer
        self._done = 0  # of the epoch's batches
        self._has_stepped = False  # after this batch
        self.hooks.watch(trainer, "run_callbacks", after=self._on_event)
        self.hooks.watch(trainer, "optimizer_step", after=self._after_step)
        self.hooks.watch(
            trainer, "save_metrics", lambda metrics: self.on_metrics(this.step, metrics)
        )
        self.hooks.replace(trainer, "resume_training", self._resume_training)
        self.hooks.set(sys.modules["ultralytics.engine.trainer"], "enumerate", self._enumerate)
        if getattr(trainer, "world_size", 0) > 1:
            self.problem = "it trains on several GPUs, through a script that it writes anew"
        self.begin(vars(trainer.args))

    def weights(self) -> list[Any]:
        return list(self.trainer.model.parameters())

    def left_out(self) -> list[Any]:
        return [self.trainer, self.trainer.model]

    def optimizer_settings(self) -> hyperparameters.Settings:
        return hyperparameters.holders([self.trainer.optimizer], [])

    def done_fraction(self) -> float | None:
        trainer = self.trainer
        return float((trainer.epoch + self._done / len(trainer.train_loader)) / trainer.epochs)

    # Hooks.

    def _on_event(self, event: str) -> None:
        trainer = self.trainer
        if event == "on_pretrain_routine_end":
            self.hooks.watch(trainer.validator, "update_metrics", self.offer_in_evaluation)
            self.follow({"stopper": trainer.stopper})
        elif event == "on_train_batch_end" and self._has_stepped:
            self._has_stepped = False
            self.offer_snapshot()
        elif event == "on_fit_epoch_end":
            self.after_evaluation()
        elif event == "on_model_save":
            self.on_save(trainer.last, progress=this.step)

    def _after_step(self) -> None:
        self._has_stepped = True
        this.count_step()

    def _enumerate(self, iterable: Any, start: int = 0) -> Iterator[Any]:
        is_data = iterable is getattr(self.trainer, "train_loader", None)
        return self._numbered_batches() if is_data else enumerate(iterable, start)

    def _numbered_batches(self) -> Iterator[Any]:
        loader, self._done = self.trainer.train_loader, 0
        if self.saved:
            faults.guarded(self._resume)()
        for batch in islice(loader, len(loader) - self._done) if self._done else loader:
            self._done += 1
            yield self._done - 1, batch
        faults.guarded(self.before_evaluation)()

    # Saving.

    def progress(self) -> dict[str, Any]:
        trainer = self.trainer
        criterion = vars(trainer.model.criterion)
        return {
            "epoch": trainer.epoch,
            "batches": (self._done, len(trainer.train_loader)),
            "fields": {name: getattr(trainer, name) for name in _FIELDS},
            "loss": trainer.loss.detach(),
            "criterion": {k: v for k, v in criterion.items() if type(v) in (int, float)},
            "updates": trainer.ema.updates,
            "inexact_because": [_INEXACT],
        }

    def _holders(self) -> dict[str, Any]:
        names = ("model", "optimizer", "scaler")
        return {name: getattr(self.trainer, name) for name in names} | {"ema": self.trainer.ema.ema}

    def write(self, folder: str, progress: dict[str, Any]) -> str | None:
        trainer = self.trainer
        paths = {"wdir": Path(folder), "last": Path(folder, _FILE), "best": Path(os.devnull)}
        usual = {name: getattr(trainer, name) for name in (*paths, "save_period")}
        vars(trainer).update(paths, save_period=-1)
        try:
            sys.modules["ultralytics.engine.trainer"].BaseTrainer.save_model(trainer)
        finally:
            vars(trainer).update(usual)
        state = {name: one.state_dict() for name, one in self._holders().items()}
        sys.modules["torch"].save(state, f"{folder}/{_FULL_FILE}")
        return _FILE

    # Resuming.

    def _resume_training(self, real: Any, checkpoint: Any) -> None:
        faults.guarded(self.note_optimizers)()
        if self.saved:  # the real one refuses a checkpoint of the last epoch
            self.trainer.start_epoch = self.saved["progress"]["epoch"]
            return
        real(checkpoint)
        if self.source and self.trainer.start_epoch:
            faults.guarded(self.finish_resume)(self.facts["progress"] or 0)
        elif self.source:
            resume.refuse(f"Ultralytics did not load {self.source}")

    def _resume(self) -> None:
        trainer, progress = self.trainer, self.saved["progress"]
        path = Path(str(self.source)).with_name(_FULL_FILE)
        state = sys.modules["torch"].load(path, map_location="cpu", weights_only=False)
        for name, one in self._holders().items():
            one.load_state_dict(state[name])
        vars(trainer).update(progress["fields"], loss=progress["loss"])
        trainer.ema.updates = progress["updates"]
        trainer.model.criterion = trainer.model.init_criterion()
        vars(trainer.model.criterion).update(progress["criterion"])
        done, total = progress["batches"]
        self._done = max(1, done * len(trainer.train_loader) // total)
        self.finish_resume(self.saved["step"])
