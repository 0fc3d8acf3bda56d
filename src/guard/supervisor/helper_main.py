"""What a helper process runs. Each job imports only what it needs, to stay small."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from guard.checkpoints.notices import Trouble
from guard.core import jsonio, procfs
from guard.runs.folder import RunFolder
from guard.supervisor.helpers import Brief, Finished, Patch

_sending = threading.Lock()


def _send(notice: object) -> None:
    with _sending, suppress(BrokenPipeError), open(1, "wb", closefd=False) as guard:
        guard.write(jsonio.encode(notice))


def _obey(orders: dict[str, Callable[[], None]]) -> None:
    def listen() -> None:
        for line in sys.stdin.buffer:
            if action := orders.get(jsonio.decode(line, str)):
                action()
        os.killpg(0, signal.SIGKILL)  # guard is gone, and the keeper writes the records now

    threading.Thread(target=listen, daemon=True).start()


def _provenance(run: RunFolder, brief: Brief) -> None:
    from guard.provenance.gather import gather
    from guard.provenance.opening import Request

    _obey({})
    for fields in gather(run, jsonio.from_plain(brief.details, Request), _send):
        _send(Patch(fields))


def _checkpoints(run: RunFolder, brief: Brief) -> None:
    from guard.checkpoints.tracker import Tracker

    def pids() -> list[int]:
        parent = brief.keeper_pid if procfs.running(brief.keeper_pid) else os.getppid()
        return procfs.descendants(*(set(procfs.children(parent)) - {os.getpid()}))

    tracker = Tracker(run, brief.manifest, pids=pids, notify=_send)
    _obey({"hurry": tracker.hurry, "finish": tracker.finish})
    tracker.run()


def _neighbours(run: RunFolder, brief: Brief) -> None:
    from guard.supervisor.recovery import finish_all_lost

    _obey({})
    finish_all_lost(run.runs_dir)


def main() -> None:
    job = {"provenance": _provenance, "checkpoints": _checkpoints, "neighbours": _neighbours}
    brief = jsonio.decode(sys.stdin.buffer.readline(), Brief)
    try:
        job[sys.argv[1]](RunFolder(Path(brief.run)), brief)
        _send(Finished())
    except Exception as error:
        message = f"guard's work on {sys.argv[1]} failed ({error!r}). The run is not affected."
        _send(Trouble(f"helper:{sys.argv[1]}", message))
    os._exit(0)


if __name__ == "__main__":
    main()
