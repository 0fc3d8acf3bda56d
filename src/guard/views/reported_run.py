"""A run, with all that a report says of it."""

from dataclasses import dataclass

from guard.core import jsonio
from guard.provenance.redaction import redact_text
from guard.runs.checkpoints import recorded_checkpoints
from guard.runs.records import Checkpoint, Event
from guard.runs.run import RunFolder
from guard.runs.tails import last_output
from guard.views.status import RunView, view_run
from guard.views.timeline import Timeline, read_timeline

COLOURS = ("#3b82f6", "#d946a8", "#14a3a3", "#8b5cf6", "#f0703c", "#84a818", "#a97155", "#8190a5")
_OUTPUT_LINES = 40


@dataclass
class ReportedRun:
    seen: RunView
    label: str
    colour: str
    timeline: Timeline
    checkpoints: list[Checkpoint]
    events: list[Event]  # without the checkpoints', which are drawn
    output: list[str]


def read_reported_runs(runs: list[RunFolder]) -> list[ReportedRun]:
    """Each goes by its name, or by its id if another has that name too."""
    looks = [view_run(run) for run in runs]
    names = [seen.manifest.name for seen in looks]
    return [
        _subject(seen, name if names.count(name) == 1 else seen.run.id, colour)
        for seen, name, colour in zip(looks, names, COLOURS, strict=False)
    ]


def _subject(seen: RunView, label: str, colour: str) -> ReportedRun:
    events = jsonio.read_lines(seen.run.events_file, Event)
    # The log is not redacted, and a report is made to be passed on.
    output = redact_text("\n".join(last_output(seen.run, _OUTPUT_LINES)))
    return ReportedRun(
        seen=seen,
        label=label,
        colour=colour,
        timeline=read_timeline(seen),
        checkpoints=recorded_checkpoints(seen.run),
        events=[event for event in events if event.event != "checkpoint"],
        output=output.split("\n") if output else [],
    )
