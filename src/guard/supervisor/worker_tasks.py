"""What a helper process runs. Each job imports only what it needs, to stay small."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue

from guard.core import jsonio, procfs
from guard.runs.messages import Message, OutputFolders, WarningMessage
from guard.runs.run import RunFolder
from guard.supervisor.worker import (
    FOLLOWERS,
    Diverged,
    Finished,
    Idle,
    ManifestPatch,
    MetricsLogged,
    WorkerArgs,
)

_TO_GUARD = 3  # not stdout, which libraries print to
_sending = threading.Lock()


def _send(notice: object) -> None:
    with _sending, suppress(BrokenPipeError), open(_TO_GUARD, "wb", closefd=False) as guard:
        guard.write(jsonio.encode(notice))


def _obey(orders: dict[str, Callable[[], None]]) -> None:
    def listen() -> None:
        for line in sys.stdin.buffer:
            if action := orders.get(jsonio.decode(line, str)):
                action()
        os.killpg(0, signal.SIGKILL)  # guard is gone, and the keeper writes the records now

    threading.Thread(target=listen, daemon=True).start()


def _provenance(run: RunFolder, brief: WorkerArgs) -> None:
    from guard.provenance.capture import capture
    from guard.provenance.startup import CaptureRequest

    _obey({})
    for fields in capture(run, jsonio.from_plain(brief.details, CaptureRequest), _send):
        _send(ManifestPatch(fields))


def _checkpoints(run: RunFolder, brief: WorkerArgs) -> None:
    from guard.checkpoints.tracker import Tracker
    from guard.metrics.collector import Collector

    def pids() -> list[int]:
        parent = brief.keeper_pid if procfs.running(brief.keeper_pid) else os.getppid()
        return procfs.descendants(*(set(procfs.children(parent)) - {os.getpid()}))

    def notify(notice: Message) -> None:
        if isinstance(notice, OutputFolders):
            folders[:] = notice.folders
        _send(notice)

    folders: list[str] = []
    tracker = Tracker(run, brief.manifest, pids=pids, notify=notify)
    collector = Collector(
        run,
        brief.manifest,
        folders=folders.copy,
        on_metrics=lambda metrics: _send(MetricsLogged(metrics)),
        on_diverged=lambda message: _send(Diverged(message)),
        on_warning=lambda kind, message: _send(WarningMessage(kind, message)),
    )
    _obey({"hurry": tracker.hurry, "finish": tracker.finish})
    collecting = threading.Thread(target=collector.run, daemon=True)
    collecting.start()
    tracker.run()
    collector.finish()  # last, when every folder that the run wrote to is known
    collecting.join()


def _storing(run: RunFolder, brief: WorkerArgs) -> None:
    from guard.checkpoints.retention import Retention

    def finish() -> None:
        try:
            keeping.run_ended()  # at once, since it may cancel a copy that is under way
        finally:
            orders.put("finish")

    keeping = Retention(run, brief.manifest, _send)
    orders: SimpleQueue[str] = SimpleQueue()
    _obey({"finish": finish} | {o: partial(orders.put, o) for o in ("look", "mark", "leave")})
    while (order := orders.get()) == "look":
        keeping.catch_up()
        _send(Idle())
    if order == "finish":
        keeping.catch_up()
    if order != "leave":
        keeping.mark_ledger()


def _neighbours(run: RunFolder, brief: WorkerArgs) -> None:
    from guard.supervisor.recovery import finish_all_lost

    _obey({})
    finish_all_lost(run.runs_dir)


def _follow(option: str, run: RunFolder, brief: WorkerArgs) -> None:
    ended = threading.Event()
    _obey({"finish": ended.set})
    follower = import_module(FOLLOWERS[option])
    follower.follow(run, brief.manifest, brief.details, ended=ended, notify=_send)


_JOBS: dict[str, Callable[[RunFolder, WorkerArgs], None]] = {
    **{option: partial(_follow, option) for option in FOLLOWERS},
    "provenance": _provenance,
    "checkpoints": _checkpoints,
    "storing": _storing,
    "neighbours": _neighbours,
}


def main(name: str) -> None:
    os.set_inheritable(_TO_GUARD, False)
    brief = jsonio.decode(sys.stdin.buffer.readline(), WorkerArgs)
    try:
        _JOBS[name](RunFolder(Path(brief.run)), brief)
        _send(Finished())
    except Exception as error:
        message = f"guard's work on {name} failed ({error!r}). The run is not affected."
        _send(WarningMessage(f"helper:{name}", message))
    os._exit(0)
