"""What the supervisor sends to the keeper: its configuration, and then orders.

They are `marshal`led, since msgspec would make the keeper larger, and the keeper imports this file
only for type checking, since `typing` would too. A process may outlive an upgrade, so these values
must stay readable by later releases.
"""

from typing import Literal, NotRequired, TypedDict

_NamedOrder = Literal[
    "hurry",  # stop waiting for a stalled reader of the output
    "asked",  # the trainers have had the stop signal, and must not get it again
    "drain",  # the tree has ended: relay the rest of its output
    "bye",  # exit, because the record is finished
]
KeeperOrder = _NamedOrder | dict[int, int]  # or more of an attached tree: start ticks by pid


class KeeperConfig(TypedDict):
    """What the keeper must know to log a run's output, and to stop the run on its own."""

    run: str  # the run folder
    log: str
    max_log_bytes: int | None
    heartbeat: bool  # whether to report that there is output, for --stall-timeout
    stop_signal: str
    grace_s: float
    patterns: list[str]
    ignore: list[str]
    snapshot_attempt: int | None  # the attempt's number, if its stop is to wait for a snapshot
    hooks: list[tuple[str, str]]
    notify: list[str]  # URLs
    is_queued: bool
    systemd: dict[str, str]  # sd_notify's environment variables
    attached: NotRequired[tuple[int, int]]  # the pid and start ticks of a process that is no child


class ReaperConfig(KeeperConfig):
    """The keeper's configuration, with what is only known once the child starts."""

    streams: list[tuple[int, int]]  # file descriptors: where to read, where to write
    path: list[str]  # the supervisor's sys.path
    child: int
