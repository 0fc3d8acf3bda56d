"""The table of runs as CSV, for pandas and spreadsheets."""

import csv
import io
import math

from guard.core.text import printable
from guard.views.table.result import Table
from guard.views.table.rows import Value, typed

_STARTS_A_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # and their full-width forms


def table_csv(table: Table) -> bytes:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(_field(heading.name) for heading in table.headings)
    writer.writerows(map(_field, row) for row in table.rows)
    text = out.getvalue()
    # Without the byte order mark, Excel reads UTF-8 as the system's code page.
    return text.encode("ascii" if text.isascii() else "utf-8-sig")


def _field(value: Value) -> Value:
    if isinstance(value, float) and not math.isfinite(value):
        # To a spreadsheet `-inf` is a formula. pandas reads this number as minus infinity.
        return "NaN" if math.isnan(value) else "inf" if value > 0 else "-1e999"
    if not isinstance(value, str):
        return value
    text = value if value.isprintable() else "\n".join(map(printable, value.split("\n")))
    is_formula = text.lstrip().startswith(_STARTS_A_FORMULA) and isinstance(typed(text), str)
    return f"'{text}" if is_formula else text
