"""One `train()` or `fit()` of a framework: what is done alike for all of them.

Each framework's module has a subclass of Call, and gives it to `attach`. A snapshot is the
framework's own checkpoint and, beside it, a file with what that leaves out.
"""

from __future__ import annotations

import inspect
import os
import pickle
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import partial, wraps
from typing import Any

from .. import faults, identity, kept_files, project, reports, resume, seeds, settings
from ..loops import libraries, source
from ..trainer import Unsavable, this
from . import batches, call_sites, digests, hyperparameters, variables
from .hooks import Hooks

_STATE_FILE = "guard.state"
_NEGLIGIBLE_S, _MAX_SHARE = 0.1, 0.005

_ended: dict[str, Any] = {}  # by key, the digest of the weights that each earlier call ended with
_has_resumed = False


def attach(owner: type, name: str, kind: type[Call]) -> None:
    """Make each call of this method a Call."""
    real = getattr(owner, name)

    @wraps(real)
    def method(*arguments: Any, **named: Any) -> Any:
        call = kind.of(real, arguments, named)
        if call is None:
            return real(*arguments, **named)
        with call.running():
            return real(*call.given.args, **call.given.kwargs)

    setattr(owner, name, method)


class Call(ABC):
    framework = ""

    def __init__(self, given: inspect.BoundArguments) -> None:
        self.trainer = given.args[0]  # the object whose method was called
        self.given, self.arguments = given, given.arguments  # `prepare` may change them
        self.hooks, self.position = Hooks(), batches.Position()
        self.variables = variables.Variables(lambda: [*self.weights(), *self.left_out()])
        self.problem: str | None = None  # why it cannot save a snapshot
        self.source: str | None = None  # the checkpoint to resume from, until that is done
        self.saved: dict[str, Any] = {}  # until then too: what `_capture` gave, for a snapshot
        self.facts: dict[str, Any] = {}  # or what `on_save` was given, for the script's own
        self._key = call_sites.current_key()
        self._globals = variables.project_globals()
        self._part: dict[str, Any] | None = None
        self._inputs: dict[str, str] = {}  # its files' digests and its numeric settings
        self._first_settings: hyperparameters.Settings = []
        self._before_evaluation: dict[str, Any] | None = None
        self._captured_s = time.monotonic()  # when that was last taken
        self._is_saving = False

    # For each framework to say.

    @abstractmethod
    def prepare(self) -> None:
        """Add hooks, and pass `source` to the framework if there is one."""

    @abstractmethod
    def weights(self) -> list[Any]:
        """The model's parameters, which the framework's checkpoint has."""

    def left_out(self) -> list[Any]:
        """The objects that `variables` must not follow."""
        return []

    @abstractmethod
    def optimizer_settings(self) -> hyperparameters.Settings:
        """The live dicts that hold its learning rates and schedules."""

    @abstractmethod
    def progress(self) -> dict[str, Any]:
        """What else a resume needs. It may have `inexact_because`, and must not change later."""

    @abstractmethod
    def write(self, folder: str, progress: dict[str, Any]) -> str | None:
        """Save the framework's checkpoint, and return its name. None if another rank does."""

    @abstractmethod
    def done_fraction(self) -> float | None:
        """How much of its training is done, if that is known."""

    def is_signalled(self) -> bool:
        """Whether the framework's handler has had the stop signal."""
        return False

    # Beginning and ending.

    @classmethod
    def of(cls, real: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """None for one inside another, or with arguments that the framework will refuse."""
        try:
            given = inspect.signature(real).bind(*arguments, **named)
        except TypeError:
            return None
        return None if this.framework else faults.guarded(lambda: cls(given)._find_source())()

    def _find_source(self) -> Call:
        found, checkpoint = None, resume.plan.get("checkpoint")
        if resume.parts and not _has_resumed:
            found = resume.take_part()
        elif checkpoint and not resume.has_finished():
            found = call_sites.find_save(checkpoint)
        if found is None:
            return self
        resume.set_pending()
        if self._key in found.get("earlier_calls", ()):
            reports.warn("retraining", resume.RETRAINING)
        elif self._key != found.get("call"):
            resume.refuse("the line that starts its training, or a loop around it, has changed")
        elif checkpoint:
            self.source, self.facts = checkpoint, found
            kept_files.put_back(identity.others())  # the set-up may have deleted that too
        else:
            holder = next(part for part in [found, *resume.parts] if part["checkpoint"])
            self._part, self.source = found, f"{holder['folder']}/{holder['checkpoint']}"
            with open(f"{found['folder']}/{_STATE_FILE}", "rb") as file:
                torch = sys.modules.get("torch")
                self.saved = torch.load(file, weights_only=False) if torch else pickle.load(file)
        return self

    def running(self) -> Hooks:
        this.framework, this.on_request = self.framework, lambda: None
        self.hooks.callback(self._end)
        faults.guarded(self.prepare)()
        if faults.is_off:
            self.hooks.close()
        return self.hooks

    def begin(self, found: Mapping[str, Any]) -> None:
        """Tell guard that training begins, and what its settings are. Call once ranks are known."""
        if self.hooks.lacks_a_method:
            self.problem = f"guard does not know this version of {self.framework}"
        this.step, this.substep, this.stepped_s = 0, 0, 0.0
        this.done_fraction = faults.guarded(self.done_fraction)
        this.begin(self.framework, self.problem)
        if self.problem and self.saved:
            resume.refuse(self.problem)
        if self.problem:
            this.on_request = partial(_decline, self.problem)
        if not _ended and project.rank_and_world_size()[0] == 0:
            settings.report(found)
        numbers = {f"`{k}`": repr(v) for k, v in found.items() if type(v) in (bool, int, float)}
        self._inputs = source.code_digests() | numbers

    def follow(self, roots: dict[str, Any]) -> None:
        """From now on, a change in these or in the project's modules is state."""
        if not self.problem:
            self.variables.add(roots | self._globals)

    def note_optimizers(self, *_: Any) -> None:
        """Call once they have been made, before any is loaded."""
        if not (self._first_settings or self.problem):
            self._first_settings = hyperparameters.copy_of(self.optimizer_settings())

    def _end(self) -> None:
        with faults.contained():
            has_weights = this.stepped_s and not (self.problem or faults.is_off)
            _ended[self._key] = digests.of_weights(self.weights()) if has_weights else None
            if this.stepped_s:
                this.send_progress(this.done_fraction())
            this.on_request = partial(_decline, "its training had ended")
            this.on_request()
        if self.source and sys.exc_info()[0] is None:
            resume.refuse(f"guard does not know how this version of {self.framework} resumes")
        this.framework, this.done_fraction = None, lambda: None
        vars(self).clear()  # the script may be about to free its model

    # Reports.

    def on_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        if project.rank_and_world_size()[0] == 0 and (found := numbers_in(values)):
            reports.send("metrics", step=step, values=found)

    def on_save(self, path: Any, progress: Any = None) -> None:
        """The script has saved a checkpoint. A resume from it has `progress` in its `facts`."""
        if not self._is_saving and isinstance(path, (str, os.PathLike)):
            facts = {"call": self._key, "earlier_calls": _ended, "settings": self._first_settings}
            call_sites.record_save(os.fspath(path), progress=progress, **facts)
            if project.rank_and_world_size()[0] == 0 and os.path.exists(path):
                this.report_save(path)

    # Saving.

    def offer_snapshot(self) -> None:
        """Call where a snapshot can be taken, at the same places on every rank."""
        if self._is_due():
            this.save(self._write_part, self.is_signalled)

    def before_evaluation(self) -> None:
        """A snapshot during an evaluation has the state from here. A resume evaluates again.

        If taking that state would slow the run, a request waits for the evaluation's end instead.
        """
        affordable_s = max(_NEGLIGIBLE_S, _MAX_SHARE * (time.monotonic() - self._captured_s))
        can_save = this.step and not (self.problem or self.source)
        self._before_evaluation = None
        if can_save and self.variables.cost_s <= affordable_s:
            self._before_evaluation, self._captured_s = self._capture(), time.monotonic()

    def offer_in_evaluation(self, *_: Any) -> None:
        state = self._before_evaluation
        if state is None or not self._is_due():
            return
        if state["weights"] == digests.of_weights(self.weights()):
            this.save(partial(self._write_part, state=state), self.is_signalled)
        else:  # an average has been swapped in, say
            self._before_evaluation = None

    def after_evaluation(self, *_: Any, **__: Any) -> None:
        self._before_evaluation = None

    def _is_due(self) -> bool:
        this.substep += 1
        return this.request is not None and not self.problem and this.is_snapshot_due()

    def _capture(self) -> dict[str, Any]:
        return {
            "step": this.step,
            "settings": self._first_settings,
            "random": seeds.current_state(),
            "weights": digests.of_weights(self.weights()),
            "is_trained": [getattr(one, "requires_grad", None) for one in self.weights()],
            "variables": self.variables.changes(),
            "position": self.position.state(),
            "progress": self.progress(),
        }

    def _write_part(self, folder: str, state: dict[str, Any] | None = None) -> dict[str, Any]:
        kept_files.flush_open_files()
        state = state or self._capture()
        state = state | {"progress": dict(state["progress"])}  # `write` may take from it
        reasons = state["progress"].get("inexact_because") or [
            *variables.unsaved(state["variables"]),
            *batches.unsaved(state["position"]),
        ]
        reasons += libraries.ddp_reasons()
        self._is_saving = True
        try:
            checkpoint = self.write(folder, state["progress"])
        finally:
            self._is_saving = False
        with open(f"{folder}/{_STATE_FILE}", "wb") as file:
            torch = sys.modules.get("torch")  # pickle would copy each tensor in RAM
            (torch.save if torch else pickle.dump)(state, file)
        return {
            "call": self._key,
            "earlier_calls": _ended,
            "entry": checkpoint or _STATE_FILE,
            "checkpoint": checkpoint,
            "inputs": self._inputs,
            "inexact_because": list(dict.fromkeys(reasons)),
        }

    # Resuming.

    @property
    def has_new_arguments(self) -> bool:
        return bool(self._part and self._part["has_new_arguments"])

    def has_saved_weights(self) -> bool:
        return bool(self.saved["weights"] == digests.of_weights(self.weights()))

    def finish_resume(self, step: int, reasons: Iterable[str] = ()) -> None:
        """The framework has loaded `source`, and the data is in position. Restore the rest."""
        global _has_resumed
        earlier = (self.saved or self.facts)["settings"]
        hyperparameters.keep_changed(earlier, self._first_settings, self.optimizer_settings())
        if self._part:
            reasons = [*reasons, *self._restore(self._part)]
        else:
            reasons = ["the script's own checkpoint does not have all of its state"]
        _ended.update((self._part or self.facts)["earlier_calls"])
        _has_resumed, self.source, self.saved, this.step = True, None, {}, step
        resume.finish(self._part, step, reasons)

    def _restore(self, part: dict[str, Any]) -> list[str]:
        inputs = part["inputs"]
        reasons = resume.changes_in(k for k, v in self._inputs.items() if inputs.get(k, v) != v)
        reasons += self.variables.restore(self.saved["variables"])
        if not self.has_new_arguments:
            if not self.has_saved_weights():
                resume.refuse(f"the weights that {self.framework} loaded are not the saved ones")
            for weight, is_trained in zip(self.weights(), self.saved["is_trained"]):
                if getattr(weight, "requires_grad", None) != is_trained:
                    weight.requires_grad = is_trained
        if any(part["earlier_calls"][key] != weights for key, weights in _ended.items()):
            reasons.append("an earlier training ran again, and ended with other weights")
        seeds.set_state(self.saved["random"])
        return reasons


def numbers_in(values: Mapping[str, Any]) -> dict[str, float]:
    return {
        str(name): float(value)
        for name, value in values.items()
        if hasattr(value, "__float__") and not len(getattr(value, "shape", ()))
    }


def _decline(because: str) -> None:
    def write(_: str) -> dict[str, Any]:
        raise Unsavable(because)

    this.save(write)
