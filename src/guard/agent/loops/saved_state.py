"""A snapshot's file, and putting what it holds into the variables of a resumed script."""

from __future__ import annotations

import json
from types import FrameType
from typing import Any

from .. import project, resume, seeds
from ..trainer import Unrestorable
from . import (
    adjustments,
    frames,
    functions,
    libraries,
    pairing,
    process_settings,
    snapshot,
    source,
    workers,
)
from .baseline import Baseline
from .graph import Graph, shown
from .memory import torch
from .restore import Restoration
from .stand_in import StandIn


class SavedState:
    def __init__(self, part: dict[str, Any]) -> None:
        self._part = part
        path = f"{part['folder']}/{snapshot.FILE}"
        self._file = torch.load(path, "cpu", weights_only=True, mmap=True)["loop_state"]
        self._notes = json.loads(self._file["notes"])
        self._graph = self._read_graph()
        noted = self._notes["baseline"]
        sets = {name: set(noted[name]) for name in ("set_up_variables", "assigned")}
        self.baseline = Baseline(**noted | sets)

    def _read_graph(self) -> Graph:
        graph = Graph.from_tensors(self._file)
        began_s, names = resume.plan["since_ns"] / 1e9, self._notes["clock_names"]
        adjustments.move_clocks(graph, names, began_s, *self._notes["clocks"])
        return graph

    def lacks(self, levels: list[FrameType], target: str) -> bool:
        """Whether a variable or attribute holds what only its own assignment can make."""
        frame, (name, *attributes) = levels[-1], target.split(".")
        nodes = self._graph.nodes
        value = nodes[0].parts.get(f"{snapshot.scope_label(len(levels) - 1, frame)}:{name}")
        for attribute in (*attributes, None):
            while type(value) is tuple and nodes[value[0]].kind == "cell":
                value = nodes[value[0]].parts.get("")
            if type(value) is not tuple:
                return False
            node = nodes[value[0]]
            inside = node.parts.get("__dict__")
            value = nodes[inside[0]].fields().get(attribute) if inside else None
        is_wrapper = node.kind == "partial" and node.facts != libraries.PROGRESS_BAR
        is_unsaved = node.kind in ("kept", "opaque", "handle")
        if not (is_wrapper or is_unsaved) or "subprocess." in node.facts:
            return False
        try:
            live = _evaluate(target, frame)
        except (NameError, AttributeError):
            return True
        if is_wrapper:
            return not libraries.entry_for(live.__class__, (node.facts,))
        return live is None or type(live) is StandIn

    def restore_variables(self, levels: list[FrameType]) -> None:
        """Those of the frames that have been entered so far, for the code that leads on."""
        with torch.inference_mode(False), torch.no_grad():
            self._restore(levels, is_final=False)

    def restore_all(self, levels: list[FrameType]) -> tuple[list[list[Any]], list[str]]:
        """Returns the iterators of each frame's loops, and why the resume is not exact."""
        with torch.inference_mode(False), torch.no_grad():
            loops, reasons = self._restore(levels, is_final=True)
            if not (reasons or self._has_changes()):
                variables = snapshot.variables_of(levels, self._managers(levels)) | loops
                live = snapshot.recapture(variables, self.baseline, is_restored=True)
                if label := pairing.first_difference(self._graph, live):
                    reasons.append(f"{shown(label)} is not as it was saved")
        iterators = [self._iterators(levels, depth, loops) for depth in range(len(levels))]
        self.baseline.process = process_settings.restore(
            self._file["process"], only_changed=self._has_changes()
        )
        reasons += process_settings.not_restored(self._file["process"])
        seeds.set_state(self._file["random"])
        return iterators, resume.changes_in(self._edited_files()) + reasons

    def _managers(self, levels: list[FrameType]) -> dict[str, Any]:
        blocks = (level["blocks"] for level in self._part["levels"])
        return snapshot.managers_of(list(zip(levels, blocks)))

    def _edited_files(self) -> list[str]:
        now, before = source.code_digests(), self._part["code"]
        return [file for file, digest in now.items() if before.get(file, digest) != digest]

    def _has_changes(self) -> bool:
        has_changed_files = resume.plan["changed"] or self._edited_files()
        return bool(self._part["has_new_arguments"] or has_changed_files)

    def _restore(self, levels: list[FrameType], is_final: bool) -> tuple[dict[str, Any], list[str]]:
        scopes = {label.partition(":")[0] for label in self._graph.nodes[0].parts}
        for module in sorted(scopes) if is_final else ():
            if module.replace(".", "_").isidentifier():
                functions.globals_of(module)  # skipped code may have imported it
        namespaces = project.namespaces()
        entered = {snapshot.scope_label(n, frame): frame for n, frame in enumerate(levels)}
        managers = self._managers(levels) if is_final else {}
        entered |= {scope: one for scope, one in managers.items() if type(one) is FrameType}
        scopes = scopes if is_final else {*namespaces, *entered}

        has_changes = self._has_changes()
        saved = self._read_graph() if has_changes else self._graph  # new settings go into a copy
        live = snapshot.recapture(
            snapshot.variables_of(levels, managers), self.baseline, is_restored=False
        )
        pairs = pairing.pair(saved, live)
        restoration = Restoration(saved, live, pairs, has_changes=has_changes, is_final=is_final)
        if has_changes:
            settings = set(self._file["settings"])
            adjustments.take_new_settings(saved, live, pairs, settings, restoration)
        if self._edited_files():
            adjustments.take_new_definitions(saved, live, pairs)

        shared = _weights_of_ddp(live)
        labels = [label for label in saved.nodes[0].parts if label.partition(":")[0] in scopes]
        by_scope: dict[str, dict[str, Any]] = {}
        values = restoration.restore(labels)
        for label, value in values.items():
            scope, _, name = label.partition(":")
            by_scope.setdefault(scope, {})[name] = value
        for scope, variables in by_scope.items():
            if scope in namespaces:
                namespaces[scope].update(variables)
            elif scope in entered:
                contents = {name: frames.contents(value) for name, value in variables.items()}
                frames.set_variables(entered[scope], contents)
        restoration.start(workers.start)
        if is_final and shared != _weights_of_ddp(live):
            raise Unrestorable("DDP would not have shared all of its weights")
        loops = {label: value for label, value in values.items() if label.startswith("<loop")}
        return loops, restoration.inexact_because

    def _iterators(self, levels: list[FrameType], depth: int, loops: dict[str, Any]) -> list[Any]:
        """With new arguments, a `range` may have another end."""
        found = []
        for number, count in enumerate(self._part["levels"][depth]["counts"]):
            rest = None
            if count and self._has_changes():
                variable, counted = (_evaluate(text, levels[depth]) for text in count)
                rest = adjustments.rest_of_range(counted, variable)
            found.append(rest or loops[snapshot.loop_label(depth, number)])
        return found


def _evaluate(expression: str, frame: FrameType) -> Any:
    return eval(expression, frame.f_globals | frames.values(frame))


def _weights_of_ddp(graph: Graph) -> list[set[int]]:
    wrappers = (
        o for n, o in zip(graph.nodes, graph.objects) if n[:2] == ("partial", libraries.DDP)
    )
    return [set(map(id, wrapper.parameters())) for wrapper in wrappers]
