"""Lightning, by either of its names.

A snapshot is taken after a step, before any validation that follows it. Lightning's own restart
would skip that validation and begin the epoch's data again. So on a resume its loops are entered
as if that step had just been taken.
"""

from __future__ import annotations

import copy
import dataclasses
import inspect
import sys
from collections.abc import Iterator
from itertools import repeat, takewhile
from typing import Any

from .. import faults, protocol
from ..trainer import this
from . import batches, calls, hyperparameters, variables

_FILE = "snapshot.ckpt"
_SHARDED = {
    "FSDP": "FSDP",
    "DeepSpeed": "DeepSpeed",
    "ModelParallel": "a sharded model",
    "XLA": "XLA",
}
_LAST_SAVE = ("_last_global_step_saved", "_last_checkpoint_saved")
_SETTINGS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision")


def attach(module: Any) -> None:
    if hasattr(module.Trainer, "_fit_impl"):  # unlike `fit`, it runs in each rank's process
        calls.attach(module.Trainer, "_fit_impl", Fit)
    connectors = sys.modules.get(f"{module.__name__}.trainer.connectors.signal_connector")
    connector: Any = getattr(connectors, "_SignalConnector", None)
    if real := getattr(connector, "_valid_signals", None):  # it resets these when it ends
        own = {protocol.REQUEST_SIGNAL, protocol.STACK_SIGNAL}
        connector._valid_signals = staticmethod(lambda: real() - own)


class Fit(calls.Call):
    framework = "lightning"

    def prepare(self) -> None:
        trainer = self.trainer
        base = next(kind for kind in type(trainer).__mro__ if "_fit_impl" in vars(kind))
        self._package = sys.modules[base.__module__.removesuffix(".trainer.trainer")]
        self._loop = trainer.fit_loop.epoch_loop
        self._is_running = False  # not yet, while a learning rate is searched for, say
        self._has_begun = False
        connector = trainer._checkpoint_connector
        self.hooks.watch(connector, "_restore_modules_and_callbacks", before=self._before_loading)
        self.hooks.watch(connector, "restore_training_state", before=self._note_optimizers)
        self.hooks.watch(trainer, "_run_stage", before=self._before_running)
        self.hooks.watch(
            trainer, "save_checkpoint", after=lambda filepath, *_, **__: self.on_save(filepath)
        )
        self.hooks.watch(trainer._logger_connector, "log_metrics", before=self._on_log)
        self.hooks.replace(self._loop, "advance", self._advance)
        self.hooks.watch(self._loop.val_loop, "run", self._before_validation, self.after_evaluation)
        self.hooks.watch(self._loop.val_loop, "reset", before=self._follow_validation_data)
        self.hooks.replace(self._loop.val_loop, "_evaluation_step", self._validation_step)
        fetchers = sys.modules[f"{self._package.__name__}.loops.fetchers"]
        self.hooks.replace(fetchers._PrefetchDataFetcher, "__iter__", self._start_pass)
        self.hooks.replace(fetchers._PrefetchDataFetcher, "__next__", self._draw)
        for kind in type(trainer.strategy).__mro__:
            for word, name in _SHARDED.items():
                if word in kind.__name__:
                    self.problem = f"it uses {name}"
        if self.source:
            self._prepare_resume()

    def weights(self) -> list[Any]:
        return list(self.trainer.lightning_module.parameters())

    def left_out(self) -> list[Any]:
        trainer, kinds = self.trainer, self._package.callbacks
        output = (kinds.ProgressBar, kinds.Checkpoint)
        return [
            *(trainer, *trainer.loggers, *_loaders(trainer.fit_loop)),
            *(config.scheduler for config in trainer.lr_scheduler_configs),
            *(callback for callback in trainer.callbacks if isinstance(callback, output)),
        ]

    def optimizer_settings(self) -> hyperparameters.Settings:
        schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
        return hyperparameters.holders(self.trainer.optimizers, schedulers)

    def done_fraction(self) -> float | None:
        trainer, fractions = self.trainer, []
        if trainer.max_steps > 0:
            fractions.append(trainer.global_step / trainer.max_steps)
        if (trainer.max_epochs or 0) > 0 and 0 < trainer.num_training_batches < float("inf"):
            in_epoch = self._loop.batch_progress.current.completed / trainer.num_training_batches
            fractions.append(min(1.0, (trainer.current_epoch + in_epoch) / trainer.max_epochs))
        return max(fractions, default=None)

    def is_signalled(self) -> bool:
        return bool(self.trainer.received_sigterm)

    # Hooks.

    def _before_loading(self, *_: Any, **__: Any) -> None:
        if self._has_begun:
            return
        self._has_begun, trainer, model = True, self.trainer, self.trainer.lightning_module
        if "dataloader_iter" in inspect.signature(model.training_step).parameters:
            self.problem = "its `training_step` draws its own batches"
        found = {name: getattr(trainer, name, None) for name in _SETTINGS}
        self.begin({**found, **getattr(trainer.datamodule, "hparams", {}), **model.hparams})
        left_out = set(map(id, self.left_out()))
        callbacks = variables.named(one for one in trainer.callbacks if id(one) not in left_out)
        self.follow({"model": model, "datamodule": trainer.datamodule} | callbacks)

    def _note_optimizers(self) -> None:
        self.note_optimizers()
        self.follow(variables.named(self.trainer.optimizers))

    def _follow_validation_data(self) -> None:
        self.follow(variables.named(_loaders(self._loop.val_loop)))

    def _before_running(self) -> None:
        self._is_running, this.step = True, self.trainer.global_step
        if self.source and not self.saved:
            self.finish_resume(this.step)

    def _on_log(self, metrics: dict[str, Any], step: int | None = None) -> None:
        """With no logger, nothing else would wait for a GPU to give the values."""
        is_at_hand = self.trainer.loggers or self.trainer.strategy.root_device.type == "cpu"
        if self._is_running and is_at_hand and step is None:  # a validation counts its own steps
            self.on_metrics(self._loop._batches_that_stepped, metrics)

    def _start_pass(self, real: Any, fetcher: Any) -> Any:
        if fetcher is self.trainer.fit_loop._data_fetcher:
            self.position.before_pass(_loaders(self.trainer.fit_loop))
        return real(fetcher)

    def _draw(self, real: Any, fetcher: Any) -> Any:
        if fetcher is not self.trainer.fit_loop._data_fetcher:
            return real(fetcher)
        self.position.before_draw()
        drawn = real(fetcher)
        self.position.after_draw(drawn[0])
        return drawn

    def _advance(self, real: Any, fetcher: Any) -> None:
        if not self._is_running:
            real(fetcher)
        elif self.saved:
            faults.guarded(self._resume)(fetcher)
        else:
            real(fetcher)
            self._offer(self._after_batch)

    def _after_batch(self) -> None:
        if self.trainer.global_step != this.step:
            this.count_step(self.trainer.global_step)
            self.offer_snapshot()

    def _before_validation(self) -> None:
        if self._is_running and not self.trainer.sanity_checking:
            self.before_evaluation()

    def _validation_step(self, real: Any, *arguments: Any, **named: Any) -> None:
        real(*arguments, **named)
        self._offer(self.offer_in_evaluation)

    def _offer(self, offer: Any) -> None:
        """Once stopped, Lightning would still validate and save before it acts on the signal."""
        was_asked = this.request is not None
        faults.guarded(offer)()
        if was_asked and this.request is None and self.is_signalled():
            raise self._package.utilities.exceptions.SIGTERMException

    # Saving.

    def progress(self) -> dict[str, Any]:
        trainer, loop = self.trainer, self._loop
        is_automatic = trainer.lightning_module.automatic_optimization
        has_gradients = not is_automatic or loop._should_accumulate()
        weights = self.weights() if has_gradients else []
        reasons = batches.worker_reasons(_loaders(loop.val_loop))
        if self._has_stateful_loader():
            reasons.append("its loader restores its own position, which guard cannot check")
        if getattr(trainer, "_val_check_time_interval", None):
            reasons.append("it validates by the clock")
        return {
            "loop": copy.deepcopy(trainer.fit_loop.state_dict()),
            "batches": trainer.num_training_batches,
            "accumulated": trainer.accumulate_grad_batches,
            "should_stop": trainer.should_stop,
            "has_validation_data": bool(_loaders(loop.val_loop)),
            "gradients": [weight.grad for weight in weights],
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "sums": {key: _sum_state(one) for key, one in loop._results.items()},
            "folders": [getattr(one, "dirpath", None) for one in trainer.checkpoint_callbacks],
            "last_saves": [
                {name: value for name, value in vars(one).items() if name in _LAST_SAVE}
                for one in trainer.checkpoint_callbacks
            ],
            "inexact_because": reasons,
        }

    def _has_stateful_loader(self) -> bool:
        return any(hasattr(loader, "load_state_dict") for loader in _loaders(self.trainer.fit_loop))

    def write(self, folder: str, progress: dict[str, Any]) -> str | None:
        """Not through `save_checkpoint`, whose plugins may upload, and which copies it in RAM."""
        checkpoint = self.trainer._checkpoint_connector.dump_checkpoint(False)
        checkpoint["loops"]["fit_loop"] = progress.pop("loop")
        if not self.trainer.is_global_zero:
            return None
        sys.modules["torch"].save(checkpoint, f"{folder}/{_FILE}")
        return _FILE

    # Resuming.

    def _prepare_resume(self) -> None:
        trainer = self.trainer
        self.arguments["ckpt_path"] = self.source
        if "weights_only" in inspect.signature(trainer._fit_impl).parameters:
            self.arguments["weights_only"] = False  # the run wrote it
        if not self.saved:
            return
        source = self.source

        def load(real: Any, path: Any, *arguments: Any, **named: Any) -> Any:
            if path != source:
                return real(path, *arguments, **named)
            return sys.modules["torch"].load(path, map_location="cpu", weights_only=False)

        self.hooks.replace(trainer.strategy, "load_checkpoint", load)
        self.hooks.watch(
            trainer._checkpoint_connector, "restore_callbacks", before=self._keep_folders
        )
        for loop in (trainer.fit_loop, self._loop):  # that step may have been the last
            self.hooks.set(type(loop), "done", self._not_before_resume(type(loop).done))

    def _not_before_resume(self, done: Any) -> property:
        return property(lambda loop: not self.saved and done.fget(loop))

    def _keep_folders(self) -> None:
        """In a logger's next `version_N`, ModelCheckpoint would forget its best so far."""
        progress = self.saved["progress"]
        for callback, folder, last_save in zip(
            self.trainer.checkpoint_callbacks, progress["folders"], progress["last_saves"]
        ):
            if folder and not (self.has_new_arguments and "version_" not in str(folder)):
                vars(callback).update(last_save, dirpath=folder)

    def _resume(self, fetcher: Any) -> None:
        trainer, loop, progress = self.trainer, self._loop, self.saved["progress"]
        for one in (trainer.fit_loop, loop, loop.val_loop):
            one._restarting = False
        if progress["has_validation_data"]:
            trainer.validating = True
            loop.val_loop.setup_data()
            trainer.training = True
            self._follow_validation_data()
        position, current = self.saved["position"], loop.batch_progress.current
        position["count"] = current.ready
        reasons = batches.rescale(position, progress["batches"], trainer.num_training_batches)
        vars(current).update(dict.fromkeys(vars(current), position["count"]))
        if not self._has_stateful_loader():
            reasons += self.position.replay(
                position, _loaders(trainer.fit_loop), lambda: _new_pass(fetcher)
            )
        if not self.has_new_arguments:
            trainer.accumulate_grad_batches = progress["accumulated"]
        trainer.should_stop = progress["should_stop"]
        for weight, gradient in zip(self.weights(), progress["gradients"]):
            weight.grad = gradient
        trainer._logger_connector._callback_metrics.update(progress["metrics"])
        trainer._logger_connector._first_loop_iter = False
        for key, state in progress["sums"].items():
            self._restore_sum(key, state)
        if bar := trainer.progress_bar_callback:
            bar.on_train_epoch_start(trainer, trainer.lightning_module)
        self.finish_resume(trainer.global_step, reasons)

    def _restore_sum(self, key: str, state: dict[str, Any]) -> None:
        results = self._loop._results
        module = sys.modules[type(results).__module__]
        meta = state["meta"]
        meta.sync = module._Sync(fn=self.trainer.strategy.reduce, **state["sync"])
        metric = results[key] = module._ResultMetric(meta, state["is_tensor"])
        vars(metric).update(state["fields"])
        if not state["is_tensor"]:
            metric.value = self.trainer.lightning_module.get_submodule(meta.metric_attribute)


def _loaders(loop: Any) -> list[Any]:
    return list(getattr(loop._combined_loader, "flattened", ()))


def _new_pass(fetcher: Any) -> Iterator[Any]:
    """Each `iter` of a fetcher starts it again."""
    iter(fetcher)
    return (next(fetcher)[0] for _ in takewhile(lambda _: not fetcher.done, repeat(None)))


def _sum_state(metric: Any) -> dict[str, Any]:
    """What `self.log` has added up in this epoch. A scheduler or an early stop may depend on it."""
    names = ["has_reset", "_update_count", "_forward_cache"]
    if metric.is_tensor:
        names += ["value", "cumulated_batch_size"]
    sync = metric.meta.sync
    return {
        "meta": dataclasses.replace(metric.meta, _sync=None),
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only, "_op": sync.op},
        "is_tensor": metric.is_tensor,
        "fields": {name: vars(metric)[name] for name in names if name in vars(metric)},
    }
