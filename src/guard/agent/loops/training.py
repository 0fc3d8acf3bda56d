"""A plain loop as it trains: counting its steps, and finding the moment for a snapshot.

That is when the loop next turns after a step, so that the scheduler and counters have moved on
too. Only from a request until then are the script's frames traced.
"""

from __future__ import annotations

import ast
import os
import sys
import time
from types import FrameType
from typing import Any

from .. import faults, project, reports, resume, settings, trainer
from ..trainer import Unsavable
from . import frames, position, progress, snapshot, source
from .baseline import Baseline
from .memory import torch
from .position import Level, Site

_OPTIMIZER_CALLS = {"step", "zero_grad", "update", "unscale_"}
_LEAST_WAIT_S = 1.0
_MAX_SITES = 1000
_MAX_TRIAL_STEPS = 3  # outside any loop, as a script may take before it trains


class Training:
    def __init__(self) -> None:
        self._steps: set[Site] = set()
        self._optimizers: set[Site] = set()
        self._stacks: set[tuple[int, ...]] = set()  # of the steps, in a form that is quick to make
        self._stepped: list[int] = []  # the optimizers that have, in this step
        self._baseline: Baseline | None = None
        self._totals: dict[str, int] = {}
        self._has_begun = False
        self._is_tracing = False
        self._other_tracer: Any = None
        self._traced: dict[FrameType, Any] = {}  # each with its earlier trace function
        self._loop: tuple[FrameType, Any] | None = None  # whose turn is awaited

    def carry_on(self, part: dict[str, Any], baseline: Baseline) -> None:
        """The script is back where this part of a snapshot was saved."""
        self._steps = {tuple(map(tuple, site)) for site in part["steps"]}
        self._optimizers |= {tuple(map(tuple, site)) for site in part["optimizers"]}
        self._baseline, self._totals = baseline, part["totals"]
        trainer.this.step = part["step"]
        self._begin(None)

    def on_new_optimizer(self) -> None:
        if not self._optimizers and self._has_begun and not resume.parts:
            vars(self).update(vars(Training()))  # the backward passes so far were set-up
            trainer.this.step = 0
        self._optimizers.add(position.site_of(sys._getframe()))
        self._stepped.clear()

    def on_step(self, optimizer_id: int, caller: FrameType) -> None:
        """A step ends when an optimizer comes round again, so a GAN's two make one.

        This runs with cold caches, where each call or new object costs about a microsecond.
        """
        if resume.is_pending():
            if optimizer_id != id(None):
                resume.refuse("the script trained again before it came to where it had stopped")
            return
        stack: tuple[int, ...] = ()
        frame: FrameType | None = caller
        while frame is not None:
            stack += (id(frame.f_code), frame.f_lasti)
            frame = frame.f_back
        if stack not in self._stacks and len(self._stacks) < _MAX_SITES:
            self._stacks.add(stack)
            self._steps.add(position.site_of(caller))
        if not self._has_begun:
            self._take_first_step(sys._getframe())
        if self._stepped and optimizer_id not in self._stepped:
            self._stepped.append(optimizer_id)
            return
        self._stepped = [optimizer_id]
        trainer.this.count_step()
        if trainer.this.request and not self._loop and trainer.this.is_snapshot_due():
            self._await_turn(sys._getframe())

    def _take_first_step(self, frame: FrameType) -> None:
        if resume.parts and resume.take_part():
            resume.refuse("the script did not come back to the loop where it had stopped")
        levels, problem = position.levels_of(frame)
        if problem is None and _training_loop(levels) is None:
            if trainer.this.step < _MAX_TRIAL_STEPS:
                return
            problem = "guard finds no loop around its steps"
        if not settings.has_reported:
            _report_constants(levels)
        reasons: list[str] = []
        try:
            if problem is None:
                self._baseline, reasons = snapshot.take_baseline(levels)
        except Unsavable as error:
            problem = str(error)
        self._begin(problem)
        if reasons:
            reports.warn("inexact", f"a resume of this run will not be exact: {reasons[0]}")

    def _begin(self, problem: str | None) -> None:
        self._has_begun = True
        trainer.this.begin(None, problem)
        trainer.this.on_request, trainer.this.done_fraction = self._on_request, self._done_fraction

    def _done_fraction(self) -> float | None:
        return progress.done_fraction(position.levels_of(sys._getframe())[0], self._totals)

    def _await_turn(self, frame: FrameType) -> None:
        levels, _ = position.levels_of(frame)
        self._loop = _training_loop(levels)
        self._trace(levels)

    def _on_request(self) -> None:
        """When no step comes, as in a long evaluation, another moment will have to do."""
        if trainer.this.framework is None and self._lateness():
            self._trace(position.levels_of(sys._getframe())[0])

    def _lateness(self) -> int:
        """0 while a step is to be expected; 1 after that; 2 once half of guard's wait is over."""
        request = trainer.this.request
        if request is None or project.rank_and_world_size()[1] > 1:
            return 0  # ranks can agree only on a step
        waited_s = time.monotonic() - trainer.this.requested_s
        patience_s = float(request["patience"])
        expected_s = min(max(2 * trainer.this.usual_gap_s, _LEAST_WAIT_S), patience_s / 3)
        return (waited_s > expected_s) + (waited_s > patience_s / 2)

    def _trace(self, levels: list[Level]) -> None:
        for level in levels:
            self._traced.setdefault(level.frame, level.frame.f_trace)
            level.frame.f_trace = self._on_event
        if not self._is_tracing:
            self._is_tracing, self._other_tracer = True, sys.gettrace()
            sys.settrace(self._other_tracer or _ignore)

    def _stop_tracing(self) -> None:
        for frame, tracer in self._traced.items():
            frame.f_trace = tracer
        self._traced, self._loop, self._is_tracing = {}, None, False
        sys.settrace(self._other_tracer)

    def _on_event(self, frame: FrameType, event: str, _: object) -> None:
        if event == "line":
            with faults.contained():
                self._on_line(frame)
        if self._is_tracing and (faults.is_off or trainer.this.request is None):
            self._stop_tracing()

    def _on_line(self, frame: FrameType) -> None:
        level = position.level_at_line(frame) if trainer.this.request else None
        if level is None or not (self._ends_step(level) or self._will_do(level)):
            return
        callers, problem = position.calling_levels(frame)
        if problem is None:
            self._stop_tracing()
            if trainer.this.is_request_open():
                trainer.this.save(lambda folder: self._write([*callers, level], folder))

    def _ends_step(self, level: Level) -> bool:
        """Whether the loop that has just taken a step turns here, or has ended."""
        if self._loop is None:
            return False
        frame, loop = self._loop
        if level.frame is not frame:
            return frame not in project.stack(level.frame)
        return _turning_loop(level) is loop or all(on.statement is not loop for on in level.way)

    def _will_do(self, level: Level) -> bool:
        """Between a forward pass and its backward, a snapshot would lose the gradient.

        That is unlikely where a loop turns, and more so with gradients off, or outside all loops.
        """
        if not (lateness := self._lateness()):
            return False
        if _turning_loop(level):
            return lateness > 1 or not torch.is_grad_enabled()
        return not (level.loops or _training_loop(position.calling_levels(level.frame)[0]))

    def _write(self, levels: list[Level], folder: str) -> dict[str, Any]:
        if self._baseline is None:
            raise Unsavable("its loop could not be read at the first step")
        return snapshot.write(levels, self._baseline, folder) | {
            "levels": position.plan(levels, self._steps, self._optimizers),
            "steps": sorted(self._steps),
            "optimizers": sorted(self._optimizers),
            "totals": self._totals,
            "code": source.code_digests(),
        }


def _ignore(*_: object) -> None:
    """As the global trace function, it lets Python call those of single frames."""


def _training_loop(levels: list[Level]) -> tuple[FrameType, Any] | None:
    """The innermost loop that does more than step each of several optimizers."""
    for level in reversed(levels):
        for loop in reversed(level.loops):
            calls = (n.func for s in loop.body for n in ast.walk(s) if isinstance(n, ast.Call))
            if not all(getattr(call, "attr", None) in _OPTIMIZER_CALLS for call in calls):
                return level.frame, loop
    loops = [(level.frame, loop) for level in levels for loop in level.loops]
    return loops[0] if loops else None


def _turning_loop(level: Level) -> Any:
    """The loop that is about to begin a turn, if one is."""
    if level.end == "turn":
        return level.way[-1].statement
    above = level.way[-2].statement if len(level.way) > 1 else None
    return above if isinstance(above, ast.While) and level.way[-1].place == 0 else None


def _report_constants(levels: list[Level]) -> None:
    """Those that are set before the loop, and not in it."""
    variables: dict[str, Any] = {}
    literals: set[Any] = set()
    for level in levels:
        if project.is_project_file(level.code.co_filename):
            variables |= level.frame.f_globals | frames.values(level.frame)
            nodes = ast.walk(source.tree_of(level.code.co_filename))
            literals |= {node.value for node in nodes if isinstance(node, ast.Constant)}
        if level.loops:
            assigned = source.assigned_names(level.loops[0])
            unassigned = {k: v for k, v in variables.items() if k not in assigned}
            settings.report_constants(unassigned, literals)
            return


this = Training()
# A forked process may train too.
os.register_at_fork(after_in_child=lambda: vars(this).update(vars(Training())))
