"""Every use of the W&B SDK. Only sdk_main.py imports this. A `target` is ENTITY/PROJECT."""

import io
import json
import shutil
import tempfile
from contextlib import redirect_stderr
from functools import cache
from pathlib import Path
from typing import Any

import wandb

from guard.remotes.transport import TIMEOUT_S, MissingError, UnreachableError
from guard.remotes.wandb.rows import ELAPSED, EVENT, READINGS, ROW, STEP

_STORE_RUN = "guard-store"  # the W&B run whose files are a remote's objects
_SAMPLES = 10_000
_FILES_PER_PAGE = 500
# By default the SDK retries for minutes or days. guard does its own retrying.
_SHORT_RETRIES: dict[str, Any] = {
    "init_timeout": TIMEOUT_S,
    "x_graphql_timeout_seconds": TIMEOUT_S,
    "x_graphql_retry_max": 1,
    "x_graphql_retry_wait_min_seconds": 0.2,
    "x_graphql_retry_wait_max_seconds": 1,
    "x_file_stream_retry_max": 2,
    "x_file_stream_retry_wait_min_seconds": 0.2,
    "x_file_stream_retry_wait_max_seconds": 1,
    "x_file_transfer_retry_max": 2,
    "x_file_transfer_retry_wait_min_seconds": 0.2,
    "x_file_transfer_retry_wait_max_seconds": 1,
}
_NO_SIDE_EFFECTS: dict[str, Any] = {
    "console": "off",
    "symlink": False,
    "save_code": False,
    "disable_git": True,
    "x_save_requirements": False,
    "x_disable_viewer": True,
    "stop_fn": lambda: None,  # the Stop button is for the script
}
_store_runs: dict[str, Any] = {}


@cache
def start() -> None:
    wandb.setup(wandb.Settings(**_SHORT_RETRIES))


def deliver(*, target: str, facts: dict[str, Any], rows_file: str, exit_code: int | None) -> None:
    """Join the run as a second writer, add the rows, and leave. An exit code ends the run.

    A writer learns whether its rows arrived only when it leaves. It also sends the whole config and
    summary, so one that stayed would keep undoing what the script has set since it joined.
    """
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()) as stderr:
        run = _init_run(
            target,
            facts,
            mode="shared",
            resume="allow",
            root_dir=folder,
            x_label="guard",
            x_primary=False,
            x_update_finish_state=exit_code is not None,
            x_skip_transaction_log=True,
            finish_timeout=TIMEOUT_S,
            finish_timeout_raises=True,
        )
        _log_rows(run, facts, rows_file)
        run.finish(exit_code)
    if "Fatal error while uploading" in stderr.getvalue():  # finish() does not raise for that
        raise UnreachableError("W&B did not take the data")


def write_offline(*, target: str, facts: dict[str, Any], rows_file: str, exit_code: int) -> str:
    """Write an offline run, and return the folder to give to `wandb sync`."""
    run = _init_run(target, facts, mode="offline", root_dir=tempfile.mkdtemp())
    folder = Path(run.dir).parent
    _log_rows(run, facts, rows_file)
    run.finish(exit_code)
    wandb.teardown()  # which waits until the file is closed
    shutil.rmtree(folder / "logs")
    return str(folder)


def last_row(*, target: str, run_id: str) -> int:
    """The highest number of guard's rows in W&B. The summary is not used: it can be ahead."""
    run = _find_run(target, run_id)
    rows = run.history(keys=[ROW], samples=_SAMPLES, pandas=False) if run else []
    return max((int(row[ROW]) for row in rows), default=0)


def list_files(*, target: str, folder: str) -> dict[str, int]:
    files = _files(target, f"{folder}/%" if folder else "%")
    return {name: file.size for name, file in files.items() if name.rpartition("/")[0] == folder}


def download(*, target: str, name: str, root: str) -> None:
    if name not in (files := _files(target, name)):
        raise MissingError(f"wandb://{target} has no {name}")
    files[name].download(root, replace=True).close()


def upload(*, target: str, name: str, root: str) -> None:
    """Upload as a run's file. An artifact would be staged, cached, and listed only later."""
    if not _store_run(target):
        entity, project = target.split("/")
        _store_runs[target] = _api().create_run(run_id=_STORE_RUN, project=project, entity=entity)
    _store_runs[target].upload_file(f"{root}/{name}", root)


def delete(*, target: str, name: str) -> None:
    if file := _files(target, name).get(name):
        file.delete()


def _init_run(target: str, facts: dict[str, Any], **settings: Any) -> wandb.Run:
    entity, project = target.split("/")
    run = wandb.init(
        entity=entity,
        project=project,
        id=facts["id"],
        config={"guard": facts["config"]},
        settings=wandb.Settings(**_NO_SIDE_EFFECTS, **settings),
    )
    if not run.resumed:  # or it would replace a name that the script or the user gave
        run.name = facts["name"]
    return run


def _log_rows(run: wandb.Run, facts: dict[str, Any], rows_file: str) -> None:
    run.define_metric(f"{READINGS}*", step_metric=ELAPSED, step_sync=False)
    for name in facts["stepped"]:
        if name != STEP and "*" not in name:
            run.define_metric(name, step_metric=STEP, step_sync=False)
    with open(rows_file) as rows:
        for row in map(json.loads, rows):
            run.log(row)
            if EVENT in row:
                run.write_logs(row[EVENT])
    run.summary.update(facts["summary"])


@cache
def _api() -> wandb.Api:
    start()
    return wandb.Api(timeout=int(TIMEOUT_S))


def _find_run(target: str, run_id: str) -> Any:
    api: Any = _api()
    api.flush()
    try:
        return api.run(f"{target}/{run_id}")
    except wandb.errors.CommError as error:
        if "Could not find run" not in str(error):
            raise
        return None


def _store_run(target: str) -> Any:
    _store_runs[target] = _store_runs.get(target) or _find_run(target, _STORE_RUN)
    return _store_runs[target]


def _files(target: str, like: str) -> dict[str, Any]:
    """The files that match an SQL LIKE pattern, in which an underscore is a wildcard too."""
    store = _store_run(target)
    files = store.files(pattern=like, per_page=_FILES_PER_PAGE) if store else []
    # A file is named before it is uploaded, and has no size until then.
    return {file.name: file for file in files if file.size}
