"""A policy's input, `Readings`, and its output, `Decision`."""

from msgspec import Struct

from guard.runs.records import Gpu, Reason


class MachineRam(Struct, frozen=True):
    """The RAM of the machine or container."""

    total_bytes: int
    available_bytes: int

    @property
    def used_bytes(self) -> int:
        return self.total_bytes - self.available_bytes


class Ram(Struct, frozen=True):
    """The tree's RAM. Cheap counters give only bounds; a measurement makes all three equal."""

    estimate_bytes: int
    at_least_bytes: int
    at_most_bytes: int


class Disk(Struct, frozen=True):
    """The filesystem that holds `folder`."""

    folder: str
    free_bytes: int
    total_bytes: int


class Heat(Struct, frozen=True):
    """The machine's own temperatures."""

    cpu_c: float | None = None
    board_c: float | None = None


class Readings(Struct, kw_only=True):
    """The newest reading of each sensor, and the run's state.

    What is unknown is None, or missing from its list.
    """

    machine: MachineRam | None = None
    ram: Ram | None = None
    cpu_percent: float | None = None
    gpus: list[Gpu] = []
    heat: Heat | None = None
    disks: list[Disk] = []
    active_s: float = 0.0  # since the start, not counting pauses
    silent_s: float = 0.0  # of those, since the last output, metric or checkpoint
    several_ranks: bool = False
    paused_by_hand: bool = False  # or parked
    is_paused: bool = False  # for any reason, but not by a temperature hold
    stopping: bool = False
    last_save: tuple[str, int] | None = None  # absolute path, bytes


class Holding(Struct, frozen=True):
    """A card is being held at its temperature limit, with short pauses."""

    what: str  # such as "GPU 0 at 82 °C"
    duty_fraction: float | None  # None during another pause
    is_pausing: bool
    resume_at_s: float | None  # when to ask again, if no reading comes first


class Decision(Struct, kw_only=True):
    """What the limits call for now. Each policy adds to it."""

    pause_reasons: list[Reason] = []  # the run is paused for as long as there is one
    holding: Holding | None = None
    stop: Reason | None = None
    urgent: bool = False  # the stop may take URGENT_STOP_S at most
    no_room: Reason | None = None  # not even for a save: a stop kills at once
    confirm_ram: bool = False  # the tree may be over its limit: pause it and measure
    warnings: dict[str, str] = {}  # by kind, each to be given once


URGENT_STOP_S = 10.0
