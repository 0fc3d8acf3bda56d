"""The table of runs or of groups as aligned text, with as many columns as the terminal holds."""

from itertools import chain, zip_longest

from guard.core.text import first_few, plural
from guard.core.units import format_duration
from guard.views import wording
from guard.views.ls import MIN_ID_CELLS, run_state
from guard.views.table.result import Heading, Table
from guard.views.table.rows import Value
from guard.views.text import GAP, Cell, cells, clipped, columns
from guard.views.text import table as aligned

_FIELD_TITLES = {"run_id": "RUN", "duration_s": "TOOK", "started_at": "AGE"}
_MAX_TEXT_CELLS = 24  # of a setting, when room is short

_Columns = dict[Heading, list[Cell]]


def table_lines(table: Table) -> tuple[list[str], list[str]]:
    """The lines, and a note of any settings and metrics that there was no room for."""
    found = {h: column_cells(table, number) for number, h in enumerate(table.headings)}
    name = _unasked_field(found, "name")
    names = found.pop(name) if name else []
    if _width(found) > columns():
        _shorten(found, names)
    shown = _fitting(found)
    is_numeric = {
        heading: not any(isinstance(row[number], str) for row in table.rows)
        for number, heading in enumerate(table.headings)
    }
    right = [n for n, heading in enumerate(shown) if is_numeric[heading] or _is_age(heading)]
    lines = aligned(list(zip(*shown.values(), strict=True)), right=right)
    left_out = list(dict.fromkeys(h.subject for h in found if h not in shown and h.role != "field"))
    note = f"no room for {plural(len(left_out), 'column')}: {first_few(left_out)}; see --columns"
    return lines, [note] if left_out else []


def column_cells(table: Table, number: int) -> list[Cell]:
    """A column, under its title. Only guard's own titles are in capitals."""
    heading, values = table.headings[number], [row[number] for row in table.rows]
    if heading.role != "field":
        return [Cell(heading.name, "dim"), *(Cell(_text(v, heading)) for v in values)]
    title = heading.subject.upper()
    if not heading.is_asked or heading.subject != "started_at":
        title = _FIELD_TITLES.get(heading.subject, title)
    if heading.subject == "state" and table.runs:
        return [Cell(title, "dim"), *map(run_state, table.runs)]
    return [Cell(title, "dim"), *(Cell(_text(value, heading)) for value in values)]


def _text(value: Value, heading: Heading) -> str:
    if value is None:
        return "-"
    if _is_age(heading):
        return wording.age(str(value))
    if heading.role == "field" and heading.subject == "duration_s":
        return format_duration(float(value))
    return wording.metric_value(value) if heading.role == "metric" else wording.setting_value(value)


def _is_age(heading: Heading) -> bool:
    return (heading.role, heading.subject, heading.is_asked) == ("field", "started_at", False)


def _unasked_field(found: _Columns, key: str) -> Heading | None:
    return next(
        (h for h in found if (h.role, h.subject, h.is_asked) == ("field", key, False)), None
    )


def _width(found: _Columns) -> int:
    widths = [max(cells(cell.text) for cell in column) for column in found.values()]
    return sum(widths) + len(GAP) * (len(widths) - 1)


def _shorten(found: _Columns, names: list[Cell]) -> None:
    """Cut long text. Names that tell the runs apart replace the ids, and select a run as well."""
    if (label := _unasked_field(found, "run_id")) and len(set(names[1:])) == len(found[label]) - 1:
        found[label] = names
    for heading, column in found.items():
        if not heading.is_asked and heading.role != "metric":
            room = MIN_ID_CELLS if heading == label else _MAX_TEXT_CELLS
            column[1:] = [Cell(clipped(text, room), style) for text, style in column[1:]]


def _fitting(found: _Columns) -> _Columns:
    """What was asked for, and then metrics and settings in turn, and the times if all those fit."""
    subjects: dict[str, dict[str, _Columns]] = {"metric": {}, "setting": {}, "field": {}}
    shown: _Columns = {}
    for heading, column in found.items():
        is_time = heading.role == "field" and heading.subject in ("duration_s", "started_at")
        if heading.is_asked or (heading.role == "field" and not is_time):
            shown[heading] = column
        else:
            subjects[heading.role].setdefault(heading.subject, {})[heading] = column
    metrics, settings, times = (list(parts.values()) for parts in subjects.values())
    room = columns() - _width(shown)
    lead = 0 if any(heading.role == "metric" for heading in shown) else 1
    in_turn = chain.from_iterable(zip_longest(metrics[lead:], settings[3:]))
    for part in filter(None, [*metrics[:lead], *settings[:3], *in_turn, *times]):
        if (room := room - _width(part) - len(GAP)) < 0:
            break
        shown |= part
    return {heading: column for heading, column in found.items() if heading in shown}
