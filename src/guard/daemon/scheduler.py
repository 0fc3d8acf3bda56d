"""One turn of the daemon: read the queue and the machine, plan, and act on the plan."""

import os
import time

from msgspec.structs import replace

from guard.core import procfs
from guard.daemon import systemd
from guard.daemon.admission import Admissions, CardState, RunningJob, plan
from guard.daemon.gpus import GpuLocks, GpuScanner, LiveRun, find_live_runs
from guard.daemon.jobs import RunningJobs
from guard.daemon.log import log
from guard.daemon.preemption import Preemptor
from guard.daemon.queue import JobStart, Queue, QueueEntry
from guard.daemon.waiting import Dependencies, Obstacle, mark_waiting, waiting_reason
from guard.policy.readings import Machine
from guard.runs.records import Gpu, Reason, Status
from guard.runs.run import RecordError
from guard.sensors.memory import SystemMemory

_COARSEST_MTIME_NS = 2_000_000_000
_WRITES_PER_TURN = 20  # each is synced, and a thousand jobs may have news at once


class Scheduler:
    def __init__(self, queue: Queue, scanner: GpuScanner, cpu_jobs: int) -> None:
        self._queue, self._scanner, self._cpu_jobs = queue, scanner, cpu_jobs
        self._tenancy, self._lender = RunningJobs(queue), Preemptor(queue)
        self._memory, self._claims = SystemMemory(), GpuLocks()
        self._entries: list[QueueEntry] = []
        self._read_as_of_ns: int | None = None
        self._live_runs: list[LiveRun] = []
        self._unreadable: dict[str, str] = {}  # by run id: what is wrong with its folder
        self._recorded: dict[str, Obstacle | None] = {}  # by run id: what its manifest says
        self.waiting: dict[str, str] = {}
        self.holders: dict[str, str] = {}  # run ids, by UUID

    def take_over(self) -> None:
        """From the daemon before, wherever that was cut off."""
        with self._queue.locked():
            self._queue.sweep()
        for entry in self._queue.entries():
            if entry.start and entry.start.parked:
                self._lender.confirm(entry, entry.start)

    def turn(self) -> bool:
        """Tells whether any job is waiting."""
        moving = self._lender.moving()
        entries = self._read_queue()
        started = {entry.run_id: (entry, entry.start) for entry in entries if entry.start}
        self._tenancy.forget_all_but({start.token for _, start in started.values()})
        occupants = [pair for pair in started.values() if self._tenancy.is_occupant(*pair)]
        self.holders = {uuid: e.run_id for e, s in occupants if not s.parked for uuid in s.cards}
        self._claims.keep_only({uuid for _, start in occupants for uuid in start.cards})
        queued = entries[len(started) :]
        if not queued and not any(start.parked for _, start in occupants):
            self.waiting, self._recorded = {}, {}
            return False
        dependents = [entry for entry in queued if entry.after]
        dependencies = Dependencies(entries if dependents else [])
        obstacles = {entry.run_id: dependencies.obstacle(entry.after) for entry in dependents}
        ready = [e for e in queued if not obstacles.get(e.run_id) and self._seems_startable(e)]
        tenants = list(filter(None, (self._tenant(*pair, moving) for pair in occupants)))
        decided = self._plan(ready, tenants, {str(entry.run.path) for entry, _ in occupants})
        for run_id in decided.unpark:
            self._lender.unpark(*started[run_id])
        for run_id, for_whom in decided.park.items():
            self._lender.park(*started[run_id], for_whom)
        if trouble := self._tenancy.trouble:
            decided.waiting |= {
                e.run_id: f"waits to be tried again: {trouble}" for e, _ in decided.start
            }
        if decided.start and not trouble and not systemd.is_going_down():
            self._start_all(decided.start)
        else:
            self._record_reasons(queued, obstacles, decided)
        self.waiting = decided.waiting | self._unreadable
        return True

    def _read_queue(self) -> list[QueueEntry]:
        """Every change to the queue is a rename in its folder, so an idle turn is one `stat`."""
        try:
            changed_ns = os.stat(self._queue.folder).st_mtime_ns
        except FileNotFoundError:
            return []
        if changed_ns != self._read_as_of_ns:
            is_settled = abs(time.time_ns() - changed_ns) > _COARSEST_MTIME_NS
            known_problems, self._entries = self._queue.problems, self._queue.entries()
            self._read_as_of_ns = changed_ns if is_settled else None
            for problem in set(self._queue.problems) - set(known_problems):
                log(f"warning: {problem}.")
            ids = {entry.run_id for entry in self._entries}
            self._unreadable = {k: v for k, v in self._unreadable.items() if k in ids}
        return self._entries

    def _tenant(self, entry: QueueEntry, start: JobStart, moving: set[str]) -> RunningJob | None:
        status = entry.run.read_status()
        if status and status.attempt <= entry.earlier_attempts:
            status = None
        if status and not start.restarts and not start.parked and _is_finishing(status):
            return None
        return RunningJob(
            entry,
            start.cards,
            ram_bytes=(status.ram_bytes or 0) if status else 0,
            parked=start.parked and start.token not in moving,
            parkable=self._lender.may_park(entry, start, status),
        )

    def _plan(
        self, ready: list[QueueEntry], tenants: list[RunningJob], own_runs: set[str]
    ) -> Admissions:
        wants_cards = any(entry.gpus for entry in ready)
        scanned = self._scanner.scan().cards if wants_cards else []
        cards = [CardState(gpu, user or self._claims.other_user(gpu.uuid)) for gpu, user in scanned]
        machine = Machine(*self._memory.read()[:2])

        def attempt() -> Admissions:
            others = (n for n in self._live_runs if cards and str(n.run.path) not in own_runs)
            taken = {uuid: other.run.id for other in others for uuid in other.cards()}
            seen = [CardState(gpu, taken.get(gpu.uuid, user)) for gpu, user in cards]
            return plan(ready, tenants, seen, machine, self._cpu_jobs)

        decided = attempt()
        if not any(gpus for _, gpus in decided.start):
            return decided
        self._live_runs = find_live_runs()
        return attempt()

    def _start_all(self, chosen: list[tuple[QueueEntry, list[Gpu]]]) -> None:
        """Up to the first that does not start, after which the plan no longer holds."""
        for entry, gpus in chosen:
            uuids = [gpu.uuid for gpu in gpus]
            variables = self._scanner.variables_for(uuids)
            may_start = self._is_startable(entry) and self._claims.take(uuids)
            if not (may_start and self._tenancy.start(entry, gpus, variables)):
                return
            self._lender.lent(uuids)

    def _seems_startable(self, entry: QueueEntry) -> bool:
        is_doubtful = entry.resume_after is not None or entry.run_id in self._unreadable
        return not is_doubtful or self._is_startable(entry)

    def _is_startable(self, entry: QueueEntry) -> bool:
        try:
            manifest = entry.run.read_manifest()
        except RecordError as error:  # its disk may have yet to be mounted
            if entry.run_id not in self._unreadable:
                log(f"{entry.run_id} is passed over: {error}.")
            self._unreadable[entry.run_id] = str(error)
            return False
        self._unreadable.pop(entry.run_id, None)
        is_untouched = len(manifest.attempts) == entry.earlier_attempts
        if is_untouched and (manifest.attempts or manifest.state == "queued"):
            return True
        if self._queue.swap(entry, None):
            log(f"{entry.run_id} leaves the queue: it was started or ended by hand.")
        return False

    def _record_reasons(
        self, queued: list[QueueEntry], obstacles: dict[str, Obstacle | None], decided: Admissions
    ) -> None:
        writes = 0
        for entry in queued:
            why = decided.waiting.get(entry.run_id)
            obstacle = Obstacle(why, held=False) if why else obstacles.get(entry.run_id)
            if entry.after and not obstacles[entry.run_id]:
                # From now on, removing the runs that it came after does not hold it.
                writes += self._queue.swap(entry, replace(entry, after=[]))
            elif entry.run_id not in self._recorded or self._recorded[entry.run_id] != obstacle:
                self._recorded[entry.run_id] = obstacle
                writes += self._record(entry, waiting_reason(entry.run_id, obstacle))
            if writes >= _WRITES_PER_TURN:
                return

    def _record(self, entry: QueueEntry, reason: Reason) -> bool:
        with self._queue.locked():
            is_news = mark_waiting(entry.run, reason)
        if is_news and reason.kind == "held":
            log(f"{entry.run_id} is held: it {reason.message}. {reason.advice}")
        return is_news


def _is_finishing(status: Status) -> bool:
    """The script has exited. Hashing its last checkpoint may take a while, but takes no card."""
    return status.state == "running" and status.pid is not None and not procfs.running(status.pid)
