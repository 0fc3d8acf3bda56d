"""The words of each message for --notify. All that they quote is from records, so is redacted."""

import os
from collections import Counter
from contextlib import suppress

from guard.core.errors import GuardError
from guard.core.text import plural, printable
from guard.daemon.records import was_cancelled
from guard.manage.ranking import rank_runs
from guard.metrics.best import best_values
from guard.notifications.delivery import Notification
from guard.runs.command_line import line_for, line_in
from guard.runs.records import Manifest, Metrics, state_word
from guard.runs.run import RecordError, RunFolder
from guard.runs.sweeps import sweeps_in
from guard.supervisor.notify import NotifyRequest, Trouble
from guard.supervisor.summary import closing_message
from guard.views import wording
from guard.views.run_view import view_run

# Some services refuse a message of over 1,000 characters or so.
_MAX_METRICS, _MAX_REASONS, _MAX_LINE_LENGTH = 5, 2, 240

Runs = dict[RunFolder, Manifest]


def message_for(request: NotifyRequest, run: RunFolder) -> Notification | None:
    """None if all that has ended was cancelled before it started, or has been removed."""
    is_of_sweep = request.sweep is not None and request.trouble is None
    runs: Runs = {}
    for one in sweeps_in(run.runs_dir).get(request.sweep or "", []) if is_of_sweep else [run]:
        with suppress(RecordError):
            runs[one] = one.read_manifest()
    if request.manifest:
        runs[run] = request.manifest
    if all(map(was_cancelled, runs.values())):
        return None
    cwd = next(iter(runs.values())).cwd
    with suppress(OSError):
        os.chdir(cwd)  # paths and commands are given as from there
    if request.trouble:
        title, lines, level = _of_trouble(run, runs[run], request.trouble)
    elif request.sweep is not None:
        title, lines, level = _of_sweep(request.sweep, runs)
    else:
        title, lines, level = _of_run(run, runs[run])
    lines.append(f"On {os.uname().nodename}, in {cwd}")
    return Notification(_line(f"guard: {title}"), list(map(_line, lines)), level)


def _of_trouble(run: RunFolder, manifest: Manifest, trouble: Trouble) -> Notification:
    latest = _values("Latest", view_run(run).status.metrics)
    lines = [trouble.text, *latest, f"See: {line_for('show', run)}"]
    return Notification(f"{manifest.name} needs attention", lines, "warning")


def _of_run(run: RunFolder, manifest: Manifest) -> Notification:
    reason, attempts = manifest.reason, manifest.attempts
    if attempts:
        lines = closing_message(run, manifest)
    else:
        lines = [f"It could not be started: {reason.message}" if reason else "It never started."]
    if len(attempts) > 1:
        lines.append(f"That was attempt {len(attempts)}.")
    lines += [*_best(run, manifest), f"See: {line_for('show', run)}"]
    state = state_word(manifest.state, reason)
    title = f"{manifest.name} {state}"
    if state in ("interrupted", "ended"):
        return Notification(title, lines, "warning")
    return Notification(title, lines, "success" if manifest.state == "completed" else "failure")


def _of_sweep(name: str, runs: Runs) -> Notification:
    states = Counter(manifest.state for manifest in runs.values())
    counts = ", ".join(f"{count:,} {state}" for state, count in states.most_common())
    completed = {run: manifest for run, manifest in runs.items() if manifest.state == "completed"}
    lines = [f"{plural(len(runs), 'run')}: {counts}."]
    with suppress(GuardError):  # none has a loss or a score
        ranking = rank_runs(completed)
        best = next(iter(ranking.values))
        which = wording.params(runs[best].params) or runs[best].name
        lines += [f"Best run, by {ranking}: {which} ({best.id})", *_best(best, runs[best])]
    reasons = Counter((m.state, m.reason.message) for m in runs.values() if m.reason)
    lines += (f"{n:,} {state}: {why}" for (state, why), n in reasons.most_common(_MAX_REASONS))
    runs_dir = next(iter(runs)).runs_dir
    lines.append(f"See: {line_in(runs_dir, 'ls', '--sweep', name)}")
    title = f"sweep {name} ended: {counts}"
    if len(completed) == len(runs):
        return Notification(title, lines, "success")
    return Notification(title, lines, "warning" if completed else "failure")


def _best(run: RunFolder, manifest: Manifest) -> list[str]:
    return _values("Best", dict(best_values(run, manifest)))


def _values(which: str, values: Metrics) -> list[str]:
    pairs = ", ".join(wording.metric_pairs(values)[:_MAX_METRICS])
    return [f"{which} values: {pairs}"] if pairs else []


def _line(text: str) -> str:
    text = printable(text.strip())
    return text if len(text) <= _MAX_LINE_LENGTH else f"{text[: _MAX_LINE_LENGTH - 1]}…"
