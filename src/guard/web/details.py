"""What both pages quote of one run: its config, events and output."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from guard.provenance.fingerprints import redact_output
from guard.runs.records import Event
from guard.runs.run import RunFolder
from guard.runs.tails import last_output
from guard.views import wording
from guard.views.facts import notable_events

_MAX_EVENTS = 100


class LastEvents(NamedTuple):
    events: list[Event]
    total: int


def last_events(run: RunFolder) -> LastEvents:
    numbered = deque(enumerate(notable_events(run), 1), maxlen=_MAX_EVENTS)
    return LastEvents([event for _, event in numbered], numbered[-1][0] if numbered else 0)


def redacted_output(run: RunFolder, count: int) -> list[str]:
    """The last lines that it printed. The log on disk is not redacted."""
    return last_output(run, count, partial(redact_output, run))


def flat_config(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each setting's dotted name, and its value as text."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from flat_config(value, f"{prefix}{key}.")
        else:
            yield prefix + key, wording.setting_value(value)
