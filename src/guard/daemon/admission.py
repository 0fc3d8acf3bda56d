"""Deciding which jobs start, are parked, or wait. Pure: no I/O and no clock.

Jobs are considered in queue order. One that cannot start reserves what it is waiting for, so that
the small jobs behind it cannot starve it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from guard.core.text import plural
from guard.core.units import format_size
from guard.daemon.queue import QueueEntry
from guard.policy.gpu import gpu_label, overheated, temperatures
from guard.policy.limits import reserve_bytes
from guard.policy.readings import MachineRam
from guard.runs.records import Gpu


class CardState(NamedTuple):
    gpu: Gpu
    user: str | None = None  # a description of what uses it, which may be one of the queue's jobs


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
        self._holders = {uuid: job for job in running if not job.parked for uuid in job.cards}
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
        if not any(uuid in self._holders or uuid in self._assigned for uuid in job.cards):
            self.plan.unpark.append(job.entry.run_id)
            self._holders |= dict.fromkeys(job.cards, job._replace(parkable=False))
        self._reserved.update(job.cards)

    def consider(self, entry: QueueEntry) -> None:
        if entry.gpus and self._uuids and self._uuids <= self._reserved:
            return
        if not entry.gpus and self._cpu_slots <= 0:
            return
        usable = [c for c in self._cards if entry.among is None or c.gpu.uuid in entry.among]
        if why := self._unsatisfiable(entry, usable) or self._admit(entry, usable):
            self.plan.waiting[entry.run_id] = why

    def _unsatisfiable(self, entry: QueueEntry, usable: list[CardState]) -> str | None:
        """Why the job could not start even if all other jobs ended. It then reserves nothing."""
        if len(usable) < entry.gpus:
            return f"needs {plural(entry.gpus, 'GPU')}, and the daemon finds {len(usable)} for it"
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
        if hot := [gpu for gpu in gpus if _is_hot(entry, gpu)]:
            return f"waits for {gpu_label(hot[0])} to cool"
        self.plan.start.append((entry, gpus))
        return None

    def _is_obtainable(self, entry: QueueEntry, card: CardState) -> bool:
        if card.gpu.uuid in self._reserved:
            return False
        if holder := self._holders.get(card.gpu.uuid):
            return holder.parkable and holder.entry.priority < entry.priority
        return card.user is None

    def _cost(self, entry: QueueEntry, card: CardState) -> tuple[int, int, int]:
        """Prefer an empty card, and then that of the lowest-priority, last-queued job."""
        if holder := self._holders.get(card.gpu.uuid):
            return 1, holder.entry.priority, -holder.entry.position
        return 0, _is_hot(entry, card.gpu), card.gpu.uuid in self._cards_of_parked

    def _vram_bytes(self, running: list[RunningJob]) -> int:
        theirs = {uuid for job in running for uuid in job.cards}
        return sum(c.gpu.vram_used_bytes or 0 for c in self._cards if c.gpu.uuid in theirs)

    def _fits(self, entry: QueueEntry, room_bytes: int) -> bool:
        reserve = reserve_bytes(entry.limits, self._total_bytes) or 0
        return _ram_bytes(entry) < room_bytes - reserve

    def _waits_for_cards(self, entry: QueueEntry, usable: list[CardState]) -> str:
        taken = []
        for card in usable:
            holder = self._holders.get(card.gpu.uuid)
            if user := holder.entry.run_id if holder else card.user:
                taken.append(f"{gpu_label(card.gpu)} is used by {user}")
        waits = f"waits for {plural(entry.gpus, 'GPU')}"
        return f"{waits}: {'; '.join(taken)}" if taken else waits


def _ram_bytes(entry: QueueEntry) -> int:
    return entry.limits.max_ram_bytes or 0


def _waits_for_ram(entry: QueueEntry) -> str:
    needed_bytes = _ram_bytes(entry)
    return f"waits for {format_size(needed_bytes)} of RAM" if needed_bytes else "waits for RAM"


def _is_hot(entry: QueueEntry, gpu: Gpu) -> bool:
    """Whether the card is above the temperature at which this job would resume from a pause."""
    current_c, resume_c = gpu.temperature_c, temperatures(entry.limits, gpu).resume_c
    too_warm = current_c is not None and resume_c is not None and current_c > resume_c
    return too_warm or overheated(entry.limits, gpu) is not None
