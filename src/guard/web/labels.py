"""What tells runs apart on a page: a label and a colour, which stay as other runs come and go."""

from collections import Counter
from collections.abc import Sequence

from guard.runs.run import RunFolder
from guard.views.table.summaries import RunSummary, Summary

# Each is legible on both white and black. Those that are near in this order are unlike.
COLOURS = (
    *("#3b82f6", "#f0703c", "#14a3a3", "#d946a8", "#8b5cf6"),
    *("#d4a017", "#5aa82e", "#e5484d", "#38b6e8", "#a97155"),
)
GREY = "#8190a5"


class Labels:
    """A run's label is its name, numbered if others have that too: `train #2`."""

    def __init__(self, oldest_first: Sequence[Summary]) -> None:
        names = [run.name if isinstance(run, RunSummary) else run.run_id for run in oldest_first]
        counts, seen = Counter(names), Counter[str]()
        self._found: dict[tuple[str | None, str], tuple[int, str]] = {}
        for place, (run, name) in enumerate(zip(oldest_first, names, strict=True)):
            seen[name] += 1
            label = name if counts[name] == 1 else f"{name} #{seen[name]}"
            self._found[run.runs_dir, run.run_id] = place, label

    def of(self, run: Summary) -> str:
        return self._found[run.runs_dir, run.run_id][1]

    def of_folder(self, run: RunFolder, otherwise: str) -> str:
        return self._found.get((str(run.runs_dir), run.id), (0, otherwise))[1]

    def colours(self, lines: Sequence[Sequence[Summary]]) -> list[str]:
        """One for each line, given its runs. It goes by their age, unless an older line has it.

        Past the tenth, lines are grey.
        """
        places = [min(self._found[r.runs_dir, r.run_id][0] for r in runs) for runs in lines]
        found, count = [GREY] * len(lines), len(COLOURS)
        for place, number in sorted((place, n) for n, place in enumerate(places[:count])):
            in_turn = (COLOURS[(place + later) % count] for later in range(count))
            found[number] = next(colour for colour in in_turn if colour not in found)
        return found
