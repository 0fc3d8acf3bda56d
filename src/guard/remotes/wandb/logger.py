"""`--wandb`: sending a live run's records to Weights & Biases."""

import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from itertools import islice

from msgspec import Struct, field

from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError
from guard.remotes.transport import exit_timeout_s
from guard.remotes.wandb.rows import METRICS, ROW, Row, RowReader, RowsTaken
from guard.remotes.wandb.sdk import SdkProcess
from guard.runs.messages import Message, WarningMessage
from guard.runs.records import SCHEMA_VERSION, Manifest
from guard.runs.run import RunFolder
from guard.supervisor.job import wandb_mode

_SEND_EVERY_S = 30.0
_MAX_BACK_OFF_S = 300.0  # the wait doubles with each failure, up to this
_EXIT_TIMEOUT_S = 60.0
_ROWS_PER_DELIVERY = 5000
_DELIVERIES_PER_PROCESS = 120  # the SDK leaks memory for each run that it opens


class _UploadState(Struct, kw_only=True):
    """wandb.json, from which the next attempt continues."""

    schema_version: int = SCHEMA_VERSION
    target: str
    taken: RowsTaken = field(default_factory=RowsTaken)
    delivered: int = 0  # rows, which are numbered from 1
    outbox: list[Row] = []  # taken, and not known to have arrived


def follow(
    run: RunFolder,
    manifest: Manifest,
    target: str,
    *,
    ended: threading.Event,
    notify: Callable[[Message], None],
) -> None:
    """The worker's entry point: log to the project `target` until `ended`, and then finish."""
    mode = wandb_mode(os.environ)
    with closing(SdkProcess()) as sdk:
        if mode == "online":
            threading.Thread(
                target=_cancel_after_exit_timeout, args=(run, ended, sdk), daemon=True
            ).start()
            _keep_sending(_Uploader(run, manifest, target, sdk), ended, notify)
        elif mode == "offline":
            ended.wait()
            try:
                _write_offline(run, target, sdk)
            except (GuardError, OSError) as error:
                notify(WarningMessage("wandb", f"no offline W&B run was written: {error}."))


def _cancel_after_exit_timeout(run: RunFolder, ended: threading.Event, sdk: SdkProcess) -> None:
    ended.wait()
    time.sleep(exit_timeout_s(run, _EXIT_TIMEOUT_S))
    sdk.cancel()


def _keep_sending(
    uploader: "_Uploader", ended: threading.Event, notify: Callable[[Message], None]
) -> None:
    wait_s = _SEND_EVERY_S
    while True:
        final, was_failing = ended.is_set(), wait_s > _SEND_EVERY_S
        try:
            uploader.catch_up(final=final)
            wait_s = _SEND_EVERY_S
        except (GuardError, OSError) as error:
            wait_s = min(2 * wait_s, _MAX_BACK_OFF_S)
            if not final:
                then = "The run carries on, and guard tries again until it ends."
                notify(
                    WarningMessage("wandb", f"not logging to {uploader.target}: {error}. {then}")
                )
            elif not was_failing:
                lack = f"{uploader.target} lacks the end of this run"
                notify(
                    WarningMessage("wandb:end", f"{lack}: {error}. The run's own record is whole.")
                )
        if final:
            return
        ended.wait(wait_s)


class _Uploader:
    """Sends a run's new rows in batches, each row exactly once."""

    def __init__(self, run: RunFolder, manifest: Manifest, target: str, sdk: SdkProcess) -> None:
        self.target, self._run, self._sdk = target, run, sdk
        self._file = run.path / "wandb.json"
        self._state = self._load()
        self._rows = RowReader(run, manifest, self._state.taken)
        self._attempt = manifest.attempts[-1].number
        self._needs_reconcile = self._attempt > 1  # W&B may have more rows than `_state` says
        self._deliveries = 0

    def catch_up(self, *, final: bool) -> None:
        state, more = self._state, True
        while more:
            self._sdk.call("start")  # first, since it is slow and the records grow meanwhile
            if self._needs_reconcile:
                self._reconcile()
            state.outbox += islice(self._rows.new(), _ROWS_PER_DELIVERY - len(state.outbox))
            more = len(state.outbox) == _ROWS_PER_DELIVERY
            self._save()
            self._needs_reconcile = True
            self._deliver(final=final and not more)
            self._needs_reconcile = False
            self._mark_delivered(len(state.outbox))

    def _deliver(self, *, final: bool) -> None:
        manifest, state = self._run.read_manifest(), self._state
        self._sdk.call(
            "deliver",
            target=self.target,
            rows_file=_rows_file(self._sdk, state.outbox, state.delivered + 1),
            facts=self._rows.facts(manifest),
            exit_code=_exit_code(manifest) if final else None,
        )
        self._deliveries += 1
        if self._deliveries % _DELIVERIES_PER_PROCESS == 0:
            self._sdk.close()

    def _reconcile(self) -> None:
        """Ask W&B which rows it has, since a failed delivery may have arrived anyway."""
        state = self._state
        count = self._sdk.call("last_row", target=self.target, run_id=self._run.id)
        count -= state.delivered
        if count > len(state.outbox):  # earlier attempts were logged from another copy of the run
            state.taken.first_attempt = self._attempt
        self._mark_delivered(max(0, count))

    def _mark_delivered(self, count: int) -> None:
        self._state.delivered += count
        del self._state.outbox[:count]
        self._save()

    def _load(self) -> _UploadState:
        with suppress(OSError, ValueError):
            state = jsonio.decode(self._file.read_bytes(), _UploadState)
            if state.target == self.target:
                return state
        return _UploadState(target=self.target)

    def _save(self) -> None:
        with suppress(OSError):  # the next attempt can manage without the file
            write_atomic(self._file, jsonio.encode(self._state))


def _write_offline(run: RunFolder, target: str, sdk: SdkProcess) -> None:
    """The SDK cannot resume an offline run, so each attempt writes the whole of it again."""
    manifest = run.read_manifest()
    rows = RowReader(run, manifest, RowsTaken())
    written = sdk.call(
        "write_offline",
        target=target,
        rows_file=_rows_file(sdk, rows.new(), 1),
        facts=rows.facts(manifest),
        exit_code=_exit_code(manifest),
    )
    folder = run.path / "offline-wandb"  # `wandb sync` skips a name that starts otherwise
    shutil.rmtree(folder, ignore_errors=True)
    shutil.move(written, folder)


def _rows_file(sdk: SdkProcess, rows: Iterable[Row], first_number: int) -> str:
    with open(sdk.scratch / "rows.jsonl", "w") as file:
        for number, row in enumerate(rows, first_number):
            # In wandb.json, which is strict JSON, a NaN has become text.
            texts = (k for k, v in row.items() if isinstance(v, str) and k.startswith(METRICS))
            print(json.dumps(row | {k: float(row[k]) for k in texts} | {ROW: number}), file=file)
    return file.name


def _exit_code(manifest: Manifest) -> int:
    """W&B shows 0 as finished, which a trainer that obeyed a stop has not."""
    return manifest.exit_code or int(manifest.state != "completed")
