"""A run as a row of the table: its fields, its settings by dotted name, and its metrics."""

import json
import os
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from guard.core import jsonio
from guard.metrics.ranges import Range, read_ranges
from guard.metrics.series import MAX_SUMMARY_NAMES
from guard.provenance.configs import argument_settings, parse_value
from guard.runs.records import Metrics, state_word
from guard.runs.run import RUNS_DIR_NAME
from guard.views.table.summaries import RunSummary, Summary, folder_of

Value = str | int | float | bool | None  # None where a run has no such value

FIELDS = (
    *("run_id", "state", "name", "project", "sweep", "reason", "exit_code"),
    *("started_at", "ended_at", "duration_s", "git_sha", "git_dirty", "nan_weights"),
)


class Row:
    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self.is_completed = summary.state == "completed"
        self.params: dict[str, str] = {}
        self.settings: dict[str, Value] = {}  # by `setting_key`
        self.changed: list[str] = []  # the keys of the settings that a resume has changed
        self.contradicted: list[str] = []  # the params for which it recorded another number
        self._last: Metrics = {}
        if isinstance(summary, RunSummary):
            self.params, self._last = summary.params, summary.metrics
            _add_settings(self.settings, summary.config, "")
            for name, text in summary.params.items():
                recorded, given = self.settings.get(key := setting_key(name)), typed(text)
                if recorded != given and {type(recorded), type(given)} <= {int, float}:
                    self.contradicted.append(name)
                self.settings[key] = given
            if summary.seed is not None:
                self.settings.setdefault("seed", summary.seed)
            for words in summary.added_arguments:
                self._change_settings(words)

    def _change_settings(self, arguments: list[str]) -> None:
        for name, value in argument_settings(arguments):
            old = self.settings.pop(key := setting_key(name), None)
            _add_settings(self.settings, {name: value}, "")
            if comparable(old) != comparable(self.settings.get(key)):
                self.changed.append(key)

    @property
    def replay_of(self) -> str | None:
        parent = self.summary.parent if isinstance(self.summary, RunSummary) else None
        return parent.run_id if parent and parent.kind == "replay" else None

    def field(self, name: str) -> Value:
        """One of `FIELDS`."""
        summary = self.summary
        if name == "project":
            return _project(summary.runs_dir or "")
        if not isinstance(summary, RunSummary):
            return {"run_id": summary.run_id, "state": "unreadable"}.get(name)
        if name == "state":
            return "stale" if summary.stale else state_word(summary.state, summary.reason)
        if name == "reason":
            return summary.reason.kind if summary.reason else None
        value: Value = getattr(summary, name)
        return value

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The last values, with those that the manifest has no room for."""
        last = self._last
        if len(last) >= MAX_SUMMARY_NAMES:
            with suppress(OSError, ValueError):
                last = (
                    jsonio.decode(folder_of(self.summary).latest_metrics_file.read_bytes(), Metrics)
                    | last
                )
        return {name: _number(v) if isinstance(v, str) else v for name, v in last.items()}

    @cached_property
    def ranges(self) -> dict[str, Range]:
        return read_ranges(folder_of(self.summary), self._last)


def setting_key(name: str) -> str:
    """`batch-size` and `batch_size` are one setting."""
    return name.replace("-", "_")


@lru_cache(maxsize=4096)
def typed(text: str) -> Value:
    """A value as it was typed on a command line: `1e-3` is a number, and `none` stays a word."""
    value = parse_value(text)
    if isinstance(value, list | dict):
        return _as_text(value)
    return text if value is None else value


def comparable(value: Value) -> Value:
    """The same for values that mean the same, as the text `1e-3` and the number 0.001 do."""
    if isinstance(value, str):
        return typed(value)
    return value if value == value else "NaN"


def _add_settings(found: dict[str, Value], config: dict[str, Any], prefix: str) -> None:
    for name, value in config.items():
        key, kind = prefix + setting_key(name) if "-" in name else prefix + name, type(value)
        if kind is dict:
            _add_settings(found, value, f"{key}.")
        elif value is not None:
            found[key] = _as_text(value) if kind is list else value


def _as_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _number(text: str) -> float:
    """A record spells NaN and the infinities as text."""
    try:
        return float(text)
    except ValueError:
        return float("nan")


@lru_cache(maxsize=256)
def _project(runs_dir: str) -> str:
    """The folder that the runs belong to, as a shell would take it: `~/vision`."""
    folder, home = Path(runs_dir.removesuffix(f"/{RUNS_DIR_NAME}")), os.path.expanduser("~")
    return str("~" / folder.relative_to(home) if folder.is_relative_to(home) else folder)
