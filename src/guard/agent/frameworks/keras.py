"""Keras 3, on any backend.

A snapshot is a `.weights.h5` file, which has the optimizer's state too. A resume passes `fit` the
epoch as `initial_epoch`, and restores the rest once that epoch's callbacks have run.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any

from .. import faults, resume
from ..trainer import this
from . import batches, calls

_FILE = "snapshot.weights.h5"
_SETTINGS = ("batch_size", "epochs", "steps_per_epoch", "validation_split")
_NO_STATE = ("ProgbarLogger", "TensorBoard", "CSVLogger", "BackupAndRestore")


def attach(module: Any) -> None:
    if "keras.src.trainers.epoch_iterator" in sys.modules:  # not Keras 2
        calls.attach(module.Model, "fit", Fit)


class Fit(calls.Call):
    framework = "keras"

    def prepare(self) -> None:
        model, keras = self.trainer, sys.modules["keras"]
        self._backend = keras.backend.backend()
        self._callbacks: Any = None
        self._epochs: Any = None  # Keras's iterator over the training data
        self._epoch = self._steps_in_epoch = 0
        self._logs: Any = {}  # of the last step
        self._is_pass_over = self._is_pretending = self._continues_pass = self._awaits_pass = False
        self._known_batches: int | None = None  # how many the data had when this pass began
        iterators = sys.modules["keras.src.trainers.epoch_iterator"].EpochIterator
        callbacks = keras.callbacks.CallbackList
        self.replace(iterators, "_enumerate_iterator", self._enumerate)
        self.watch(callbacks, "on_train_begin", after=self._on_train_begin)
        self.watch(callbacks, "on_epoch_begin", before=self._on_epoch_begin)
        self.watch(callbacks, "on_epoch_end", after=self._on_epoch_end)
        self.watch(callbacks, "on_test_batch_end", after=lambda *_: self.offer_in_evaluation())
        self.replace(callbacks, "on_train_batch_begin", self._on_batch)
        self.replace(callbacks, "on_train_batch_end", self._on_batch)
        self.watch(
            model, "evaluate", self._before_evaluate, lambda *_, **__: self.after_evaluation()
        )
        for name in ("save", "save_weights"):
            self.watch(model, name, after=self._on_save)
        if getattr(keras.distribution, "distribution", lambda: None)() is not None:
            self.problem = "it uses `keras.distribution`"
        self._first_rate = _fixed_rate(getattr(model, "optimizer", None))
        self.begin(self._settings())
        if self.saved:
            self.arguments["initial_epoch"] = self.saved["progress"]["epoch"]
        elif self.source:
            if "epoch" not in self.facts:
                resume.refuse(f"guard did not see in which epoch {self.source} was saved")
            self.arguments["initial_epoch"] = self.facts["epoch"]

    def _settings(self) -> dict[str, Any]:
        found = {name: self.arguments[name] for name in _SETTINGS if name in self.arguments}
        optimizer = getattr(self.trainer, "optimizer", None)
        return found | ({"optimizer": optimizer.get_config()} if optimizer else {})

    def weights(self) -> dict[str, Any]:
        self._sync()
        return {str(number): one.value for number, one in enumerate(self.trainer.weights)}

    def _sync(self) -> None:
        """With JAX, the model's variables are empty while it trains."""
        for name in ("state_sync", "jax_state_sync"):
            getattr(self.trainer, name, lambda: None)()

    def _small_variables(self) -> list[Any]:
        """Those that a weights file leaves out, or that an evaluation changes."""
        self._sync()
        model, keras = self.trainer, sys.modules["keras"]
        in_file = set(map(id, model.weights))
        found = [
            *(one for one in model.variables if id(one) not in in_file),
            *model.metrics_variables,
        ]
        shared = keras.src.backend.common.global_state.get_global_attribute("global_seed_generator")
        return found + ([shared.state] if shared else [])

    def loaders(self) -> list[Any]:
        adapter = getattr(self._epochs, "data_adapter", None)
        return [one for one in (adapter, getattr(adapter, "_dataloader", None)) if one is not None]

    def roots(self) -> tuple[dict[str, Any], list[Any]]:
        model, callbacks = self.trainer, self._callbacks.callbacks
        output = [one for one in callbacks if type(one).__name__ in _NO_STATE]
        roots = calls.by_class_name(one for one in callbacks if one not in output)
        roots |= calls.by_class_name(model._flatten_layers())
        roots["validation_data"] = [self.arguments.get("validation_data")]
        made = [getattr(model, f"{name}_function", None) for name in ("train", "test", "predict")]
        return roots, [*output, *made, self._callbacks.params, self.arguments.get("x")]

    def done_fraction(self) -> float | None:
        steps = self._epochs.num_batches if self._epochs else None
        if not steps:
            return None
        in_epoch = min(1.0, self._steps_in_epoch / steps)
        return float((self._epoch + in_epoch) / self.arguments.get("epochs", 1))

    # Hooks.

    def _on_train_begin(self, callbacks: Any, *_: Any) -> None:
        if self._callbacks is not None:
            return
        self._callbacks = callbacks
        self.variables.note()
        if self.source:
            self.trainer._initial_epoch = None  # BackupAndRestore's
            for callback in callbacks.callbacks:
                if type(callback).__name__ == "CSVLogger" and self.arguments["initial_epoch"]:
                    callback.append_header = callback.append_header and not self.saved
        if self.source and not self.saved:
            self._load(self.facts["first_rate"])
            self.finish_resume(self.facts["step"])

    def _on_epoch_begin(self, callbacks: Any, epoch: int, *_: Any) -> None:
        if callbacks is self._callbacks:
            self._epoch, self._steps_in_epoch, self._is_pass_over = epoch, 0, False
            self._awaits_pass = True

    def _on_epoch_end(self, callbacks: Any, epoch: int, logs: Any = None) -> None:
        if callbacks is self._callbacks:
            self.on_metrics(this.step, {**(logs or {}), "epoch": epoch})

    def _on_batch(self, real: Any, callbacks: Any, batch: int, logs: Any = None) -> None:
        if not self._is_pretending:
            self._logs, self._steps_in_epoch = logs or self._logs, batch + 1
            real(callbacks, batch, logs)

    def _before_evaluate(self, *_: Any, **named: Any) -> None:
        if named.get("_use_cached_eval_dataset"):  # `fit` calls it, and not a callback
            self._is_pass_over = True
            self.before_evaluation()

    def _on_save(self, filepath: Any, *_: Any, **__: Any) -> None:
        """A save in the middle of an epoch resumes from that epoch's start."""
        steps = self._epochs.num_batches if self._epochs else None
        is_over = self._is_pass_over or self._steps_in_epoch >= (steps or float("inf"))
        self.on_save(
            filepath, epoch=self._epoch + is_over, step=this.step, first_rate=self._first_rate
        )

    def _enumerate(self, real: Any, epochs: Any) -> Iterator[Any]:
        if not self._awaits_pass or epochs is getattr(self.trainer, "_eval_epoch_iterator", None):
            return real(epochs)  # type: ignore[no-any-return]
        return self._steps(real, epochs)

    def _steps(self, real: Any, epochs: Any) -> Iterator[Any]:
        """Keras's steps of one epoch, each as its first and last number, and an iterator of data."""
        self._epochs, self._awaits_pass = epochs, False
        steps = real(epochs)
        if self.saved:
            faults.guarded(self._resume)(steps)
            yield from self._pretend_step()
        else:
            self._continues_pass = bool(epochs.steps_per_epoch and epochs._steps_seen)
            self._known_batches = epochs._num_batches
            self.position.before_pass()
        for *numbers, data in steps:
            is_seen = self._backend != "tensorflow"
            yield *numbers, batches.Counted(data, self.position) if is_seen else data
            faults.guarded(self._after_step)()
        self._is_pass_over = True

    def _after_step(self) -> None:
        steps = self._epochs.steps_per_execution
        if self._backend == "tensorflow":  # its graph draws the batches, unseen
            self.position.count += steps
        this.count_step(this.step + steps)
        self.offer_snapshot()

    # Saving.

    def progress(self) -> dict[str, Any]:
        as_array = sys.modules["keras"].ops.convert_to_numpy
        reasons = []
        if self._continues_pass:
            reasons.append("with `steps_per_epoch`, its data goes on from an earlier epoch")
        if getattr(self._epochs.data_adapter, "enqueuer", None):
            reasons.append("its PyDataset has workers, whose random state is not saved")
        return {
            "epoch": self._epoch,
            "steps_in_epoch": self._steps_in_epoch,
            "is_pass_over": self._is_pass_over,
            "batches": (self._known_batches, self._epochs._num_batches),
            "continues_pass": self._continues_pass,
            "logs": {
                name: float(as_array(one)) for name, one in self._logs.items() if _is_number(one)
            },
            "small": [as_array(one).copy() for one in self._small_variables()],
            "trainable": [one.trainable for one in self.trainer.weights],
            "first_rate": self._first_rate,
            "inexact_because": reasons,
        }

    def write(self, folder: str, progress: dict[str, Any]) -> str | None:
        self._sync()
        self.trainer.save_weights(f"{folder}/{_FILE}")
        return _FILE

    # Resuming.

    def _load(self, first_rate: float | None) -> None:
        self.trainer.load_weights(self.source)
        if first_rate and self._first_rate not in (None, first_rate):  # an argument has changed
            optimizer = self.trainer.optimizer
            optimizer.learning_rate = optimizer.learning_rate * (self._first_rate / first_rate)

    def _resume(self, steps: Any) -> None:
        assert self.saved is not None
        progress, epochs = self.saved["progress"], self._epochs
        self._steps_in_epoch, self._logs = progress["steps_in_epoch"], progress["logs"]
        self._continues_pass = progress["continues_pass"]
        self._known_batches, batches_now = progress["batches"]
        reasons = []
        if epochs._num_batches is not None:
            reasons += batches.rescale(self.saved["position"], batches_now, epochs._num_batches)
            self._known_batches = batches_now = epochs._num_batches
        epochs._num_batches = self._known_batches

        def start() -> Iterator[Any]:
            draws = 1 if self._backend == "jax" else epochs.steps_per_execution
            return (one for *_, data in chain([next(steps)], steps) for one in islice(data, draws))

        def end_pass() -> None:
            if progress["is_pass_over"]:
                if self._known_batches or epochs.steps_per_epoch:
                    next(steps, None)
                else:  # it had found the end by running out of data
                    epochs.data_adapter.on_epoch_end()
                steps.close()

        reasons += self.position.replay(self.saved["position"], start, end_pass)
        epochs._num_batches = batches_now
        self._load(progress["first_rate"])
        keras = sys.modules["keras"]
        if len(self._small_variables()) < len(progress["small"]):
            keras.src.random.seed_generator.global_seed_generator()
        for variable, value in zip(self._small_variables(), progress["small"]):
            variable.assign(value)
        if not self.has_new_arguments:
            for variable, is_trainable in zip(self.trainer.weights, progress["trainable"]):
                variable.trainable = is_trainable
        self.finish_resume(self.saved["step"], reasons)

    def _pretend_step(self) -> Iterator[Any]:
        """`fit` needs the logs of a step at the epoch's end, which may come next."""
        model, real = self.trainer, self.trainer.train_function
        if self._backend == "jax":
            model.train_function = lambda state, _: (self._logs, state)
        else:
            model.train_function = lambda _: self._logs
        self._is_pretending = True
        yield 0, 0, repeat(None)
        model.train_function, self._is_pretending = real, False


def _fixed_rate(optimizer: Any) -> float | None:
    """None if it has a schedule, which is not saved."""
    rate = getattr(optimizer, "_learning_rate", None)
    return float(rate.numpy()) if hasattr(rate, "assign") else None


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and not len(getattr(value, "shape", ()))
