"""Adding the settings and the seed that the agent reports to those that guard read from outside."""

from collections import defaultdict
from copy import deepcopy
from functools import cached_property
from typing import Any

from guard.provenance import settings
from guard.provenance.redaction import Redactor
from guard.runs.agent_reports import SeedReport, SettingsReport
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.start import StartedAttempt

_MAX_PROCESSES = 32


class ReportedSettings:
    """What the command, the config files and earlier attempts gave always stays.

    Where processes disagree, a trainer is believed before any other, and then the lowest rank.
    """

    def __init__(self, started: StartedAttempt, record: LiveRecord) -> None:
        self._started, self._record = started, record
        manifest = record.manifest
        self._given_config, self._given_seed = manifest.config, manifest.seed
        self._earlier_names = manifest.reported_fields
        self._settings: dict[int, dict[str, Any]] = defaultdict(dict)  # by pid, as are the next
        self._seeds: dict[int, SeedReport] = {}
        self._ranks: dict[int, int] = {}

    def redacted(self, report: SettingsReport) -> SettingsReport:
        """For the thread that reads reports, since this uses the disk."""
        from guard.provenance import fingerprints

        known = set(self._redactor.known_values)
        settings.redact("", report.settings, self._redactor)  # one may recur under a harmless name
        fingerprints.note(self._started.folder, set(self._redactor.known_values) - known)
        return SettingsReport(settings.redact("", report.settings, self._redactor))

    def add(self, pid: int, report: SettingsReport | SeedReport) -> None:
        if isinstance(report, SeedReport):
            self._seeds.setdefault(pid, report)
        else:
            settings.merge(self._settings[pid], report.settings)
        for by_pid in (self._settings, self._seeds):
            if len(by_pid) > _MAX_PROCESSES:  # a script may run another for each of its files
                del by_pid[max(list(by_pid)[:-1], key=self._distrust)]
        self._record_all()

    def on_trainer(self, pid: int, rank: int) -> None:
        if pid not in self._ranks:
            self._ranks[pid] = rank
            self._record_all()

    def on_patch(self, fields: dict[str, Any]) -> None:
        """The provenance worker's findings may come before or after the reports."""
        if "config" in fields:
            self._given_config, self._given_seed = fields["config"], fields.get("seed")
            self._record_all()

    @cached_property
    def _redactor(self) -> Redactor:
        return self._started.provenance.redactor()

    def _distrust(self, pid: int) -> tuple[bool, int]:
        return pid not in self._ranks, self._ranks.get(pid, 0)

    def _record_all(self) -> None:
        if not (self._settings or self._seeds):
            return
        config, names = deepcopy(self._given_config), list(self._earlier_names)
        for pid in sorted(self._settings, key=self._distrust):
            names += settings.fill_in(config, deepcopy(self._settings[pid]), "config.")
        seed = self._given_seed
        if seed is None:
            pids = sorted(self._seeds, key=lambda p: (self._distrust(p), self._seeds[p].process))
            seed = self._seeds[pids[0]].seed if pids else settings.find_seed(config)
            names += [] if seed is None else ["seed"]
        self._record.update(config=config, seed=seed, reported_fields=names)
