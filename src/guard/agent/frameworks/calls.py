"""One `train()` or `fit()` of a framework: what is done alike for all of them.

Each framework's module has a subclass of Call, and gives it to `attach`. A snapshot is the
framework's own checkpoint and, beside it, a file with what that leaves out.
"""

from __future__ import annotations

import inspect
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import wraps
from typing import Any

from .. import faults, kept_files, project, reports, resume, seeds, settings
from ..trainer import Unsavable, this
from . import batches, call_sites, digests, hyperparameters, variables

_STATE_FILE = "guard_state.pkl"
_MISSING = object()

_ended: dict[str, int | None] = {}  # by key, this process's earlier calls, with their last weights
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


class Call:
    framework = ""

    def __init__(self, trainer: Any, given: inspect.BoundArguments) -> None:
        self.trainer = trainer  # the object whose method was called
        self.given, self.arguments = given, given.arguments  # `prepare` may change them
        self.position = batches.Position(self.loaders)
        self.problem: str | None = None  # why it cannot save a snapshot
        self.source: str | None = None  # the checkpoint to resume from, until that is done
        self.saved: dict[str, Any] | None = None  # what `_capture` gave, if that is a snapshot's
        self.facts: dict[str, Any] = {}  # from `on_save`, if it is the script's own
        self._key = ""
        self._part: dict[str, Any] | None = None
        self.variables = variables.Variables(self._roots)
        self._modules = {k.replace(".", "/"): v for k, v in project.project_modules().items()}
        self._given: dict[str, Any] = {}  # digests of its code and settings
        self._before_evaluation: dict[str, Any] | None = None
        self._optimization: tuple[list[Any], list[Any]] = ([], [])
        self._as_made: list[dict[str, Any]] = []
        self._is_saving = False
        self._undo = ExitStack()

    # For each framework to say.

    def prepare(self) -> None:
        """Add hooks, and pass `source` to the framework if there is one."""
        raise NotImplementedError

    def weights(self) -> dict[str, Any]:
        """The model's parameters, which the framework's checkpoint has."""
        raise NotImplementedError

    def loaders(self) -> list[Any]:
        """Those of the training data. With none, its position is not replayed."""
        return []

    def roots(self) -> tuple[dict[str, Any], list[Any]]:
        """By name, the objects that hold the script's own state; and those to leave out."""
        raise NotImplementedError

    def progress(self) -> dict[str, Any]:
        """What else a resume needs. It may have `inexact_because`, and must not change later."""
        raise NotImplementedError

    def write(self, folder: str, progress: dict[str, Any]) -> str | None:
        """Save the framework's checkpoint, and return its name. None if another rank does."""
        raise NotImplementedError

    def done_fraction(self) -> float | None:
        raise NotImplementedError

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
        if faults.is_off or this.framework is not None:
            return None
        with faults.contained():
            call = cls(arguments[0], given)
            call._key = call_sites.current_key(cls.framework)
            if resume.plan and not _has_resumed:
                call._find_source()
            call_sites.record(call._key)
            return call
        return None

    def running(self) -> ExitStack:
        this.framework, this.on_request = self.framework, lambda: None
        self._undo.callback(self._end)
        faults.guarded(self.prepare)()
        if faults.is_off:
            self._undo.close()
        return self._undo

    def _find_source(self) -> None:
        if resume.plan.get("snapshot"):
            part = resume.take_part()
            if part is None and not resume.is_awaited():
                return
            if part and part.get("call") == self._key:
                self._part = part
                holder = next(one for one in [part, *resume.parts] if one["checkpoint"])
                self.source = f"{holder['folder']}/{holder['checkpoint']}"
                with open(f"{part['folder']}/{_STATE_FILE}", "rb") as file:
                    self.saved = pickle.load(file)
                return
            earlier = part.get("earlier_calls") if part else None
        elif resume.plan.get("checkpoint"):
            saver = call_sites.find_saver(resume.plan["checkpoint"])
            if saver:
                resume.await_checkpoint()
            if saver and saver["key"] in (None, self._key):
                self.source, self.facts = resume.plan["checkpoint"], saver
                return
            earlier = saver["earlier"] if saver else None
        else:
            return
        if earlier is not None and self._key not in earlier:
            resume.refuse("the line that starts its training, or a loop around it, has changed")
        if earlier is not None or resume.is_awaited():
            reports.warn(
                "retraining",
                "a finished training runs again from its start, to get to the one that was stopped",
            )

    def begin(self, found: Mapping[str, Any]) -> None:
        """Tell guard that training begins, and what its settings are. Call once ranks are known."""
        this.step = this.substep = 0
        this.stepped_s = 0.0
        this.done_fraction = faults.guarded(self.done_fraction)
        this.begin(self.framework, self.problem)
        if self.problem and self.saved:
            resume.refuse(self.problem)
        if self.problem:
            this.on_request = lambda: _decline(self.problem or "")
        if not _ended and project.rank_and_world_size()[0] == 0:
            settings.report(found)
        numbers = {f"`{k}`": v for k, v in found.items() if type(v) in (bool, int, float)}
        self._given = call_sites.code_digests() | {k: digests.of(v) for k, v in numbers.items()}

    def note_optimizers(self, optimizers: list[Any], schedulers: list[Any]) -> None:
        """Call once torch's have been made, before any is loaded. Only the first call counts."""
        if not self._as_made and not self.problem:
            self._optimization = (optimizers, schedulers)
            self._as_made = hyperparameters.as_made(optimizers, schedulers)
            self.variables.note()

    def _roots(self) -> tuple[dict[str, Any], set[int]]:
        roots, left_out = self.roots()
        optimizers, schedulers = self._optimization
        left_out = [*left_out, *schedulers, *self.loaders(), *self.weights().values()]
        inner = [getattr(one, "optimizer", one) for one in optimizers]  # accelerate wraps it
        roots |= self._modules | batches.named("optimizer", inner)
        return roots, set(map(id, left_out)) - {id(None)}

    def _end(self) -> None:
        with faults.contained():
            has_weights = this.stepped_s and not (self.problem or faults.is_off)
            _ended[self._key] = self._weights_digest() if has_weights else None
            if this.stepped_s:
                this.send_progress(this.done_fraction())
            this.on_request = lambda: _decline("its training had ended")
            this.on_request()
        if self.source and sys.exc_info()[0] is None:
            resume.refuse(f"guard does not know how this version of {self.framework} resumes")
        this.framework, this.done_fraction = None, lambda: None
        vars(self).clear()  # the script may be about to free its model

    # Hooks.

    def replace(self, target: Any, name: str, hook: Callable[..., Any]) -> None:
        """Until the call ends, `target.name(...)` is `hook(real, ...)`. The hook is not guarded.

        The method is replaced on the class, so that the target can still be copied and pickled.
        If the target is a class, `hook` is given the instance too.
        """
        is_class = isinstance(target, type)
        owner = target if is_class else type(target)
        real = getattr(owner, name, None)
        if real is None:
            self.problem = f"guard does not know this version of {self.framework}"
            return

        @wraps(real)
        def method(instance: Any, *arguments: Any, **named: Any) -> Any:
            if is_class:
                return hook(real, instance, *arguments, **named)
            if instance is target:
                return hook(real.__get__(instance), *arguments, **named)
            return real(instance, *arguments, **named)

        self.set_attribute(owner, name, method)

    def watch(
        self,
        target: Any,
        name: str,
        before: Callable[..., Any] | None = None,
        after: Callable[..., Any] | None = None,
    ) -> None:
        """Call these with the arguments of each `target.name(...)`. A fault in them is contained."""
        first, last = (faults.guarded(hook or (lambda *_, **__: None)) for hook in (before, after))

        def hook(real: Any, *arguments: Any, **named: Any) -> Any:
            first(*arguments, **named)
            result = real(*arguments, **named)
            last(*arguments, **named)
            return result

        self.replace(target, name, hook)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        """Until the call ends."""
        old = vars(owner).get(name, _MISSING)
        setattr(owner, name, value)
        if old is _MISSING:
            self._undo.callback(delattr, owner, name)
        else:
            self._undo.callback(setattr, owner, name, old)

    # Reports.

    def on_metrics(self, step: int, values: Mapping[str, Any]) -> None:
        numbers = {}
        for name, value in values.items():
            if hasattr(value, "__float__") and not getattr(value, "shape", ()):
                numbers[str(name)] = float(value)
        if numbers and project.rank_and_world_size()[0] == 0:
            reports.send("metrics", step=step, values=numbers)

    def on_save(self, path: Any, **facts: Any) -> None:
        """The script has saved a checkpoint. A resume from it is given the `facts`."""
        if not self._is_saving and isinstance(path, (str, os.PathLike)):
            call_sites.record(self._key, os.fspath(path), as_made=self._as_made, **facts)
            if project.rank_and_world_size()[0] == 0 and os.path.exists(path):
                this.report_save(path)

    # Saving.

    def offer_snapshot(self) -> None:
        """Call where a snapshot can be taken, at the same places on every rank."""
        if self._is_due():
            self._save(self._capture)

    def before_evaluation(self) -> None:
        """A snapshot during an evaluation has the state from here. A resume evaluates again."""
        can_save = this.step and not (self.problem or self.source)
        self._before_evaluation = self._capture() if can_save else None

    def offer_in_evaluation(self) -> None:
        state = self._before_evaluation
        if state is None or not self._is_due():
            return
        if state["weights"] == self._weights_digest():
            self._save(lambda: state)
        else:  # an average has been swapped in, say
            self._before_evaluation = None

    def after_evaluation(self) -> None:
        self._before_evaluation = None

    def _is_due(self) -> bool:
        this.substep += 1
        return this.request is not None and not self.problem and this.is_snapshot_due()

    def _weights_digest(self) -> int:
        return digests.of_weights(self.weights())

    def _capture(self) -> dict[str, Any]:
        weights = self.weights()
        return {
            "step": this.step,
            "random": seeds.current_state(),
            "weights": self._weights_digest(),
            "frozen": {name for name, one in weights.items() if not _is_trained(one)},
            "variables": self.variables.changes(),
            "as_made": self._as_made,
            "position": self.position.state() if self.loaders() else None,
            "progress": self.progress(),
        }

    def _save(self, capture: Callable[[], dict[str, Any]]) -> None:
        def write(folder: str) -> dict[str, Any]:
            random_state = seeds.current_state()
            self._is_saving = True
            try:
                return self._write_part(folder, capture())
            finally:
                self._is_saving = False
                seeds.set_state(random_state)

        this.save(write, self.is_signalled)

    def _write_part(self, folder: str, state: dict[str, Any]) -> dict[str, Any]:
        kept_files.flush_open_files()
        reasons = [
            *state["progress"].get("inexact_because", ()),
            *variables.unsaved(state["variables"]),
            *(batches.unsaved(state["position"]) if state["position"] else ()),
        ]
        if project.rank_and_world_size()[1] > 2:
            reasons.append("DDP adds up more than two ranks' gradients in another order at first")
        checkpoint = self.write(folder, state["progress"])
        with open(f"{folder}/{_STATE_FILE}", "wb") as file:
            pickle.dump(state, file, protocol=5)
        return {
            "entry": checkpoint or _STATE_FILE,
            "checkpoint": checkpoint,
            "call": self._key,
            "earlier_calls": _ended,
            "given": self._given,
            "inexact_because": list(dict.fromkeys(reasons)),
        }

    # Resuming.

    @property
    def has_new_arguments(self) -> bool:
        return bool(self._part and self._part["has_new_arguments"])

    def has_saved_weights(self) -> bool:
        return self.saved is not None and self.saved["weights"] == self._weights_digest()

    def finish_resume(self, step: int, reasons: Iterable[str] = ()) -> None:
        """The framework has loaded `source`, and the data is in position. Restore the rest."""
        global _has_resumed
        reasons = list(reasons)
        earlier = (self.saved or self.facts).get("as_made", [])
        hyperparameters.keep_changed(earlier, self._as_made, *self._optimization)
        if self.saved is None:
            reasons.append("the script's own checkpoint does not have all of its state")
        else:
            reasons += self._restore(self.saved)
        this.step = step
        _has_resumed, self.source, self.saved = True, None, None
        resume.finish(self._part, step, reasons)

    def _restore(self, saved: dict[str, Any]) -> list[str]:
        assert self._part is not None
        given = self._part["given"]
        reasons = [f"{k} has changed" for k, v in self._given.items() if given.get(k, v) != v]
        reasons += self.variables.restore(saved["variables"])
        if not self.has_new_arguments:
            if not self.has_saved_weights():
                resume.refuse(f"the weights that {self.framework} loaded are not the saved ones")
            for name, weight in self.weights().items():
                if _is_trained(weight) == (name in saved["frozen"]):
                    weight.requires_grad = name not in saved["frozen"]
        earlier = self._part["earlier_calls"]
        if any(earlier[key] != weights for key, weights in _ended.items()):
            reasons.append("an earlier training ran again, and ended with other weights")
        _ended.update({key: weights for key, weights in earlier.items() if key not in _ended})
        seeds.set_state(saved["random"])
        return reasons


def _is_trained(weight: Any) -> bool:
    return bool(getattr(weight, "requires_grad", True))


def _decline(because: str) -> None:
    def write(_: str) -> dict[str, Any]:
        raise Unsavable(because)

    this.save(write)


def by_class_name(objects: Iterable[Any]) -> dict[str, Any]:
    """Names for `roots`, which do not depend on the order of objects of different classes."""
    named: dict[str, Any] = {}
    for one in objects:
        name = type(one).__name__
        while name in named:
            name += "'"
        named[name] = one
    return named
