"""`--wandb`: passing a live run's records on to Weights & Biases."""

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
from guard.remotes.wandb.rows import METRICS, ROW, Row, Rows, Taken
from guard.remotes.wandb.sdk import Sdk
from guard.runs.messages import Message, WarningMessage
from guard.runs.records import SCHEMA_VERSION, Manifest
from guard.runs.run import RunFolder
from guard.supervisor.job import wandb_mode

_EVERY_S = 30.0
_LONGEST_WAIT_S = 300.0  # between tries, which double their distance while they fail
_PATIENCE_AT_END_S = 60.0
_ROWS_A_DELIVERY = 5000
_DELIVERIES_A_PROCESS = 120  # the SDK keeps something of each run that it has opened


class _Account(Struct, kw_only=True):
    """wandb.json, from which the next attempt carries on."""

    schema_version: int = SCHEMA_VERSION
    target: str
    taken: Taken = field(default_factory=Taken)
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
    mode = wandb_mode(os.environ)
    with closing(Sdk()) as sdk:
        if mode == "online":
            threading.Thread(target=_limit_the_end, args=(run, ended, sdk), daemon=True).start()
            _keep_sending(_Courier(run, manifest, target, sdk), ended, notify)
        elif mode == "offline":
            ended.wait()
            try:
                _write_offline(run, target, sdk)
            except (GuardError, OSError) as error:
                notify(WarningMessage("wandb", f"no offline W&B run was written: {error}."))


def _limit_the_end(run: RunFolder, ended: threading.Event, sdk: Sdk) -> None:
    ended.wait()
    time.sleep(exit_timeout_s(run, _PATIENCE_AT_END_S))
    sdk.give_up()


def _keep_sending(
    courier: "_Courier", ended: threading.Event, notify: Callable[[Message], None]
) -> None:
    wait_s = _EVERY_S
    while True:
        final, was_failing = ended.is_set(), wait_s > _EVERY_S
        try:
            courier.catch_up(final=final)
            wait_s = _EVERY_S
        except (GuardError, OSError) as error:
            wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
            if not final:
                then = "The run carries on, and guard tries again until it ends."
                notify(WarningMessage("wandb", f"not logging to {courier.target}: {error}. {then}"))
            elif not was_failing:
                lack = f"{courier.target} lacks the end of this run"
                notify(
                    WarningMessage("wandb:end", f"{lack}: {error}. The run's own record is whole.")
                )
        if final:
            return
        ended.wait(wait_s)


class _Courier:
    def __init__(self, run: RunFolder, manifest: Manifest, target: str, sdk: Sdk) -> None:
        self.target, self._run, self._sdk = target, run, sdk
        self._file = run.path / "wandb.json"
        self._account = self._load()
        self._rows = Rows(run, manifest, self._account.taken)
        self._attempt = manifest.attempts[-1].number
        self._in_doubt = self._attempt > 1  # of what W&B has
        self._deliveries = 0

    def catch_up(self, *, final: bool) -> None:
        account, more = self._account, True
        while more:
            self._sdk.call("start")  # first, since it is slow and the records grow meanwhile
            if self._in_doubt:
                self._reconcile()
            account.outbox += islice(self._rows.new(), _ROWS_A_DELIVERY - len(account.outbox))
            more = len(account.outbox) == _ROWS_A_DELIVERY
            self._save()
            self._in_doubt = True
            self._deliver(final=final and not more)
            self._in_doubt = False
            self._arrived(len(account.outbox))

    def _deliver(self, *, final: bool) -> None:
        manifest, account = self._run.read_manifest(), self._account
        self._sdk.call(
            "deliver",
            target=self.target,
            rows_file=_rows_file(self._sdk, account.outbox, account.delivered + 1),
            facts=self._rows.facts(manifest),
            exit_code=_exit_code(manifest) if final else None,
        )
        self._deliveries += 1
        if self._deliveries % _DELIVERIES_A_PROCESS == 0:
            self._sdk.close()

    def _reconcile(self) -> None:
        """A delivery that failed may have arrived all the same, or in part."""
        account = self._account
        count = self._sdk.call("last_row", target=self.target, run_id=self._run.id)
        count -= account.delivered
        if count > len(account.outbox):  # earlier attempts were logged from another copy of the run
            account.taken.first_attempt = self._attempt
        self._arrived(max(0, count))

    def _arrived(self, count: int) -> None:
        self._account.delivered += count
        del self._account.outbox[:count]
        self._save()

    def _load(self) -> _Account:
        with suppress(OSError, ValueError):
            account = jsonio.decode(self._file.read_bytes(), _Account)
            if account.target == self.target:
                return account
        return _Account(target=self.target)

    def _save(self) -> None:
        with suppress(OSError):  # the next attempt can do without
            write_atomic(self._file, jsonio.encode(self._account))


def _write_offline(run: RunFolder, target: str, sdk: Sdk) -> None:
    """The SDK cannot resume an offline run, so each attempt writes the whole of it again."""
    manifest = run.read_manifest()
    rows = Rows(run, manifest, Taken())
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


def _rows_file(sdk: Sdk, rows: Iterable[Row], first_number: int) -> str:
    with open(sdk.scratch / "rows.jsonl", "w") as file:
        for number, row in enumerate(rows, first_number):
            # In wandb.json, which is strict JSON, a NaN has become text.
            texts = (k for k, v in row.items() if isinstance(v, str) and k.startswith(METRICS))
            print(json.dumps(row | {k: float(row[k]) for k in texts} | {ROW: number}), file=file)
    return file.name


def _exit_code(manifest: Manifest) -> int:
    """W&B shows 0 as finished, which a trainer that obeyed a stop has not."""
    return manifest.exit_code or int(manifest.state != "completed")
