"""What the keeper does when its supervisor dies: stop the run, and finish its record.

The stop signal must go out within a tenth of a second, so the record's modules are imported later.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from guard.agent.protocol import PROGRESS_SUFFIX
from guard.core import procfs
from guard.process.keeper_messages import ReaperConfig
from guard.process.reaper import Reaper
from guard.process.sd_notify import Notifier
from guard.process.shutdown import stop_tree
from guard.process.tree import Tree

if TYPE_CHECKING:
    from guard.process.snapshot_request import SnapshotRequest


def take_over(config: ReaperConfig, reaper: Reaper) -> None:
    """Stop the tree gracefully, since no limit is enforced any more, and record the run as lost.

    A keeper that outlives an upgrade imports this by name, so its signature must stay.
    """
    reaper.relay.hurry()
    Notifier(config["systemd"]).stay_alive("guard died; stopping the run")
    tree = Tree(lambda: procfs.children(os.getpid()))
    stop_tree(
        tree,
        Path(config["run"]),
        child=config["child"],
        signal_name=config["stop_signal"],
        signalled=reaper.asked,
        grace_s=config["grace_s"],
        patterns=config["patterns"],
        ignore=config["ignore"],
        on_begun=lambda: _record_stopping(config),
        ask_for_snapshot=lambda: _ask_for_snapshot(config, tree),
    )
    reaper.reap()
    reaper.relay.drain()
    with suppress(Exception):  # there is nobody to tell, and the next guard command tries again
        finish_record(config)
    reaper.relay.flush()


def _ask_for_snapshot(config: ReaperConfig, tree: Tree) -> "SnapshotRequest | None":
    """The tree is paused by now. Nothing more is imported unless a trainer has taken a step."""
    attempt = config.get("snapshot_attempt")  # a keeper of an earlier release has none
    if attempt is None:
        return None
    with suppress(Exception):  # the stop must go on
        names = os.listdir(f"{config['run']}/.agent/{attempt}")
        if any(name.endswith(PROGRESS_SUFFIX) for name in names):
            from guard.process.snapshot_request import SnapshotRequest
            from guard.runs.agent_reports import ReportReader
            from guard.runs.run import RunFolder

            reports = ReportReader(RunFolder(Path(config["run"])), attempt)
            return SnapshotRequest(
                reports, tree, patience_s=config["grace_s"], stop_signal=config["stop_signal"]
            )
    return None


def _record_stopping(config: ReaperConfig) -> None:
    from guard.runs.run import RunFolder
    from guard.supervisor.recovery import record_keeper_stop

    with suppress(OSError):
        record_keeper_stop(RunFolder(Path(config["run"])), config["grace_s"])


def finish_record(config: ReaperConfig) -> None:
    """Record the run as lost, run its hooks, and send the message for --notify."""
    from guard.runs.run import RunFolder
    from guard.runs.writer import ended_event
    from guard.supervisor.hooks import Hooks
    from guard.supervisor.recovery import finish_lost

    run = RunFolder(Path(config["run"]))
    hooks = Hooks(config["hooks"], run, os.environ, post=lambda _: None)
    if run.lock_file.exists():
        manifest = finish_lost(run, by_keeper=True)
        hooks.fire(ended_event(manifest), manifest)
    else:  # the supervisor finished the record, but sends its message only once the keeper has left
        manifest = run.read_manifest()
    if urls := config.get("notify"):  # a keeper of an earlier release has none
        from guard.supervisor.notify import notify_end

        notify_end(urls, run, manifest, is_queued=config["is_queued"])
    hooks.wait()
