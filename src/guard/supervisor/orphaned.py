"""Stopping a tree whose guard has died."""

import os
import signal
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from guard.core import procfs
from guard.process.keeper import Reaper
from guard.process.sd_notify import Notifier
from guard.process.shutdown import Shutdown
from guard.process.tree import Tree

if TYPE_CHECKING:
    from guard.runs.records import Manifest
    from guard.runs.run import RunFolder


def take_over(orders: dict[str, Any], duties: Reaper) -> None:
    """In the keeper: no limit holds any more, so stop the tree gracefully and finish the record."""
    duties.relay.hurry()
    systemd = Notifier(orders["systemd"])
    systemd.stay_alive("guard died; stopping the run")
    stop_tree(
        Tree(lambda: procfs.children(os.getpid())),
        Path(orders["run"]),
        child=orders["child"],
        signal_name=orders["stop_signal"],
        asked=duties.asked,
        grace_s=orders["grace_s"],
        patterns=orders["patterns"],
        ignore=orders["ignore"],
        begun=lambda: _announce(Path(orders["run"]), orders["grace_s"]),
    )
    duties.reap()
    duties.relay.drain()

    from guard.runs.run import RunFolder
    from guard.supervisor.recovery import finish_lost

    with suppress(Exception):  # nobody is left to tell, and the next guard command tries again
        run = RunFolder(Path(orders["run"]))
        if run.lock_file.exists():  # or else guard had finished the record
            _tell_hooks(orders, run, finish_lost(run, watched_to_the_end=True))
    duties.relay.flush()


def stop_tree(
    tree: Tree,
    run_path: Path,
    *,
    child: int | None,
    signal_name: str,
    asked: bool = False,
    grace_s: float,
    patterns: Sequence[str],
    ignore: Sequence[str],
    begun: Callable[[], None] = lambda: None,
) -> None:
    if os.path.exists(run_path / ".parked"):
        _unpark_or_kill(tree, run_path)
    due = threading.Event()
    stop = Shutdown(
        tree,
        grace_s=grace_s,
        patterns=patterns,
        ignore=ignore,
        wake=due.set,
        report=lambda *_: None,
    )
    stop.ask(child, signal.Signals[f"SIG{signal_name}"], asked=asked)
    announcing = threading.Thread(target=begun, daemon=True)
    announcing.start()
    while not stop.done:
        due.wait(0.2)
        due.clear()
        stop.advance()
    announcing.join()


def _unpark_or_kill(tree: Tree, run_path: Path) -> None:
    """Without its VRAM a trainer cannot save, and would only hang in its next CUDA call."""
    import subprocess

    from guard.process import cuda_checkpoint

    tree.unpause()
    with suppress(OSError, subprocess.SubprocessError):
        command = cuda_checkpoint.command("restore", run_path)
        subprocess.run(command, capture_output=True, timeout=cuda_checkpoint.LONGEST_MOVE_S)
    if cuda_checkpoint.parked_file(run_path).exists():
        tree.kill()
        cuda_checkpoint.parked_file(run_path).unlink()


def _tell_hooks(orders: dict[str, Any], run: "RunFolder", manifest: "Manifest") -> None:
    from guard.runs.writer import ended_event
    from guard.supervisor.hooks import Hooks

    hooks = Hooks(orders["hooks"], run, os.environ, post=lambda _: None)
    hooks.fire(ended_event(manifest), manifest)
    hooks.wait()


def _announce(run_path: Path, grace_s: float) -> None:
    from guard.runs.run import RunFolder
    from guard.supervisor.recovery import announce_death

    with suppress(OSError):
        announce_death(RunFolder(run_path), grace_s)
