"""Keras 3, on any backend.

A snapshot is a `.weights.h5` file, which has the optimizer's state too. A resume passes `fit` the
epoch as `initial_epoch`, and restores the rest once that epoch's callbacks have run.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

from .. import faults, resume
from ..trainer import this
from . import batches, calls, hyperparameters, variables
from .hooks import Hooks

_FILE = "snapshot.weights.h5"
_SETTINGS = ("batch_size", "epochs", "steps_per_epoch", "validation_split")
_NO_STATE = ("ProgbarLogger", "TensorBoard", "CSVLogger", "BackupAndRestore")


def attach(module: Any) -> None:
    if "keras.src.trainers.epoch_iterator" in sys.modules:  # not Keras 2
        calls.attach(module.Model, "fit", Fit)


class Fit(calls.Call):
    framework = "keras"

    def prepare(self) -> None:
        model, hooks, keras = self.trainer, self.hooks, sys.modules["keras"]
        self._callbacks: Any = None
        self._data: Any = None  # Keras's iterator over the training data
        self._epoch = self._steps_in_epoch = 0
        self._logs: Any = {}  # of the last step
        self._awaits_pass = self._continues_pass = self._is_pass_over = False
        self._rate: dict[str, Any] = {}
        iterators = sys.modules["keras.src.trainers.epoch_iterator"].EpochIterator
        callbacks = keras.callbacks.CallbackList
        hooks.replace(iterators, "_enumerate_iterator", self._enumerate)
        hooks.watch(callbacks, "on_train_begin", after=self._on_train_begin)
        hooks.watch(callbacks, "on_epoch_begin", before=self._on_epoch_begin)
        hooks.watch(callbacks, "on_train_batch_end", before=self._on_batch_end)
        hooks.watch(callbacks, "on_test_batch_end", after=self.offer_in_evaluation)
        hooks.watch(callbacks, "on_epoch_end", after=self._on_epoch_end)
        hooks.watch(model, "evaluate", self._before_evaluate, self.after_evaluation)
        hooks.watch(model, "save", after=self._on_save)
        hooks.watch(model, "save_weights", after=self._on_save)
        if keras.distribution.distribution() is not None:
            self.problem = "it uses `keras.distribution`"
        found = {name: self.arguments[name] for name in _SETTINGS if name in self.arguments}
        optimizer = getattr(model, "optimizer", None)
        self.begin(found | ({"optimizer": optimizer.get_config()} if optimizer else {}))
        self.note_optimizers()
        if self.source:
            if (progress := (self.saved or self.facts)["progress"]) is None:
                resume.refuse(f"guard did not see in which epoch {self.source} was saved")
            self.arguments["initial_epoch"] = progress["epoch"]
            if keras.backend.backend() == "tensorflow":
                hooks.replace(model, "_maybe_symbolic_build", self._build)

    def weights(self) -> list[Any]:
        for name in ("state_sync", "jax_state_sync"):  # with JAX, they are empty while it trains
            getattr(self.trainer, name, lambda: None)()
        return [one.value for one in self.trainer.weights]

    def left_out(self) -> list[Any]:
        output = (one for one in self._callbacks.callbacks if type(one).__name__ in _NO_STATE)
        return [*output, self._callbacks.params, self.arguments.get("x")]

    def optimizer_settings(self) -> hyperparameters.Settings:
        """A copy of the learning rate, unless that has a schedule, which is not saved."""
        rate: Any = getattr(getattr(self.trainer, "optimizer", None), "_learning_rate", None)
        self._rate = {"lr": float(rate.numpy())} if hasattr(rate, "assign") else {}
        return [self._rate]

    def done_fraction(self) -> float | None:
        steps = self._data.num_batches if self._data else None
        in_epoch = min(1.0, self._steps_in_epoch / steps) if steps else 0.0
        return float((self._epoch + in_epoch) / self.arguments.get("epochs", 1)) or None

    def _loaders(self) -> list[Any]:
        adapter = self._data.data_adapter
        return [adapter, *(getattr(adapter, name, None) for name in ("py_dataset", "_dataloader"))]

    # Hooks.

    def _on_train_begin(self, callbacks: Any, *_: Any) -> None:
        if self._callbacks is not None:
            return
        self._callbacks, model = callbacks, self.trainer
        stateful = (one for one in callbacks.callbacks if type(one).__name__ not in _NO_STATE)
        roots = variables.named([*stateful, *model._flatten_layers()])
        self.follow(roots | {"validation_data": [self.arguments.get("validation_data")]})
        if self.source:
            model._initial_epoch = None  # BackupAndRestore's
        if self.source and not self.saved:
            model.load_weights(self.source)
            self._finish_resume(self.facts["progress"]["step"], [])

    def _on_epoch_begin(self, callbacks: Any, epoch: int, *_: Any) -> None:
        if callbacks is self._callbacks:
            self._epoch, self._steps_in_epoch = epoch, 0
            self._awaits_pass, self._is_pass_over = True, False

    def _on_batch_end(self, _: Any, batch: int, logs: Any = None) -> None:
        self._steps_in_epoch, self._logs = batch + 1, logs

    def _on_epoch_end(self, callbacks: Any, epoch: int, logs: Any = None) -> None:
        if callbacks is self._callbacks:
            self.on_metrics(this.step, {**(logs or {}), "epoch": epoch})

    def _before_evaluate(self, *_: Any, **named: Any) -> None:
        if named.get("_use_cached_eval_dataset"):  # `fit` calls it, and not a callback
            self._is_pass_over = True
            self.before_evaluation()

    def _on_save(self, filepath: Any, *_: Any, **__: Any) -> None:
        """A save in the middle of an epoch resumes from that epoch's start."""
        self.on_save(filepath, {"epoch": self._epoch + self._is_pass_over, "step": this.step})

    def _enumerate(self, real: Any, data: Any) -> Any:
        is_training = data is not getattr(self.trainer, "_eval_epoch_iterator", None)
        return self._steps(real(data), data) if self._awaits_pass and is_training else real(data)

    def _steps(self, steps: Iterator[Any], data: Any) -> Iterator[Any]:
        """An epoch's steps, each as its first and last number and the iterator of batches."""
        self._data, self._awaits_pass = data, False
        backend, needs_a_step = sys.modules["keras"].backend.backend(), bool(self.saved)
        is_seen = backend != "tensorflow"  # its graph draws them
        if self.saved:
            faults.guarded(self._resume)(steps)
        else:
            self._continues_pass = bool(data.steps_per_epoch and data._steps_seen)
            self.position.before_pass(self._loaders())
        for *numbers, drawn in steps:
            needs_a_step = False
            yield *numbers, self.position.counted(drawn) if is_seen else drawn
            if not is_seen:
                self.position.count = self._steps_in_epoch
            this.count_step(this.step + data.steps_per_execution)
            faults.guarded(self.offer_snapshot)()
        if needs_a_step and backend == "jax":
            yield from self._empty_step()
        self._is_pass_over = True

    def _empty_step(self) -> Iterator[Any]:
        """With JAX, `fit` fails on an epoch with no step. No callback sees this one."""
        with Hooks() as hooks:
            hooks.set(self.trainer, "train_function", lambda state, _: (self._logs, state))
            for name in ("on_train_batch_begin", "on_train_batch_end"):
                hooks.set(self._callbacks, name, lambda *_: None)
            yield 0, 0, iter(())

    # Saving.

    def progress(self) -> dict[str, Any]:
        reasons = []
        if self._continues_pass:
            reasons.append("with `steps_per_epoch`, its data goes on from an earlier epoch")
        if self._data.data_adapter.num_batches is None or self._data.steps_per_execution > 1:
            reasons.append("its data has no length, or it takes several steps at a time")
        if getattr(self._data.data_adapter, "enqueuer", None):
            reasons.append("its PyDataset has workers, whose random state is not saved")
        return {
            "epoch": self._epoch,
            "steps_in_epoch": self._steps_in_epoch,
            "is_pass_over": self._is_pass_over,
            "batches": self._data.data_adapter.num_batches,
            "continues_pass": self._continues_pass,
            "logs": calls.numbers_in(self._logs),
            "others": [one.numpy().copy() for one in self._other_variables()],
            "trainable": [one.trainable for one in self.trainer.weights],
            "inexact_because": reasons,
        }

    def _other_variables(self) -> list[Any]:
        """Those that a weights file leaves out, or that an evaluation changes."""
        model, keras = self.trainer, sys.modules["keras"]
        in_file = set(map(id, model.weights))
        shared = keras.src.backend.common.global_state.get_global_attribute("global_seed_generator")
        found = [one for one in model.variables if id(one) not in in_file]
        return [*found, *model.metrics_variables, *([shared.state] if shared else [])]

    def write(self, folder: str, progress: dict[str, Any]) -> str | None:
        self.trainer.save_weights(f"{folder}/{_FILE}")
        return _FILE

    # Resuming.

    def _build(self, real: Any, **data: Any) -> None:
        """TensorFlow would make the optimizer's state at the first step, too late to load it."""
        real(**data)
        if self.source:
            self.trainer._symbolic_build(**data)

    def _resume(self, steps: Any) -> None:
        model, progress, position = self.trainer, self.saved["progress"], self.saved["position"]
        self._steps_in_epoch, self._logs = progress["steps_in_epoch"], progress["logs"]
        self._continues_pass, logs = progress["continues_pass"], progress["logs"]
        reasons = batches.rescale(
            position, progress["batches"], self._data.data_adapter.num_batches
        )
        position["count"] //= self._data.steps_per_execution

        def start() -> Iterator[Any]:
            return (next(drawn, None) for *_, drawn in chain([next(steps)], steps))

        def end_pass() -> None:
            if progress["is_pass_over"]:
                next(steps, None)
                steps.close()

        reasons += self.position.replay(position, self._loaders(), start, end_pass)
        model.load_weights(self.source)
        if len(self._other_variables()) < len(progress["others"]):
            sys.modules["keras"].src.random.seed_generator.global_seed_generator()
        for variable, value in zip(self._other_variables(), progress["others"]):
            variable.assign(value)
        for variable, is_trainable in zip(model.weights, progress["trainable"]):
            variable.trainable = variable.trainable if self.has_new_arguments else is_trainable
        for callback in self._callbacks.callbacks:
            if type(callback).__name__ == "CSVLogger" and self._epoch:
                callback.append_header = False
        # The epoch may end with no further step, and needs the logs of one.
        self.hooks.replace(
            model, "_get_metrics_result_or_logs", lambda real, new: real(new or logs)
        )
        self._finish_resume(self.saved["step"], reasons)

    def _finish_resume(self, step: int, reasons: list[str]) -> None:
        self.finish_resume(step, reasons)
        if self._rate:
            self.trainer.optimizer.learning_rate = self._rate["lr"]
