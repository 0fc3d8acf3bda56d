"""Trainers' stacks in words: the line of the user's own code that each is at."""

import re
from collections import defaultdict

from guard.core.paths import shown
from guard.runs.records import Frame, Stack

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3[.\d]*t?/|^<")


def name_of(stack: Stack) -> str:
    return f"pid {stack.pid}" if stack.rank is None else f"rank {stack.rank}"


def where(stacks: list[Stack]) -> list[str]:
    """A phrase for each place that a trainer is at. The one that most are at comes first."""
    by_place = defaultdict(list)
    for stack in stacks:
        by_place[_place(stack.frames)].append(stack)
    if len(by_place) == 1:
        return [
            f"{'it is' if len(stacks) == 1 else f'all {len(stacks)} are'} {next(iter(by_place))}"
        ]
    ordered = sorted(by_place.items(), key=lambda pair: -len(pair[1]))
    phrases = []
    for place, group in ordered:
        verb = "is" if len(group) == 1 else "are"
        if len(group) < len(ordered[0][1]):
            verb = "differs, and is" if len(group) == 1 else "differ, and are"
        phrases.append(f"{', '.join(map(name_of, group))} {verb} {place}")
    return phrases


def _place(frames: list[Frame]) -> str:
    if not frames:
        return "not answering"
    own = next((f for f in reversed(frames) if not _LIBRARY.search(f.file)), frames[-1])
    within = "" if own is frames[-1] else f", within {frames[-1].function}"
    return f"at {shown(own.file)}:{own.line} in {own.function}{within}"
