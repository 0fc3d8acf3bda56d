"""The state of a script at one place in its loops: capturing it, and writing it to a file."""

from __future__ import annotations

import ast
import json
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from types import FrameType
from typing import Any

from .. import garbage, kept_files, project, seeds
from ..attributes import attributes_of
from ..trainer import Unsavable
from . import frames, libraries, process_settings, source, workers
from .baseline import Baseline
from .capture import Rules, capture
from .graph import Graph, shown
from .memory import torch
from .position import Level

FILE = "snapshot.pt"

_MONOTONIC_CLOCKS = ("monotonic", "perf_counter", "default_timer", "timer")


def scope_label(depth: int, frame: Any) -> str:
    """What the labels of a frame's variables begin with."""
    is_function = frames.is_function(frame)
    return f"{frame.f_code.co_name}({depth})" if is_function else str(frame.f_globals["__name__"])


def managers_of(levels: list[tuple[FrameType, str]]) -> dict[str, Any]:
    """By scope, each `with` under way that may have state to put back when it ends.

    Each level is a frame and its `Level.blocks`. A `@contextmanager` is given as its
    generator's frame.
    """
    found = {}
    managers = {
        f"<with {depth} {number}>": manager
        for depth, level in enumerate(levels)
        for number, manager in enumerate(frames.managers(*level))
    }
    for scope, manager in managers.items():
        inner = getattr((attributes_of(manager) or {}).get("gen"), "gi_frame", None)
        code = inner.f_code if inner else None
        if code and (project.is_project_file(code.co_filename) or code.co_name == "fork_rng"):
            found[scope] = inner
        elif libraries.is_projects(type(manager)) or type(manager) is TemporaryDirectory:
            found[scope] = manager
    return found


def variables_of(levels: list[Any], managers: dict[str, Any]) -> dict[str, Any]:
    """By label: the variables of these frames and managers, and the project's globals."""
    scopes = {scope_label(n, f): frames.variables(f) for n, f in enumerate(levels)}
    for scope, one in managers.items():
        scopes[scope] = frames.variables(one) if type(one) is FrameType else {"with": one}
    scopes |= project.namespaces()
    return {
        f"{scope}:{name}": value
        for scope, variables in scopes.items()
        for name, value in variables.items()
        if not (name.startswith("__") and name.endswith("__"))
    }


def loop_label(depth: int, number: int) -> str:
    return f"<loop {depth} {number}>:the loop's iterator"


def _capture(levels: list[Level], baseline: Baseline, *rules: Callable[..., Any]) -> Graph:
    """Raises Unsavable if the position of a loop cannot be read."""
    loops = {
        loop_label(depth, number): iterator
        for depth, level in enumerate(levels)
        for number, iterator in enumerate(level.iterators())
    }
    managers = managers_of([(level.frame, level.blocks) for level in levels])
    variables = variables_of([level.frame for level in levels], managers) | loops
    graph = capture(variables, Rules(baseline.set_up_variables, baseline.assigned, *rules))
    waiting = [graph.nodes[0].parts[label][0] for label in loops]
    for number in waiting:
        node = graph.nodes[number]
        if node.kind == "opaque" and hasattr(type(graph.objects[number]), "__next__"):
            raise Unsavable(f"guard cannot read the position of its loop's {node.facts}")
        if node.kind in ("reduced", "generator") or type(graph.objects[number]) is tuple:
            waiting += set(node.references()) - set(waiting)
    return graph


@garbage.uncollected()
def take_baseline(levels: list[Level]) -> tuple[Baseline, list[str]]:
    """At the first step. With why a resume would not be exact. Raises Unsavable."""
    assigned, first_late = set[str](), len(levels)
    for depth, level in enumerate(levels):
        tree = source.tree_of(level.code.co_filename)
        assigned.update(*(one.names for one in ast.walk(tree) if isinstance(one, ast.Global)))
        if depth >= first_late:
            assigned |= source.assigned_names(source.scope_of(level.code, level.code.co_filename))
        elif level.loops:
            assigned |= source.assigned_names(level.loops[0])
            first_late = depth + 1
    early = variables_of([level.frame for level in levels[:first_late]], {})
    baseline = Baseline({one for one in early if one.partition(":")[2] not in assigned}, assigned)
    graph = _capture(levels, baseline, baseline.note_container, workers.describe)
    baseline.note(graph)
    source.code_digests()  # the files may be edited while it trains
    return baseline, _out_of_reach(graph)


def _out_of_reach(graph: Graph) -> list[str]:
    reasons = [
        f"{shown(place.label)} is a {node.facts}, whose state guard cannot save"
        for node, place in zip(graph.nodes, graph.places)
        if node.kind == "opaque"
    ]
    for thread, frame in sys._current_frames().items():
        files = (caller.f_code.co_filename for caller in project.stack(frame))
        if thread != threading.get_ident() and any(map(project.is_project_file, files)):
            reasons.append("the script has another thread, whose state guard cannot save")
    has_ddp = any(node.kind == "partial" and node.facts == libraries.DDP for node in graph.nodes)
    return reasons + (libraries.ddp_reasons() if has_ddp else [])


@garbage.uncollected()
def write(levels: list[Level], baseline: Baseline, folder: str) -> dict[str, Any]:
    """Returns what `Trainer.save` wants to know. Raises Unsavable."""
    kept_files.flush_open_files()
    known, reasons = [str(digest) for _, digest in baseline.data.values()], list[str]()
    save_workers = partial(workers.save, known=known, reasons=reasons)
    graph = _capture(levels, baseline, baseline.if_unchanged, save_workers)
    baseline.mark_unchanged_blocks(graph)
    notes = {
        "baseline": baseline.as_json(),
        "clocks": [time.time(), time.monotonic()],
        "clock_names": sorted(source.names_given_by(_MONOTONIC_CLOCKS)),
    }
    rest: dict[str, Any] = {"notes": json.dumps(notes)}
    rest["settings"] = baseline.unchanged_settings(graph)
    rest["process"] = process_settings.save(baseline.process)
    state = graph.as_tensors() | rest | {"random": seeds.current_state()}
    torch.save({"state_dicts": _state_dicts(graph), "loop_state": state}, f"{folder}/{FILE}")
    return {"entry": FILE, "inexact_because": _out_of_reach(graph) + reasons}


def recapture(variables: dict[str, Any], baseline: Baseline, *, is_restored: bool) -> Graph:
    """In a resumed process, what these hold now."""
    leave_out = baseline.if_unchanged if is_restored else baseline.if_known
    rules = Rules(baseline.set_up_variables, baseline.assigned, leave_out, workers.describe)
    return capture(variables, rules)


def _state_dicts(graph: Graph) -> dict[str, dict[str, Any]]:
    """For people: each model's weights, by its variable. They take no more room in the file."""
    numbers = [n for n, one in enumerate(graph.objects) if issubclass(type(one), torch.nn.Module)]
    inner = {id(child) for n in numbers for child in graph.objects[n]._modules.values()}
    typed = {block.data.data_ptr(): block.data.dtype for block in graph.blocks}
    found = {}
    for number in (n for n in numbers if id(graph.objects[n]) not in inner):
        model = graph.objects[number]
        while libraries.entry_for(model.__class__, (libraries.DDP, libraries.COMPILED)):
            model = next(model.children())
        weights = {
            name: tensor
            for name, tensor in model.state_dict().items()
            if type(tensor) is torch.Tensor and tensor.layout == torch.strided
            if typed.get(tensor.untyped_storage().data_ptr(), tensor.dtype) == tensor.dtype
        }
        if weights:
            found[shown(graph.places[number].label).strip("`")] = weights
    return found
