"""Who starts, who is parked and who waits. Pure: no I/O and no clock.

Jobs take their turns in order. One that cannot start reserves what it is waiting for, so that the
small jobs behind it cannot starve it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from guard.core.text import plural
from guard.core.units import format_size
from guard.daemon.queue import QueueEntry
from guard.policy.gpu import overheated, temperatures
from guard.policy.limits import reserve_bytes
from guard.policy.readings import Machine
from guard.runs.records import Gpu


class CardState(NamedTuple):
    gpu: Gpu
    user: str | None = None  # whoever is seen on it, which may be one of the queue's jobs


class RunningJob(NamedTuple):
    """A job that has been started."""

    entry: QueueEntry
    cards: Sequence[str]
    ram_bytes: int = 0
    parked: bool = False  # by the daemon, so that its cards can be lent
    parkable: bool = False


class Admissions(Struct):
    start: list[tuple[QueueEntry, list[Gpu]]] = []
    park: dict[str, str] = {}  # by run id: for which job
    unpark: list[str] = []
    waiting: dict[str, str] = {}  # by run id. Each text is recorded, so none holds a reading


def plan(
    ready: Sequence[QueueEntry],
    tenants: Sequence[RunningJob],
    cards: Sequence[CardState],
    machine: Machine,
    cpu_jobs: int,
) -> Admissions:
    """`ready` is in the order of its turns. At most `cpu_jobs` jobs without a card run at once."""
    turns = _Turns(tenants, cards, machine, cpu_jobs)
    parked = sorted((tenant for tenant in tenants if tenant.parked), key=lambda t: t.entry.rank)
    for entry in ready:
        while parked and parked[0].entry.priority >= entry.priority:
            turns.bring_back(parked.pop(0))
        turns.consider(entry)
    for tenant in parked:
        turns.bring_back(tenant)
    return turns.plan


class _Turns:
    def __init__(
        self,
        tenants: Sequence[RunningJob],
        cards: Sequence[CardState],
        machine: Machine,
        cpu_jobs: int,
    ) -> None:
        self.plan = Admissions()
        self._cards = [card for card in cards if not card.gpu.lost]
        self._uuids = {card.gpu.uuid for card in self._cards}
        self._holders = {uuid: t for t in tenants if not t.parked for uuid in t.cards}
        self._homes = {uuid for tenant in tenants if tenant.parked for uuid in tenant.cards}
        self._reserved: set[str] = set()  # no later job starts on these
        self._claimed: set[str] = set()  # nor does a parked one return to these
        self._cpu_slots = cpu_jobs - sum(not tenant.cards for tenant in tenants)
        self._total_bytes = machine.total_bytes
        promised = (max(0, _ram_bytes(t.entry) - t.ram_bytes) for t in tenants)
        self._room_bytes = machine.available_bytes - sum(promised)
        self._room_alone_bytes = machine.available_bytes + sum(t.ram_bytes for t in tenants)

    def bring_back(self, tenant: RunningJob) -> None:
        if not any(uuid in self._holders or uuid in self._claimed for uuid in tenant.cards):
            self.plan.unpark.append(tenant.entry.run_id)
            self._holders |= dict.fromkeys(tenant.cards, tenant._replace(parkable=False))
        self._reserved.update(tenant.cards)

    def consider(self, entry: QueueEntry) -> None:
        all_reserved = self._uuids and self._uuids <= self._reserved
        if all_reserved if entry.gpus else self._cpu_slots <= 0:
            return
        usable = [c for c in self._cards if entry.among is None or c.gpu.uuid in entry.among]
        if why := self._beyond_reach(entry, usable) or self._take_turn(entry, usable):
            self.plan.waiting[entry.run_id] = why

    def _beyond_reach(self, entry: QueueEntry, usable: list[CardState]) -> str | None:
        """What the end of the queue's own jobs would not mend. Such a job reserves nothing."""
        if len(usable) < entry.gpus:
            return f"needs {plural(entry.gpus, 'GPU')}, and the daemon finds {len(usable)} for it"
        if not self._fits(entry, self._room_alone_bytes):
            return f"{_waits_for_ram(entry)}, which other programs hold"
        return None

    def _take_turn(self, entry: QueueEntry, usable: list[CardState]) -> str | None:
        """Start the job, or tell why not, unless it is merely behind another."""
        within_reach = [card for card in usable if self._can_have(entry, card)]
        if len(within_reach) < entry.gpus:
            is_first = any(card.gpu.uuid not in self._reserved for card in usable)
            self._reserved.update(card.gpu.uuid for card in usable)
            return self._waits_for_cards(entry, usable) if is_first else None
        chosen = sorted(within_reach, key=lambda card: self._cost(entry, card))[: entry.gpus]
        gpus = [card.gpu for card in chosen]
        in_the_way = [self._holders[gpu.uuid] for gpu in gpus if gpu.uuid in self._holders]
        fits = self._fits(entry, self._room_bytes - self._vram_bytes(in_the_way))
        self._reserved.update(gpu.uuid for gpu in gpus)
        self._room_bytes -= _ram_bytes(entry)
        self._cpu_slots -= not entry.gpus
        if not fits:
            return _waits_for_ram(entry) + ", with room to park another job" * bool(in_the_way)
        self._claimed.update(gpu.uuid for gpu in gpus)
        if in_the_way:
            self.plan.park |= {tenant.entry.run_id: entry.run_id for tenant in in_the_way}
            return f"waits for {in_the_way[0].entry.run_id} to be parked"
        if hot := [gpu for gpu in gpus if _is_hot(entry, gpu)]:
            return f"waits for {label(hot[0])} to cool"
        self.plan.start.append((entry, gpus))
        return None

    def _can_have(self, entry: QueueEntry, card: CardState) -> bool:
        if card.gpu.uuid in self._reserved:
            return False
        if holder := self._holders.get(card.gpu.uuid):
            return holder.parkable and holder.entry.priority < entry.priority
        return card.user is None

    def _cost(self, entry: QueueEntry, card: CardState) -> tuple[int, int, int]:
        """An empty card first; and else that of the job with the least claim to it."""
        if holder := self._holders.get(card.gpu.uuid):
            return 1, holder.entry.priority, -holder.entry.position
        return 0, _is_hot(entry, card.gpu), card.gpu.uuid in self._homes

    def _vram_bytes(self, tenants: list[RunningJob]) -> int:
        theirs = {uuid for tenant in tenants for uuid in tenant.cards}
        return sum(c.gpu.vram_used_bytes or 0 for c in self._cards if c.gpu.uuid in theirs)

    def _fits(self, entry: QueueEntry, room_bytes: int) -> bool:
        reserve = reserve_bytes(entry.limits, self._total_bytes) or 0
        return _ram_bytes(entry) < room_bytes - reserve

    def _waits_for_cards(self, entry: QueueEntry, usable: list[CardState]) -> str:
        taken = []
        for card in usable:
            holder = self._holders.get(card.gpu.uuid)
            if user := holder.entry.run_id if holder else card.user:
                taken.append(f"{label(card.gpu)} is used by {user}")
        return f"waits for {plural(entry.gpus, 'GPU')}" + f": {'; '.join(taken)}" * bool(taken)


def label(gpu: Gpu) -> str:
    return f"GPU {gpu.uuid if gpu.index is None else gpu.index}"


def _ram_bytes(entry: QueueEntry) -> int:
    return entry.limits.max_ram_bytes or 0


def _waits_for_ram(entry: QueueEntry) -> str:
    return "waits for " + f"{format_size(_ram_bytes(entry))} of " * bool(_ram_bytes(entry)) + "RAM"


def _is_hot(entry: QueueEntry, gpu: Gpu) -> bool:
    """Cool is where a pause of this job would end."""
    heat, cool = gpu.temperature_c, temperatures(entry.limits, gpu).resume_c
    too_warm = heat is not None and cool is not None and heat > cool
    return too_warm or overheated(entry.limits, gpu) is not None
