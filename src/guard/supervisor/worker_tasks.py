"""What each of a supervisor's workers does. workers.py starts them, through worker_main.py.

Each task imports only what it needs, to keep its process small.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn, cast

from guard.core import jsonio, procfs
from guard.core.threads import lower_priority
from guard.runs.messages import (
    MESSAGE_FD,
    Diverged,
    Finished,
    Idle,
    ManifestPatch,
    Message,
    MetricsLogged,
    OutputFolders,
    Progress,
    SnapshotsChecked,
    WarningMessage,
    WorkerArgs,
    WorkerOrder,
)
from guard.runs.run import RunFolder, attached_pid

Task = Callable[[RunFolder, WorkerArgs], None]

_sending = threading.Lock()


def serve(name: str, task: Task) -> NoReturn:
    """Read the worker's arguments from the supervisor, run the task, and exit."""
    os.set_inheritable(MESSAGE_FD, False)
    args = jsonio.decode(sys.stdin.buffer.readline(), WorkerArgs)
    try:
        task(RunFolder(Path(args.run)), args)
        _send(Finished())
    except Exception as error:
        import traceback

        text = f"guard's work on {name} failed ({error!r}). The run is not affected."
        _send(WarningMessage(f"helper:{name}", text, traceback.format_exc()))
    os._exit(0)


def capture_provenance(run: RunFolder, args: WorkerArgs) -> None:
    from guard.provenance.capture import capture
    from guard.provenance.startup import CaptureRequest

    _obey({})
    request = jsonio.from_plain(args.details, CaptureRequest)
    if request.environment is not None:
        os.environ.clear()
        os.environ.update({name: value for name, value in request.environment.items() if name})
    for fields in capture(run, request, _send):
        _send(ManifestPatch(fields))


def track_checkpoints_and_metrics(run: RunFolder, args: WorkerArgs) -> None:
    from guard.checkpoints.tracker import Tracker
    from guard.metrics.collector import Collector

    def tree_pids() -> list[int]:
        if (attempt := args.manifest.attempts[-1]).attached:
            return procfs.descendants(pid) if (pid := attached_pid(attempt)) else []
        parent = args.keeper_pid if procfs.running(args.keeper_pid) else os.getppid()
        return procfs.descendants(*(set(procfs.children(parent)) - {os.getpid()}))

    def notify(message: Message) -> None:
        if isinstance(message, OutputFolders):
            folders[:] = [folder for folder in message.folders if folder not in message.doubted]
            collector.on_new_folders()
        if watcher:
            watcher.observe(message)
        _send(message)

    def collect() -> None:
        lower_priority()
        collector.run()

    folders: list[str] = []
    watcher = None
    if args.manifest.attempts[-1].resumed_from is not None:
        from guard.checkpoints.started_over import ResumeWatcher

        watcher = ResumeWatcher(run, args.manifest, _send)
    tracker = Tracker(run, args.manifest, pids=tree_pids, notify=notify, keeper_pid=args.keeper_pid)
    collector = Collector(
        run,
        args.manifest,
        folders=folders.copy,
        on_metrics=lambda metrics: notify(MetricsLogged(metrics)),
        on_diverged=lambda text: _send(Diverged(text)),
        on_warning=lambda kind, text: _send(WarningMessage(kind, text)),
        on_progress=lambda *progress: _send(Progress(*progress)),
    )
    complete = partial(tracker.finish, completed=True)
    _obey({"hurry": tracker.hurry, "finish": tracker.finish, "complete": complete})
    collecting = threading.Thread(target=collect, daemon=True)
    collecting.start()
    tracker.run()
    collector.finish()  # last, when every folder that the run wrote to is known
    collecting.join()
    if watcher:
        watcher.finish()


def store_checkpoints(run: RunFolder, args: WorkerArgs) -> None:
    from guard.checkpoints.retention import Retention

    def end(order: WorkerOrder) -> None:
        try:  # at once, since it may cancel a copy that is under way
            retention.attempt_ended(completed=order == "complete")
        finally:
            orders.put(order)
            ended.set()

    retention, ended = Retention(run, args.manifest, _send), threading.Event()
    orders: SimpleQueue[WorkerOrder] = SimpleQueue()
    actions: dict[WorkerOrder, Callable[[WorkerOrder], None]] = {
        "look": orders.put,
        "leave": orders.put,
        "mark": orders.put,
        "finish": end,
        "complete": end,
    }
    obeyed = {order: partial(action, order) for order, action in actions.items()}
    _obey({"hurry": retention.stop_compressing, **obeyed})
    while (order := orders.get()) == "look":
        retention.catch_up()
        while orders.empty() and retention.compress_next():
            retention.catch_up()
        ended.wait(retention.rest_s)
        _send(Idle())
    if order in ("finish", "complete"):
        retention.catch_up()
    if order != "leave":
        retention.mark_ledger()
    while order in ("finish", "complete") and retention.compress_next():
        pass


def check_snapshots(run: RunFolder, args: WorkerArgs) -> None:
    """`details` is the last number to check, None for all, or "delete" once the run completes."""
    from guard.checkpoints import snapshots

    _obey({})
    if args.details == "delete":
        snapshots.delete_all(run)
        _send(SnapshotsChecked(None))
        return
    problems: list[str] = []
    kept = snapshots.keep_newest_good(
        run, args.manifest, up_to=args.details, on_bad=problems.append
    )
    _send(SnapshotsChecked(kept, next(iter(problems), None)))


def finish_lost_runs(run: RunFolder, args: WorkerArgs) -> None:
    """Finish the record of each lost run in the same runs folder, and register that folder."""
    from guard.runs.register import register
    from guard.supervisor.recovery import finish_all_lost

    _obey({})
    register(run.runs_dir)
    finish_all_lost(run.runs_dir)


def upload_with(follow: Callable[..., None]) -> Task:
    """A task that sends a live run elsewhere, as --push and --wandb do.

    `follow` reads the run's folder, and returns soon after `ended` says that the record is final.
    """

    def upload(run: RunFolder, args: WorkerArgs) -> None:
        ended = threading.Event()
        _obey({"finish": ended.set})
        follow(run, args.manifest, args.details, ended=ended, notify=_send)

    return upload


def _send(message: Message) -> None:
    with _sending, suppress(BrokenPipeError), open(MESSAGE_FD, "wb", closefd=False) as pipe:
        pipe.write(jsonio.encode(message))


def _obey(actions: dict[WorkerOrder, Callable[[], None]]) -> None:
    """Carry out the supervisor's orders on a thread, and die when the supervisor does."""

    def listen() -> None:
        for line in sys.stdin.buffer:
            if action := actions.get(cast(WorkerOrder, jsonio.decode(line, str))):
                action()
        os.killpg(0, signal.SIGKILL)  # the keeper writes the records from now on

    threading.Thread(target=listen, daemon=True).start()
