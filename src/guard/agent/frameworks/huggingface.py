"""Hugging Face's Trainer, and those built on it, such as TRL's.

A snapshot is taken after a step and whatever logging, evaluation and saving follow it. One that is
taken in that evaluation notes that they are still to do, and a resume does them first.
"""

from __future__ import annotations

import copy
import inspect
import math
import sys
import time
from collections.abc import Iterator
from functools import cache
from typing import Any

from .. import faults
from ..trainer import this
from . import batches, calls, hyperparameters, variables

_AFTER_STEP = "_maybe_log_save_evaluate"
_SHARDED = {
    "is_fsdp_enabled": "FSDP",
    "is_fsdp_xla_enabled": "FSDP",
    "is_deepspeed_enabled": "DeepSpeed",
    "is_distributed_loading_by_transformers": "a sharded model",
}
_GIVEN = ("model", "data_collator", "eval_dataset", "compute_metrics", "compute_loss_func")
_TOTALS = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step", "current_flos")


def attach(module: Any) -> None:
    calls.attach(module.Trainer, "train", Train)


class Train(calls.Call):
    framework = "transformers"

    def prepare(self) -> None:
        trainer = self.trainer
        self._epoch = 0
        self._is_epoch_over = False  # whether `on_epoch_end` has been called
        self._logged: dict[str, Any] = {}  # the last arguments of _AFTER_STEP
        self._is_after_step = False
        self._is_from_snapshot = bool(self.saved)
        self._resumed_batches: Iterator[Any] | None = None
        self._skips_epoch_end = False
        self.hooks.replace(trainer.callback_handler, "call_event", self._call_event)
        self.hooks.replace(trainer, "get_batch_samples", self._get_batch_samples)
        self.hooks.replace(trainer, _AFTER_STEP, self._after_step)
        self.hooks.replace(trainer, "_evaluate", self._evaluate)
        self.hooks.watch(trainer, "_load_optimizer_and_scheduler", before=self.note_optimizers)
        for attribute, name in _SHARDED.items():
            if getattr(trainer, attribute, False):
                self.problem = f"it uses {name}"
        if self.arguments.get("trial") is not None:
            self.problem = "it is a hyperparameter search"
        self.begin(trainer.args.to_dict())
        callbacks = [
            one
            for one in trainer.callback_handler.callbacks
            if hasattr(one, "from_state") or not type(one).__module__.startswith("transformers.")
        ]
        given = {name: getattr(trainer, name, None) for name in _GIVEN}
        self.follow(given | {"trainer": trainer} | variables.named(callbacks))
        if self.source:
            self.arguments["resume_from_checkpoint"] = self.source
        if self.saved:
            for name in ("_load_rng_state", "_load_callback_state"):
                self.hooks.replace(trainer, name, lambda *_: None)

    def weights(self) -> list[Any]:
        return list(self.trainer.model.parameters())

    def left_out(self) -> list[Any]:
        return [self.trainer.train_dataset, self.trainer.lr_scheduler, self.trainer.optimizer]

    def optimizer_settings(self) -> hyperparameters.Settings:
        return hyperparameters.holders([self.trainer.optimizer], [self.trainer.lr_scheduler])

    def _loader(self) -> Any:
        return self.trainer.callback_handler.train_dataloader

    def done_fraction(self) -> float | None:
        state = self.trainer.state
        return state.global_step / state.max_steps if state.max_steps else None

    # Hooks.

    def _call_event(self, real: Any, event: str, *arguments: Any, **named: Any) -> Any:
        if self._skips_epoch_end and event in ("on_epoch_begin", "on_epoch_end"):
            self._skips_epoch_end = event != "on_epoch_end"
            return arguments[-1]
        control = real(event, *arguments, **named)
        faults.guarded(self._on_event)(event, named.get("logs"))
        if event == "on_train_begin" and self.saved and not self._resumes_in_epoch():
            self._resume()
            return self.trainer.control
        return control

    def _on_event(self, event: str, logs: Any) -> None:
        state = self.trainer.state
        if event == "on_step_end":
            self._epoch = math.ceil(state.epoch) - 1
            this.count_step(state.global_step)
        elif event == "on_prediction_step":
            self.offer_in_evaluation()
        elif event == "on_log":
            self.on_metrics(state.global_step, logs)
        elif event == "on_save":
            self.on_save(f"{self.trainer.args.output_dir}/checkpoint-{state.global_step}")
        elif event == "on_epoch_end":
            self._is_epoch_over, self._resumed_batches = True, None
        elif event == "on_epoch_begin":
            self._is_epoch_over = False
            self.position.before_pass([self._loader()])
        elif event == "on_train_begin":
            self.note_optimizers()
            self.follow({"optimizer": getattr(self.trainer.optimizer, "optimizer", None)})
            this.step = state.global_step
            if self.source:  # the checkpoint has put back how often it logs, evaluates and saves
                state.compute_steps(self.trainer.args, state.max_steps)
            if self.source and not self.saved:
                self.finish_resume(state.global_step)

    def _get_batch_samples(self, real: Any, iterator: Any, *arguments: Any, **named: Any) -> Any:
        if (self.saved and self._resume()) or self._skips_epoch_end:
            return [], None
        counted = self.position.counted(self._resumed_batches or iterator)
        return real(counted, *arguments, **named)

    def _after_step(self, real: Any, *arguments: Any, **named: Any) -> Any:
        self._logged = dict(zip(_parameters(real.__func__)[1:], arguments)) | named
        self._is_after_step = True
        result = real(*arguments, **named)
        self._is_after_step = False
        if self.position.count:
            faults.guarded(self.offer_snapshot)()
        return result

    def _evaluate(self, real: Any, *arguments: Any, **named: Any) -> Any:
        if not self._is_after_step:  # `eval_on_start`
            return {} if self._is_from_snapshot else real(*arguments, **named)
        faults.guarded(self.before_evaluation)()
        metrics = real(*arguments, **named)
        self.after_evaluation()
        return metrics

    # Saving.

    def progress(self) -> dict[str, Any]:
        trainer = self.trainer
        state = copy.copy(trainer.state)
        state.log_history = [*state.log_history]
        numbers = {name: self._logged.get(name) for name in ("grad_norm", "learning_rate")}
        evaluated = getattr(trainer, "_eval_dataloaders", {}).values()
        return {
            "state": state,
            "log_history": state.log_history,  # its own file sorts each line's keys
            "control": dict(vars(trainer.control)),
            "epoch": self._epoch,
            "is_epoch_over": self._is_epoch_over,
            "layout": self._layout(),
            "loss": self._logged["tr_loss"].clone(),
            "totals": {name: vars(trainer)[name] for name in _TOTALS if name in vars(trainer)},
            "logged": numbers,
            "inexact_because": batches.worker_reasons([*evaluated]),
        }

    def _layout(self) -> tuple[int | None, int, int]:
        """The batches in an epoch if that is known, those in a step, and their size."""
        args = self.trainer.args
        try:
            length = len(self._loader())
        except TypeError:
            length = None
        return length, args.gradient_accumulation_steps, args.train_batch_size

    def write(self, folder: str, progress: dict[str, Any]) -> str | None:
        """As `_save_checkpoint` does, less its upload and rotation."""
        trainer, state = self.trainer, progress.pop("state")
        if not trainer.args.should_save:
            return None
        name = f"checkpoint-{state.global_step}"
        path = f"{folder}/{name}"
        try:
            trainer.save_model(path, _internal_call=True)
        except RuntimeError:  # safetensors refuses tied weights in a model of the script's own
            sys.modules["torch"].save(trainer.model.state_dict(), f"{path}/pytorch_model.bin")
        trainer._save_optimizer_and_scheduler(path)
        if getattr(trainer.accelerator, "scaler", None):
            trainer._save_scaler(path)
        trainer._save_rng_state(path)
        state.save_to_json(f"{path}/trainer_state.json")
        return name

    # Resuming.

    def _resumes_in_epoch(self) -> bool:
        """Whether Trainer takes the step that it has loaded to be in the middle of an epoch."""
        length, accumulated, _ = self._layout()
        state = self.trainer.state
        steps = state.max_steps if length is None else math.ceil(length / accumulated)
        return bool(state.global_step % steps)

    def _resume(self) -> bool:
        """Restore the state, and do what was left of that step. Returns whether the epoch ends."""
        trainer, progress = self.trainer, self.saved["progress"]
        is_in_epoch = self._resumes_in_epoch()
        with faults.contained():
            loss = self._restore_trainer(progress, is_in_epoch)
        self._finish_step(progress, loss)
        if not is_in_epoch and not self._is_epoch_over:
            handler = trainer.callback_handler
            trainer.control = handler.on_epoch_end(trainer.args, trainer.state, trainer.control)
            self._finish_step(progress, loss)
        control = trainer.control
        if is_in_epoch and self._is_epoch_over:
            control.should_epoch_stop = self._skips_epoch_end = True
        elif not is_in_epoch:
            self._skips_epoch_end = control.should_training_stop
        return bool(control.should_training_stop or control.should_epoch_stop)

    def _restore_trainer(self, progress: dict[str, Any], is_in_epoch: bool) -> Any:
        trainer = self.trainer
        self._epoch, self._is_epoch_over = progress["epoch"], progress["is_epoch_over"]
        reasons = self._replay(progress)
        if not is_in_epoch:
            self._resumed_batches = None
        if not self.has_saved_weights():  # a callback has changed them again
            trainer._load_from_checkpoint(self.source)
        vars(trainer.control).update(progress["control"])
        trainer.state.log_history = progress["log_history"]
        loss = progress["loss"].to(trainer.args.device)
        if hasattr(trainer, "_tr_loss"):
            vars(trainer).update(progress["totals"])
            loss = trainer._tr_loss.copy_(loss)
        self.finish_resume(trainer.state.global_step, reasons)
        return loss

    def _replay(self, progress: dict[str, Any]) -> list[str]:
        """Trainer's own skipping leaves out the random state of the loader and its workers."""
        length, accumulated, _ = self._layout()
        position, step = self.saved["position"], self.trainer.state.global_step
        earlier_steps = self._epoch * math.ceil((length or 0) / accumulated)
        if progress["layout"] != self._layout():
            return [batches.OTHER_BATCHES]
        if self.trainer.args.ignore_data_skip:
            return ["`ignore_data_skip` has its epoch start again"]
        if step != earlier_steps + math.ceil(position["count"] / accumulated):
            return ["its place in the data is only worked out from its step"]

        def start() -> Any:
            loader = self._loader()
            shard = getattr(loader, "batch_sampler", None)
            for one in (loader, getattr(shard, "batch_sampler", None)):
                getattr(one, "set_epoch", lambda _: None)(self._epoch)
            self._resumed_batches = iter(loader)
            return self._resumed_batches

        return self.position.replay(position, [self._loader()], start)

    def _finish_step(self, progress: dict[str, Any], loss: Any) -> None:
        method = getattr(self.trainer, _AFTER_STEP)
        known = progress["logged"] | {
            "tr_loss": loss,
            "model": self.trainer.model_wrapped,
            "epoch": self._epoch,
            "ignore_keys_for_eval": self.arguments.get("ignore_keys_for_eval"),
            "start_time": time.time(),
        }
        method(**{name: known.get(name) for name in _parameters(method.__func__)[1:]})


@cache
def _parameters(function: Any) -> list[str]:
    """Those of Trainer's own method, if a subclass's takes whatever it is given."""
    parameters = inspect.signature(function).parameters.values()
    if any(one.kind is one.VAR_POSITIONAL for one in parameters):
        return _parameters(getattr(sys.modules["transformers.trainer"].Trainer, _AFTER_STEP))
    return [one.name for one in parameters if one.kind is not one.VAR_KEYWORD]
