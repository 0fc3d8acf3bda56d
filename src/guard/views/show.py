"""The output of `guard show`: what happened to a run, why, and which commands to run next."""

from collections import deque
from typing import Any

from guard.core import jsonio
from guard.core.paths import shown
from guard.core.text import plural
from guard.runs.records import Manifest
from guard.views import facts, wording
from guard.views.next_commands import next_commands
from guard.views.run_view import RunView, current_checkpoints, nodes_json, view_nodes
from guard.views.text import (
    bullet,
    field,
    fields,
    indented,
    phrases,
    section,
    styled,
    table,
)

_MAX_ROWS = 8


def show_json(view: RunView) -> dict[str, Any]:
    record: dict[str, Any] = jsonio.to_plain(view.manifest)
    return record | {"stale": view.stale} | nodes_json(view_nodes(view))


def show_lines(view: RunView) -> list[str]:
    unscanned = wording.unscanned_fact(view, with_advice=False)
    nodes = view_nodes(view)
    warnings = (line for text in facts.all_warnings(view, nodes) for line in bullet(text))
    return [
        *wording.headline(view),
        *fields([wording.hang_fact(view), *facts.run_facts(view), facts.metrics_fact(view)]),
        *wording.nodes_section(nodes),
        *section("Inputs", _inputs(view.manifest)),
        *section("Checkpoints", _checkpoints(view) + fields([unscanned])),
        *section("Events", _events(view)),
        *section("Warnings", list(warnings)),
        *section("Next", indented(styled(command, "cyan") for command in next_commands(view))),
    ]


def _inputs(manifest: Manifest) -> list[str]:
    """What --input named: each path, with its whole hash under it."""
    later = {path: sha for a in manifest.attempts for path, sha in a.changed_inputs.items()}
    lines = []
    for entry in (entry for entry in manifest.inputs if entry.kind == "data"):
        about = phrases(
            wording.size("{}", entry.size_bytes),
            None if entry.file_count is None else plural(entry.file_count, "file"),
            entry.problem,
            "changed while it was read" if entry.changed else None,
            "changed before a later attempt" if entry.path in later else None,
        )
        lines.append(f"{styled(shown(entry.path))}  {styled(' '.join(about), 'dim')}")
        lines += indented([styled(f"SHA-256 {entry.sha256 or 'unknown'}", "dim")])
    return indented(lines)


def _checkpoints(view: RunView) -> list[str]:
    found = current_checkpoints(view)
    if not found:
        return indented([wording.no_checkpoint(view)])
    listed = found[-_MAX_ROWS:]
    rows = facts.checkpoint_rows(listed)
    lines = indented(table(rows, right=range(len(rows[0]) - 3)))
    lines += _earlier(len(found) - len(listed), "checkpoints.jsonl")
    return lines + fields(facts.checkpoint_facts(view, found, listed))


def _events(view: RunView) -> list[str]:
    listed = deque(enumerate(facts.notable_events(view.run), 1), maxlen=_MAX_ROWS)
    lines = [line for _, e in listed for line in field(wording.ago(e.time), facts.event_text(e))]
    return lines + _earlier(listed[0][0] - 1 if listed else 0, "events.jsonl")


def _earlier(count: int, file: str) -> list[str]:
    """A line saying how many older rows were left out, and which file has them."""
    return indented([styled(f"and {count:,} earlier, in {file}", "dim")]) if count else []
