"""The output of `guard queue`."""

import click

from guard.daemon.queue_commands import ListedJob
from guard.views import wording
from guard.views.text import GAP, Cell, cells, clipped, columns, heading, styled, table

_STATE_STYLES = {"started": "cyan", "parked": "yellow", "held": "red"}


def queue_lines(jobs: list[ListedJob]) -> list[str]:
    """The table of jobs. A job's note goes on a line of its own if it does not fit beside it."""
    rows = [heading("JOB", "STATE", "PRIORITY", "GPUS", "AGE"), *map(_row, jobs)]
    lines, room = [], columns()
    for line, job in zip(table(rows, right=(2, 3, 4)), [None, *jobs], strict=True):
        note = _note(job) if job else ""
        if not note:
            lines.append(line)
        elif cells(click.unstyle(line) + GAP + note) <= room:
            lines.append(line + GAP + styled(note, "dim"))
        else:
            lines += [line, GAP + styled(clipped(note, room - len(GAP)), "dim")]
    return lines


def _row(job: ListedJob) -> list[Cell]:
    state = Cell(job.state, _STATE_STYLES.get(job.state))
    figures = str(job.priority), str(job.gpus), wording.age(job.submitted_at)
    return [Cell(job.run_id), state, *map(Cell, figures)]


def _note(job: ListedJob) -> str:
    resuming = job.resuming and job.state == "queued"
    parts = [
        wording.params(job.params),
        "to be resumed" if resuming else None,
        job.reason,
        "preemptible" if job.preemptible else None,
        f"reserves {job.reserves}" if job.reserves and not job.reason else None,
    ]
    return "; ".join(filter(None, parts))
