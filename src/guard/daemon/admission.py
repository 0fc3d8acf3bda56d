"""Deciding which jobs start, are parked, or wait. Pure: no I/O and no clock.

Jobs are considered in queue order. One that cannot start reserves what it is waiting for, so that
the small jobs behind it cannot starve it. A *sharer* is a job with --share-gpu. It reserves its
--max-vram of a card, whatever it holds now, and only other sharers may have the rest.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from guard.core.text import first_few, plural
from guard.core.units import GIB, format_size
from guard.daemon.queue import QueueEntry
from guard.policy.gpu import gpu_label, overheated, temperatures
from guard.policy.limits import reserve_bytes, vram_limit_bytes
from guard.policy.readings import MachineRam
from guard.runs.records import Gpu, Limits

_DESKTOP_BYTES = 2 * GIB
_DESKTOP_SHARE = 0.25


class CardState(NamedTuple):
    gpu: Gpu
    user: str | None = None  # a description of what uses it, which may be one of the queue's jobs
    outside_user: str | None = None  # the same, if that is known to be none of the queue's jobs
    jobs_bytes: int | None = None  # the memory that the queue's jobs hold, if the driver tells
    driver_bytes: int = 0
    power_limit_w: float | None = None

    @property
    def capacity_bytes(self) -> int | None:
        """The memory that programs can have."""
        total_bytes = self.gpu.vram_total_bytes
        return total_bytes - self.driver_bytes if total_bytes else None

    def could_hold(self, limits: Limits) -> bool:
        """Whether --max-vram fits the card when it is empty. One of unknown size may."""
        return not self.capacity_bytes or reservation_bytes(limits, self.gpu) <= self.capacity_bytes


def reservation_bytes(limits: Limits, gpu: Gpu) -> int:
    return vram_limit_bytes(limits, gpu.vram_total_bytes) or 0


def desktop_bytes(gpu: Gpu) -> int:
    """The most memory that a desktop is taken to hold. No driver lists one as a compute process."""
    return int(min(_DESKTOP_BYTES, _DESKTOP_SHARE * (gpu.vram_total_bytes or 0)))


def user_by_memory(gpu: Gpu, held_bytes: int) -> str | None:
    """A description of unlisted programs that hold this much, if that is more than a desktop."""
    if 0 < (most_bytes := desktop_bytes(gpu)) < held_bytes:
        return f"programs that hold over {format_size(most_bytes)} of it"
    return None


class RunningJob(NamedTuple):
    """A job that has been started."""

    entry: QueueEntry
    cards: Sequence[str]
    ram_bytes: int = 0
    parked: bool = False  # by the daemon, so that another job can use its cards
    parkable: bool = False


class Admissions(Struct):
    """What the scheduler is to do."""

    start: list[tuple[QueueEntry, list[Gpu]]] = []
    park: dict[str, str] = {}  # by run id: the job that needs its cards
    unpark: list[str] = []
    # By run id: why it waits. Each change is written to a manifest, so no text includes a reading.
    waiting: dict[str, str] = {}


def plan(
    ready: Sequence[QueueEntry],
    running: Sequence[RunningJob],
    cards: Sequence[CardState],
    machine: MachineRam,
    cpu_jobs: int,
) -> Admissions:
    """Decide for the `ready` jobs, in queue order. At most `cpu_jobs` run at once without a GPU."""
    planner = _Planner(running, cards, machine, cpu_jobs)
    parked = sorted((job for job in running if job.parked), key=lambda job: job.entry.rank)
    for entry in ready:
        while parked and parked[0].entry.priority >= entry.priority:
            planner.consider_unparking(parked.pop(0))
        planner.consider(entry)
    for job in parked:
        planner.consider_unparking(job)
    return planner.plan


class _Planner:
    """Builds `plan` one job at a time, keeping count of the cards and RAM that are left."""

    def __init__(
        self,
        running: Sequence[RunningJob],
        cards: Sequence[CardState],
        machine: MachineRam,
        cpu_jobs: int,
    ) -> None:
        self.plan = Admissions()
        self._cards = [card for card in cards if not card.gpu.lost]
        self._uuids = {card.gpu.uuid for card in self._cards}
        self._holders: dict[str, RunningJob] = {}  # of whole cards
        self._sharers = defaultdict[str, list[QueueEntry]](list)  # with those that start now
        for job in (job for job in running if not job.parked):
            if job.entry.shares_gpu:
                self._sharers[job.cards[0]].append(job.entry)
            else:
                self._holders |= dict.fromkeys(job.cards, job)
        self._outside_bytes = {card.gpu.uuid: self._held_by_others(card) for card in self._cards}
        self._cards_of_parked = {uuid for job in running if job.parked for uuid in job.cards}
        self._reserved: set[str] = set()  # no later job starts on these
        self._assigned: set[str] = set()  # nor is a parked job resumed on these
        self._cpu_slots = cpu_jobs - sum(not job.cards for job in running)
        self._total_bytes = machine.total_bytes
        # RAM that running jobs may still take, up to their --max-ram, is not free.
        promised = (max(0, _ram_bytes(job.entry) - job.ram_bytes) for job in running)
        self._room_bytes = machine.available_bytes - sum(promised)
        self._room_without_jobs_bytes = machine.available_bytes + sum(
            job.ram_bytes for job in running
        )

    def consider_unparking(self, job: RunningJob) -> None:
        taken = {*self._holders, *self._assigned, *(u for u, on in self._sharers.items() if on)}
        if taken.isdisjoint(job.cards):
            self.plan.unpark.append(job.entry.run_id)
            self._holders |= dict.fromkeys(job.cards, job._replace(parkable=False))
        self._reserved.update(job.cards)

    def consider(self, entry: QueueEntry) -> None:
        if entry.gpus and self._uuids and self._uuids <= self._reserved:
            return
        if not entry.gpus and self._cpu_slots <= 0:
            return
        usable = [c for c in self._cards if entry.among is None or c.gpu.uuid in entry.among]
        roomy = [c for c in usable if not entry.shares_gpu or self._has_room(entry, c, beside=[])]
        if why := self._unsatisfiable(entry, usable, roomy) or self._admit(entry, roomy):
            self.plan.waiting[entry.run_id] = why

    def _unsatisfiable(
        self, entry: QueueEntry, usable: list[CardState], roomy: list[CardState]
    ) -> str | None:
        """Why the job could not start even if all other jobs ended. It then reserves nothing."""
        if len(usable) < entry.gpus:
            return f"needs {plural(entry.gpus, 'GPU')}, and the daemon finds {len(usable)} for it"
        if len(roomy) < entry.gpus:
            if not any(card.could_hold(entry.limits) for card in usable):
                return f"needs {wanted_vram(entry)}, and the daemon finds no card that large"
            return f"waits for {wanted_vram(entry)}, of which other programs hold too much"
        if not self._fits(entry, self._room_without_jobs_bytes):
            return f"{_waits_for_ram(entry)}, which other programs hold"
        return None

    def _admit(self, entry: QueueEntry, usable: list[CardState]) -> str | None:
        """Reserve what the job needs. Returns why it waits, unless it is only behind another."""
        obtainable = [card for card in usable if self._is_obtainable(entry, card)]
        if len(obtainable) < entry.gpus:
            is_first = any(card.gpu.uuid not in self._reserved for card in usable)
            self._reserved.update(card.gpu.uuid for card in usable)
            return self._waits_for_cards(entry, usable) if is_first else None
        chosen = sorted(obtainable, key=lambda card: self._cost(entry, card))[: entry.gpus]
        gpus = [card.gpu for card in chosen]
        to_park = [self._holders[gpu.uuid] for gpu in gpus if gpu.uuid in self._holders]
        fits = self._fits(entry, self._room_bytes - self._vram_bytes(to_park))
        hot = [gpu for gpu in gpus if self._is_hot(entry, gpu)]
        if entry.shares_gpu and fits and not (to_park or hot):
            self._sharers[gpus[0].uuid].append(entry)
        else:
            self._reserved.update(gpu.uuid for gpu in gpus)
        self._room_bytes -= _ram_bytes(entry)
        if not entry.gpus:
            self._cpu_slots -= 1
        if not fits:
            return _waits_for_ram(entry) + (", with room to park another job" if to_park else "")
        self._assigned.update(gpu.uuid for gpu in gpus)
        if to_park:
            self.plan.park |= {job.entry.run_id: entry.run_id for job in to_park}
            return f"waits for {to_park[0].entry.run_id} to be parked"
        if hot:
            return f"waits for {gpu_label(hot[0])} to cool"
        self.plan.start.append((entry, gpus))
        return None

    def _is_obtainable(self, entry: QueueEntry, card: CardState) -> bool:
        if card.gpu.uuid in self._reserved:
            return False
        if holder := self._holders.get(card.gpu.uuid):
            return holder.parkable and holder.entry.priority < entry.priority
        if sharers := self._sharers[card.gpu.uuid]:
            may_join = entry.shares_gpu and not self._outside_user(card)
            return may_join and self._has_room(entry, card, beside=sharers)
        return card.user is None

    def _cost(self, entry: QueueEntry, card: CardState) -> tuple[int, ...]:
        """Prefer a cool card with few jobs. Park last: the lowest-priority, last-queued job."""
        uuid = card.gpu.uuid
        if holder := self._holders.get(uuid):
            return 1, holder.entry.priority, -holder.entry.position
        is_hot = self._is_hot(entry, card.gpu)
        return 0, is_hot, len(self._sharers[uuid]), uuid in self._cards_of_parked

    def _is_hot(self, entry: QueueEntry, gpu: Gpu) -> bool:
        """Whether the card is above the job's resume temperature.

        A card with sharers stays warmer than that, so there only the pause temperature counts.
        """
        current_c, (pause_c, resume_c, _) = gpu.temperature_c, temperatures(entry.limits, gpu)
        if overheated(entry.limits, gpu):
            return True
        if current_c is None or pause_c is None or resume_c is None:
            return False
        return current_c >= pause_c if self._sharers[gpu.uuid] else current_c > resume_c

    def _held_by_others(self, card: CardState) -> int:
        """The memory in use that no job of the queue's holds, such as the desktop's."""
        gpu, sharers = card.gpu, self._sharers[card.gpu.uuid]
        used_bytes = gpu.vram_used_bytes or 0
        if not sharers and gpu.uuid not in self._holders:
            return 0 if card.user else used_bytes  # the job would wait for that user to leave
        if card.jobs_bytes is not None:
            return max(0, used_bytes - card.jobs_bytes)
        if not sharers:
            return 0
        # As in a container. There was no more than a desktop when the first job started.
        return max(used_bytes - _reserved_bytes(sharers, gpu), min(used_bytes, desktop_bytes(gpu)))

    def _outside_user(self, card: CardState) -> str | None:
        return card.outside_user or user_by_memory(card.gpu, self._outside_bytes[card.gpu.uuid])

    def _has_room(self, entry: QueueEntry, card: CardState, beside: list[QueueEntry]) -> bool:
        """Whether a sharer fits with these others. A card of unknown size takes one job."""
        if card.capacity_bytes is None:
            return not beside
        # A guess must not cost a large job its place in line.
        is_guess = not beside and card.jobs_bytes is None and self._sharers[card.gpu.uuid]
        room_bytes = card.capacity_bytes - (0 if is_guess else self._outside_bytes[card.gpu.uuid])
        return _reserved_bytes([entry, *beside], card.gpu) <= room_bytes

    def _vram_bytes(self, running: list[RunningJob]) -> int:
        theirs = {uuid for job in running for uuid in job.cards}
        return sum(c.gpu.vram_used_bytes or 0 for c in self._cards if c.gpu.uuid in theirs)

    def _fits(self, entry: QueueEntry, room_bytes: int) -> bool:
        reserve = reserve_bytes(entry.limits, self._total_bytes) or 0
        return _ram_bytes(entry) < room_bytes - reserve

    def _waits_for_cards(self, entry: QueueEntry, usable: list[CardState]) -> str:
        uses = ((card.gpu, self._use(entry, card)) for card in usable)
        taken = [f"{gpu_label(gpu)} {use}" for gpu, use in uses if use]
        waits = f"waits for {wanted_vram(entry) if entry.shares_gpu else plural(entry.gpus, 'GPU')}"
        return f"{waits}: {'; '.join(taken)}" if taken else waits

    def _use(self, entry: QueueEntry, card: CardState) -> str | None:
        """What keeps the job off the card, in words that follow the card's name."""
        if holder := self._holders.get(card.gpu.uuid):
            return f"is used by {holder.entry.run_id}"
        if not (sharers := self._sharers[card.gpu.uuid]):
            return f"is used by {card.user}" if card.user else None
        ids = first_few([sharer.run_id for sharer in sharers])
        if not entry.shares_gpu or card.capacity_bytes is None:
            return f"is used by {ids}"
        if user := self._outside_user(card):
            return f"is also used by {user}"
        if self._has_room(entry, card, beside=sharers):
            return "is kept for a job ahead of it"
        reserved = format_size(_reserved_bytes(sharers, card.gpu))
        use = f"has {reserved} of {format_size(card.capacity_bytes)} reserved by {ids}"
        would_fit = _reserved_bytes([entry, *sharers], card.gpu) <= card.capacity_bytes
        return f"{use}, and needs room for its desktop or other programs" if would_fit else use


def _reserved_bytes(sharers: Sequence[QueueEntry], gpu: Gpu) -> int:
    return sum(reservation_bytes(sharer.limits, gpu) for sharer in sharers)


def wanted_vram(entry: QueueEntry) -> str:
    """What a sharer reserves, in words."""
    if fraction := entry.limits.max_vram_fraction:
        return f"{100 * fraction:g}% of a card's VRAM"
    return f"{format_size(entry.limits.max_vram_bytes or 0)} of VRAM"


def _ram_bytes(entry: QueueEntry) -> int:
    return entry.limits.max_ram_bytes or 0


def _waits_for_ram(entry: QueueEntry) -> str:
    needed_bytes = _ram_bytes(entry)
    return f"waits for {format_size(needed_bytes)} of RAM" if needed_bytes else "waits for RAM"
