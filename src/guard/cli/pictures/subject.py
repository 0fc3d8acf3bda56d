"""A run, with all that a report says of it."""

from dataclasses import dataclass

from guard.core import jsonio
from guard.provenance.redaction import redact_text
from guard.runs.folder import RunFolder
from guard.runs.records import Checkpoint, Event
from guard.workflows.looking import Look, look
from guard.workflows.selection import recorded_checkpoints
from guard.workflows.tails import last_output
from guard.workflows.timeline import Timeline, read_timeline

COLOURS = ("#3b82f6", "#d946a8", "#14a3a3", "#8b5cf6", "#f0703c", "#84a818", "#a97155", "#8190a5")
_OUTPUT_LINES = 40


@dataclass
class Subject:
    seen: Look
    label: str
    colour: str
    timeline: Timeline
    checkpoints: list[Checkpoint]
    events: list[Event]  # without the checkpoints', which are drawn
    output: list[str]


def read_subjects(runs: list[RunFolder]) -> list[Subject]:
    """Each goes by its name, or by its id if another has that name too."""
    looks = [look(run) for run in runs]
    names = [seen.manifest.name for seen in looks]
    return [
        _subject(seen, name if names.count(name) == 1 else seen.run.id, colour)
        for seen, name, colour in zip(looks, names, COLOURS, strict=False)
    ]


def _subject(seen: Look, label: str, colour: str) -> Subject:
    events = jsonio.read_lines(seen.run.events_file, Event)
    # The log is not redacted, and a report is made to be passed on.
    output = redact_text("\n".join(last_output(seen.run, _OUTPUT_LINES)))
    return Subject(
        seen=seen,
        label=label,
        colour=colour,
        timeline=read_timeline(seen),
        checkpoints=recorded_checkpoints(seen.run),
        events=[event for event in events if event.event != "checkpoint"],
        output=output.split("\n") if output else [],
    )
