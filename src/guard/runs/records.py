"""The records in a run folder. docs/formats.md describes each field.

These are a stored format: add fields with defaults, and never rename or retype one.
"""

from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from guard.core import permissions

SCHEMA_VERSION = 1

# These are checked as a record is read, so that no later code meets a value that it cannot use.
_DAY = (
    r"[1-8]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    r"|(?:2000|[1-8]\d(?:0[48]|[2468][048]|[13579][26]))-02-29"
)
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)?"
Stamp = Annotated[str, Meta(pattern=rf"(?a)(?#is not a time)^(?:{_DAY})T{_TIME}\Z")]
OsText = Annotated[str, Meta(pattern=r"(?#has a NUL character)^[^\0]*\Z")]  # a path or an argument
Seconds = Annotated[float, Meta(ge=-1e12, le=1e12)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]

State = Literal[
    "queued",
    "running",
    "paused",
    "parked",
    "stopping",
    "completed",
    "failed",
    "stopped",
    "interrupted",
    "lost",
]
LIVE_STATES = frozenset({"queued", "running", "paused", "parked", "stopping"})

Role = Literal["resume", "weights", "artifact"]
ROLES: tuple[Role, ...] = ("artifact", "weights", "resume")  # the least useful first
CheckpointState = Literal["intact", "torn", "unchecked", "missed"]
# Why a checkpoint is taken for the run's, strongest first. checkpoints/owners.py explains each.
Evidence = Literal["api", "agent", "open", "bytes", "folder", "name", "guess"]

# A number, or "NaN", "Infinity" or "-Infinity".
Metrics = dict[str, int | float | str]


class Reason(Struct, frozen=True):
    kind: str
    message: str
    advice: str | None = None
    node: int | None = None  # where it arose, in a run on several


def state_word(state: str, reason: Reason | None) -> str:
    """The state as people and hooks are told it. An attached process that ended was not lost."""
    return "ended" if reason and reason.kind == "exit_unknown" else state


class Gpu(Struct, kw_only=True):
    uuid: str
    index: int | None = None  # as nvidia-smi numbers it, which is not CUDA's order
    name: str | None = None
    temperature_c: float | None = None
    slowdown_temperature_c: float | None = None
    max_operating_temperature_c: float | None = None
    vram_bytes: Int64 | None = None  # this run's own
    vram_used_bytes: Int64 | None = None
    vram_total_bytes: Int64 | None = None
    power_w: float | None = None
    min_power_limit_w: float | None = None  # the lowest that nvidia-smi can set
    utilization_percent: float | None = None
    lost: bool = False


class CheckpointFile(Struct, kw_only=True):
    path: OsText  # relative to the checkpoint's `path`
    size_bytes: Int64
    sha256: OsText


class Checkpoint(Struct, kw_only=True):
    """One version of a checkpoint. A later record with the same `number` replaces this one."""

    schema_version: int = SCHEMA_VERSION
    number: Int64
    attempt: Int64 = 1
    path: OsText
    step: int | None = None
    epoch: int | None = None
    role: Role = "artifact"
    size_bytes: Int64 | None = None
    sha256: OsText | None = None
    state: CheckpointState
    finite: bool | None = None  # false if its weights have turned NaN
    problem: str | None = None  # why it is torn, missed, unchecked or not finite
    suspect: bool = False  # all that is wrong is that it lacks a part which an earlier save had
    present: bool = True
    filesystem: str | None = None  # its id, which tells a deleted file from an unmounted disk
    stored: bool = False
    pruned: bool = False  # `guard prune` deleted it. A pull may have brought it back since
    owner: Literal["run", "unknown"] = "run"
    evidence: Evidence | None = None  # None if the owner is unknown, or release 0.1 recorded it
    written_at: Stamp
    files: list[CheckpointFile] | None = None
    entry: OsText | None = None  # of files saved side by side, the one that a script is given


class Limits(Struct, kw_only=True):
    """The limits in force. None is off; a temperature of "auto" follows each card."""

    gpu_pause_temp_c: float | Literal["auto"] | None = None
    gpu_resume_temp_c: float | Literal["auto"] | None = None
    gpu_abort_temp_c: float | Literal["auto"] | None = None
    gpu_hold: bool = False  # short pauses come before long ones
    cpu_pause_temp_c: float | None = None
    max_vram_bytes: Int64 | None = None
    max_vram_fraction: float | None = None
    shares_gpu: bool = False  # the queue may put other jobs on its card
    max_ram_bytes: Int64 | None = None
    max_system_ram_fraction: float | None = None
    min_disk_bytes: Int64 | None = None
    min_disk_fraction: float | None = None
    timeout_s: float | None = None
    stall_timeout_s: float | None = None
    max_pause_s: float | Literal["auto"] | None = None
    grace_s: float = 60.0
    stop_signal: str = "TERM"


class Peaks(Struct, kw_only=True):
    ram_bytes: Int64 | None = None
    system_ram_fraction: float | None = None
    cpu_percent: float | None = None
    temperature_c: float | None = None
    vram_bytes: Int64 | None = None
    power_w: float | None = None

    def merged(self, other: "Peaks") -> "Peaks":
        return Peaks(
            **{f: highest(getattr(self, f), getattr(other, f)) for f in self.__struct_fields__}
        )


def highest(*readings: float | None) -> Any:
    return max([reading for reading in readings if reading is not None], default=None)


class Search(Struct, kw_only=True):
    """Where the user said to look for checkpoints. Folders are absolute."""

    watch: list[OsText] = []
    watch_only: bool = False
    ignore: list[OsText] = []
    pattern: list[OsText] = []
    group: list[OsText] = []

    @property
    def globs(self) -> list[str]:
        """All that name the files of checkpoints."""
        return [*self.pattern, *self.group]


class Process(Struct, kw_only=True):
    pid: Int64
    start_ticks: int


class Supervisor(Struct, kw_only=True):
    """The process that writes a live record.

    A pid means nothing without the host, the boot and the start time.
    """

    host: str
    machine_id: str | None = None
    boot_id: str
    process: Process
    control: OsText | None = None  # the name of its abstract Unix socket


class Frame(Struct):
    file: str
    line: int
    function: str


class Stack(Struct, kw_only=True):
    """Where a trainer's main thread is, outermost call first. No frames means no answer."""

    pid: Int64
    rank: int | None = None
    frames: list[Frame] = []


class Hang(Struct, kw_only=True):
    """Where the trainers were when they seemed to hang."""

    time: Stamp
    why: str
    stacks: list[Stack] = []


class Attempt(Struct, kw_only=True):
    number: Int64
    started_at: Stamp
    stopping_at: Stamp | None = None  # when guard began a stop
    ended_at: Stamp | None = None
    duration_s: Seconds | None = None
    paused_s: Seconds = 0.0
    state: State = "running"
    reason: Reason | None = None
    exit_code: int | None = None
    child_exit_code: int | None = None  # differs from guard's when a limit stopped it
    command: list[OsText] = []
    supervisor: Supervisor | None = None
    attached: Process | None = None  # the process, if guard did not start it
    resumed_from: int | None = None  # a checkpoint's `number`
    ignored_checkpoint: int | None = None  # the one that it was given, if it started over instead
    from_snapshot: Checkpoint | None = None  # the one that it was given, without its files
    added_arguments: list[OsText] = []  # by `guard resume RUN -- ARGS`; later attempts keep them
    changed_inputs: dict[str, str | None] = {}  # the hashes of those that are not as in `inputs`
    lost_checkpoints: list[int] = []  # by number: changed or deleted since `from_snapshot`
    resumed_step: int | None = None  # at which the agent put the state back
    exact: bool | None = None  # None if it did not resume, or did so by the script's own means
    inexact_because: list[str] = []
    last_step: int | None = None  # as the agent counts them
    is_unscanned: bool = False  # its last saves have yet to be looked for
    alive_until: Stamp | None = None  # the latest that it can have saved, if lost and unscanned
    hang: Hang | None = None  # dropped if steps go on

    @property
    def was_refused(self) -> bool:
        """Whether the agent would not resume it, so that it changed nothing."""
        return self.reason is not None and self.reason.kind == "refused"


class Node(Struct, kw_only=True):
    """The state of one of a run's nodes, in the last attempt."""

    number: Int64
    host: str | None = None
    state: State | None = None  # None until it has joined
    reason: Reason | None = None
    exit_code: int | None = None  # its child's
    stale: bool = False


class Parent(Struct, kw_only=True):
    run_id: OsText
    kind: str
    step: int | None = None
    checkpoint_sha256: str | None = None


class Input(Struct, kw_only=True):
    """A config file or a dataset that the run read."""

    kind: Literal["config", "data"]
    path: OsText
    sha256: OsText | None = None
    size_bytes: Int64 | None = None
    file_count: int | None = None  # for a folder
    copy: OsText | None = None  # where its redacted copy lies, under inputs/
    mode: int | None = None  # a config's permissions, which its copy and the manifest keep to
    problem: str | None = None  # why it could not be read or parsed
    changed: bool = False  # between the start of the run and the end of its reading


class Redaction(Struct, kw_only=True):
    """Where a secret was left out."""

    source: Literal["command", "config", "env", "git_url", "git_diff"]
    key: str
    index: int | None = None  # in `command`
    path: OsText | None = None  # of the file


class Git(Struct, kw_only=True):
    root: OsText
    branch: str | None = None
    remote_url: str | None = None
    diff: OsText | None = None  # where the uncommitted changes lie, under inputs/
    diff_sha256: str | None = None
    left_out: list[str] = []  # changed files that the diff lacks, being too large or secret
    changed: bool = False  # between the start of the run and the taking of the diff


class Environment(Struct, kw_only=True):
    """The software of the child's interpreter, which need not be guard's."""

    python: OsText | None = None
    python_version: str | None = None
    torch_version: str | None = None
    cuda_version: str | None = None
    rocm_version: str | None = None
    driver_version: str | None = None
    platform: str | None = None
    packages: OsText | None = None  # where the package list lies, under inputs/
    packages_sha256: str | None = None
    variables: dict[str, str] = {}
    changed: bool = False  # packages, between the start of the run and their listing


class Hardware(Struct, kw_only=True):
    host: str | None = None
    cpu: str | None = None
    cpu_count: int | None = None
    ram_total_bytes: Int64 | None = None
    gpus: list[Gpu] = []


class Move(Struct, kw_only=True):
    """The project was copied or moved. The paths in its earlier records are of the old place."""

    runs_dir: OsText  # where that was before
    attempts: int  # how many the run had by then
    paths: dict[str, str]  # new folders for old


class Manifest(Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    guard_version: str | None = None
    run_id: OsText
    name: str
    state: State
    reason: Reason | None = None
    exit_code: int | None = None
    command: list[OsText]  # as typed, with its placeholders; each attempt has the one that ran
    cwd: OsText
    runs_dir: OsText | None = None  # where the record was written; release 0.1 left it out
    moves: list[Move] = []
    started_at: Stamp
    ended_at: Stamp | None = None
    duration_s: Seconds | None = None
    git_sha: str | None = None
    git_dirty: bool | None = None
    git: Git | None = None
    config: dict[str, Any] = {}
    seed: int | None = None
    reported_fields: list[str] = []  # such as config.lr and seed: those that only the agent saw
    hash_seed: int | None = None  # each attempt's PYTHONHASHSEED, unless the user sets that
    env: Environment = field(default_factory=Environment)
    hardware: Hardware = field(default_factory=Hardware)
    options: dict[str, Any] = {}  # guard's settings that were given, as typed
    limits: Limits = field(default_factory=Limits)
    search: Search = field(default_factory=Search)
    peaks: Peaks = field(default_factory=Peaks)
    metrics: Metrics = {}
    inputs: list[Input] = []
    redactions: list[Redaction] = []
    warnings: list[str] = []
    checkpoints: list[Checkpoint] = []
    artifact_hashes: dict[str, str] = {}
    result_hashes: dict[str, str] = {}  # of the small files in output/, as the last attempt ended
    snapshot: Checkpoint | None = None  # numbered apart from the checkpoints, and not in the ledger
    framework: str | None = None  # the one that the agent saw train; None for a plain loop
    handles_stop: bool = False  # the agent saw that the script has its own handler for the signal
    unresumable_because: str | None = None  # why the agent can save no snapshot
    parent: Parent | None = None
    sweep: str | None = None
    params: dict[str, str] = {}  # its values of the sweep's grid, as typed
    submitted_command: list[OsText] | None = None  # if `resume --sweep` changed it before it began
    pin: Annotated[str, Meta(pattern=r"^\w+\Z")] | None = None  # the id of its pinned code
    pinned_at: Stamp | None = None
    attempts: list[Attempt] = []
    world_size: int | None = None
    node: int | None = None  # whose record this is, in a run on several; the run's own is node 0's
    nodes: list[Node] = []

    @property
    def added_arguments(self) -> list[list[str]]:
        """What each `guard resume RUN -- ARGS` has changed in the command, in order.

        Those of an attempt that failed before it got anywhere are dropped, as a typing error.
        """
        saved_in = {checkpoint.attempt for checkpoint in self.checkpoints}
        added = (
            a.added_arguments
            for a in self.attempts
            if not a.was_refused and (a.state != "failed" or a.last_step or a.number in saved_in)
        )
        return [words for words, _ in groupby(filter(None, added))]  # a restart repeats them

    @property
    def is_evaluation(self) -> bool:
        return self.parent is not None and self.parent.kind == "eval"

    @property
    def has_unscanned_saves(self) -> bool:
        """Whether it has ended, and guard has yet to look for its last saves."""
        return self.state not in LIVE_STATES and any(a.is_unscanned for a in self.attempts[-1:])

    @property
    def file_mode(self) -> int:
        """The permissions for a file that shows `config`, which may come from private files."""
        return permissions.strictest(entry.mode for entry in self.inputs)


class Status(Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    run_id: OsText
    attempt: Int64
    state: State
    reason: Reason | None = None
    time: Stamp
    pid: Int64 | None = None
    elapsed_s: Seconds = 0.0
    paused_s: Seconds = 0.0
    duty_fraction: float | None = None  # while a temperature is held: the share of time it runs
    ram_bytes: Int64 | None = None
    system_ram_fraction: float | None = None
    cpu_percent: float | None = None
    cpu_temperature_c: float | None = None
    board_temperature_c: float | None = None
    disk_free_bytes: Int64 | None = None
    gpus: list[Gpu] = []
    checkpoint: Checkpoint | None = None
    protected_checkpoint: Checkpoint | None = None
    snapshot: Checkpoint | None = None
    step: int | None = None
    steps_per_s: float | None = None
    eta_s: Seconds | None = None
    data_wait_fraction: float | None = None
    metrics: Metrics = {}
    peaks: Peaks = field(default_factory=Peaks)  # since the previous line of status.jsonl


class Event(Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    time: Stamp
    attempt: Int64
    event: str
    kind: str | None = None  # a reason's kind, or what a warning is about
    message: str
