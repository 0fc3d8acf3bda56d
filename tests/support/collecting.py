"""A real metrics collector on a thread, over a run folder with no supervisor."""

import json
import threading
from contextlib import contextmanager

from msgspec.structs import replace

from guard.core import clock
from guard.metrics.collector import Collector
from guard.metrics.history import read_history
from guard.runs.records import Limits

from support.records import make_run, update


def start_run(project, *arguments, name="train"):
    """A live run that began just now, whose short stall timeout makes the collector poll often."""
    run = make_run(project, name, "running", limits=Limits(stall_timeout_s=0.4))
    run.output_dir.mkdir()
    run.lock_file.touch()
    (attempt,) = run.read_manifest().attempts
    command = ["train.py", *arguments]
    update(run, attempts=[replace(attempt, started_at=clock.stamp(), command=command)])
    return run


def resume(run, checkpoint):
    attempts = run.read_manifest().attempts
    attempt = replace(
        attempts[-1],
        number=len(attempts) + 1,
        started_at=clock.stamp(),
        resumed_from=checkpoint and checkpoint.number,
    )
    update(run, attempts=[*attempts, attempt])


def append(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(text if isinstance(text, bytes) else text.encode())


def log(run, *records):
    path = run.logged_metrics_file(run.read_manifest().attempts[-1].number)
    append(path, "".join(json.dumps(record) + "\n" for record in records))


def series(run, name="loss"):
    return [(point.step, point.values[name]) for point in read_history(run) if name in point.values]


def latest(run):
    return json.loads((run.path / "metrics.json").read_text())


class Reported:
    """What the collector passed to its callbacks."""

    def __init__(self):
        self.metrics, self.diverged, self.warnings = [], [], []
        self.polls = 0

    @property
    def last(self):
        return self.metrics[-1] if self.metrics else {}


@contextmanager
def collecting(run, folders=()):
    reported = Reported()

    def known_folders():
        reported.polls += 1
        return list(map(str, folders))

    collector = Collector(
        run,
        run.read_manifest(),
        folders=known_folders,
        on_metrics=reported.metrics.append,
        on_diverged=reported.diverged.append,
        on_warning=lambda kind, message: reported.warnings.append(message),
    )
    thread = threading.Thread(target=collector.run)
    thread.start()
    try:
        yield reported
    finally:
        collector.finish()
        thread.join()


def collect(run, folders=()):
    """Read everything once, as at the end of a run."""
    with collecting(run, folders) as reported:
        return reported
