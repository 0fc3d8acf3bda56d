"""One tick of the daemon: read the queue and the machine, ask `admission` for a plan, and act."""

import os
import time

from msgspec.structs import replace

from guard.core import procfs
from guard.daemon import systemd
from guard.daemon.admission import Admissions, CardState, RunningJob, plan
from guard.daemon.dependencies import Dependencies, Obstacle
from guard.daemon.gpus import GpuLocks, GpuScanner, LiveRun, find_live_runs
from guard.daemon.jobs import RunningJobs
from guard.daemon.log import log
from guard.daemon.notifier import Notifier
from guard.daemon.preemption import Preemptor
from guard.daemon.queue import JobStart, Queue, QueueEntry
from guard.daemon.records import (
    record_waiting,
    waiting_reason,
)
from guard.policy.readings import MachineRam
from guard.runs.records import Gpu, Reason, Status
from guard.runs.run import RecordError
from guard.sensors.memory import SystemMemory

_COARSEST_MTIME_NS = 2_000_000_000  # a second change within this time may leave the same mtime
_WRITES_PER_TICK = 20  # each is synced, and a thousand reasons may change at once


class Scheduler:
    def __init__(self, queue: Queue, scanner: GpuScanner, cpu_jobs: int) -> None:
        self._queue, self._scanner, self._cpu_jobs = queue, scanner, cpu_jobs
        self._jobs, self._preemptor = RunningJobs(queue), Preemptor(queue)
        self._memory, self._gpu_locks = SystemMemory(), GpuLocks()
        self._notifier = Notifier(queue.state)
        self._entries: list[QueueEntry] = []
        self._read_as_of_ns: int | None = None
        self._live_runs: list[LiveRun] = []
        self._unreadable: dict[str, str] = {}  # by run id: what is wrong with its folder
        self._recorded: dict[str, Obstacle | None] = {}  # by run id: what its manifest says
        self.waiting: dict[str, str] = {}  # by run id: why it has not started
        self.holders: dict[str, list[QueueEntry]] = {}  # by card UUID: the jobs that have it

    def recover(self) -> None:
        """Finish whatever an earlier daemon was doing when it ended."""
        with self._queue.locked():
            self._queue.remove_leftovers()
        for entry in self._queue.entries():
            if entry.start and entry.start.parked:
                self._preemptor.repeat_park(entry, entry.start)

    def tick(self) -> bool:
        """Start, park and unpark jobs. Returns whether any job is queued or parked."""
        in_progress = self._preemptor.in_progress()
        entries = self._read_queue()
        self._notifier.tick(entries)
        started = {entry.run_id: (entry, entry.start) for entry in entries if entry.start}
        self._jobs.forget_all_but({start.token for _, start in started.values()})
        active = [pair for pair in started.values() if self._jobs.refresh(*pair)]
        self.holders = {}
        for entry, start in active:
            for uuid in () if start.parked else start.cards:
                self.holders.setdefault(uuid, []).append(entry)
        self._gpu_locks.keep_only({uuid for _, start in active for uuid in start.cards})
        queued = entries[len(started) :]  # the started jobs are listed first
        if not queued and not any(start.parked for _, start in active):
            self.waiting, self._recorded = {}, {}
            return False

        dependents = [entry for entry in queued if entry.after]
        dependencies = Dependencies(entries if dependents else [])
        obstacles = {entry.run_id: dependencies.obstacle(entry.after) for entry in dependents}
        ready = [e for e in queued if not obstacles.get(e.run_id) and self._seems_startable(e)]
        running = list(filter(None, (self._running_job(*pair, in_progress) for pair in active)))
        decided = self._plan(ready, running, active)

        for run_id in decided.unpark:
            self._preemptor.unpark(*started[run_id])
        for run_id, for_whom in decided.park.items():
            self._preemptor.park(*started[run_id], for_whom)
        if start_failure := self._jobs.start_failure:
            decided.waiting |= {
                e.run_id: f"waits to be tried again: {start_failure}" for e, _ in decided.start
            }
        if decided.start and not start_failure and not systemd.is_going_down():
            self._start_all(decided.start)
        else:
            self._record_reasons(queued, obstacles, decided)
        self.waiting = decided.waiting | self._unreadable
        return True

    def _read_queue(self) -> list[QueueEntry]:
        """Every change to the queue changes its folder's mtime, so an idle tick is one `stat`."""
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

    def _running_job(
        self, entry: QueueEntry, start: JobStart, in_progress: set[str]
    ) -> RunningJob | None:
        """The job as `admission` sees it, or None if it no longer needs its cards."""
        status = entry.run.read_status()
        if status and status.attempt <= entry.earlier_attempts:
            status = None
        if status and not start.restarts and not start.parked and _is_finishing(status):
            return None
        return RunningJob(
            entry,
            start.cards,
            ram_bytes=(status.ram_bytes or 0) if status else 0,
            parked=start.parked and start.token not in in_progress,
            parkable=self._preemptor.may_park(entry, start, status),
        )

    def _plan(
        self,
        ready: list[QueueEntry],
        running: list[RunningJob],
        active: list[tuple[QueueEntry, JobStart]],
    ) -> Admissions:
        """Read the GPUs and RAM, and plan."""
        own_runs = {str(entry.run.path) for entry, _ in active}
        has_sharers = any(entry.shares_gpu for entry in ready)
        job_pids = [start.process.pid for _, start in active if start.process and has_sharers]
        wants_cards = any(entry.gpus for entry in ready)
        scanned = self._scanner.scan(job_pids).cards if wants_cards else []
        cards = [
            card._replace(user=card.user or self._gpu_locks.other_user(card.gpu.uuid))
            for card in scanned
        ]
        machine = MachineRam(*self._memory.read()[:2])

        def decide() -> Admissions:
            others = (r for r in self._live_runs if cards and str(r.run.path) not in own_runs)
            taken = {uuid: other.run.id for other in others for uuid in other.cards()}
            seen = [_used_by(card, taken.get(card.gpu.uuid)) for card in cards]
            return plan(ready, running, seen, machine, self._cpu_jobs)

        decided = decide()
        if not any(gpus for _, gpus in decided.start):
            return decided
        # Searching for live runs is slow, so it is done only when a GPU job is about to start.
        self._live_runs = find_live_runs()
        return decide()

    def _start_all(self, chosen: list[tuple[QueueEntry, list[Gpu]]]) -> None:
        """Start the jobs in order. Stop at the first failure, which invalidates the plan."""
        for entry, gpus in chosen:
            uuids = [gpu.uuid for gpu in gpus]
            variables = self._scanner.variables_for(uuids)
            may_start = self._is_startable(entry) and self._gpu_locks.take(uuids)
            if not (may_start and self._jobs.start(entry, gpus, variables)):
                return
            self._preemptor.mark_used(uuids)

    def _seems_startable(self, entry: QueueEntry) -> bool:
        """`_is_startable`, without reading the manifest of every ordinary job on every tick."""
        needs_check = entry.resume_after is not None or entry.run_id in self._unreadable
        return not needs_check or self._is_startable(entry)

    def _is_startable(self, entry: QueueEntry) -> bool:
        """Check the job's manifest, and drop the job if its run was started or ended by hand."""
        try:
            manifest = entry.run.read_manifest()
        except RecordError as error:  # its disk may not be mounted yet
            if entry.run_id not in self._unreadable:
                log(f"{entry.run_id} is passed over: {error}.")
            self._unreadable[entry.run_id] = str(error)
            return False
        self._unreadable.pop(entry.run_id, None)
        has_no_new_attempt = len(manifest.attempts) == entry.earlier_attempts
        if has_no_new_attempt and (manifest.attempts or manifest.state == "queued"):
            return True
        if self._queue.swap(entry, None):
            log(f"{entry.run_id} leaves the queue: it was started or ended by hand.")
        return False

    def _record_reasons(
        self, queued: list[QueueEntry], obstacles: dict[str, Obstacle | None], decided: Admissions
    ) -> None:
        """Write why each job waits to its manifest, where that has changed."""
        writes = 0
        for entry in queued:
            why = decided.waiting.get(entry.run_id)
            obstacle = Obstacle(why, held=False) if why else obstacles.get(entry.run_id)
            if entry.after and not obstacles[entry.run_id]:
                # Its dependencies have completed. Forget them, so that deleting one is harmless.
                writes += self._queue.swap(entry, replace(entry, after=[]))
            elif entry.run_id not in self._recorded or self._recorded[entry.run_id] != obstacle:
                self._recorded[entry.run_id] = obstacle
                writes += self._record(entry, waiting_reason(entry.run_id, obstacle))
            if writes >= _WRITES_PER_TICK:
                return

    def _record(self, entry: QueueEntry, reason: Reason) -> bool:
        with self._queue.locked():
            changed = record_waiting(entry.run, reason)
        if changed and reason.kind == "held":
            log(f"{entry.run_id} is held: it {reason.message}. {reason.advice}")
            self._notifier.on_held(entry, reason)
        return changed


def _used_by(card: CardState, outside_user: str | None) -> CardState:
    return card._replace(user=outside_user, outside_user=outside_user) if outside_user else card


def _is_finishing(status: Status) -> bool:
    """Whether the script has exited. Hashing its last checkpoint may be slow, but needs no GPU."""
    return status.state == "running" and status.pid is not None and not procfs.running(status.pid)
