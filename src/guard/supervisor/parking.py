"""Parking: a pause in which the run's VRAM is moved to RAM, so that its card is free."""

import os
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.policy.gpu import overheated
from guard.policy.limits import reserve_bytes
from guard.policy.readings import Readings
from guard.process import cuda_checkpoint
from guard.runs.records import Reason
from guard.supervisor.messages import Post, Reply, VramMoveBegan, VramMoveEnded
from guard.supervisor.start import StartedAttempt

PARKED_BY_HAND = Reason("user", "guard pause --release-gpu was run")
PARKED_BY_QUEUE = Reason(
    "preempted", "a job of higher priority has its GPU", "Resumes after that job."
)
_NO_VRAM = Reason("vram", "its VRAM is taken", "Resumes when that is free.")
_TOO_HOT = Reason("parking", "its card is too hot", "Resumes when that has cooled.")

_RETRY_S = 2.0
_MAX_ABORTED_MOVES = 2  # moves in a row that hung, or were killed
_RAM_SETTLES_S = 10.0  # after a restore, until the RAM that held the VRAM is surely given back
_MIN_RESERVE = 0.05  # of the machine's RAM, with --max-system-ram none


class Parking:
    """Keeps a run parked while `requests` has a reason, and else restores it once there is room.

    A worker (process/cuda_checkpoint.py) does each move. Only the loop's thread calls this.
    """

    def __init__(self, started: StartedAttempt, post: Post) -> None:
        self._started, self._post = started, post
        self._move: Literal["park", "restore"] | None = None
        self._record: bytes | None = None  # the content of `.parked`
        self._retry_at_s = self._ram_counts_at_s = 0.0
        self._answers: list[Callable[[Reply], None]] = []
        self._reason = PARKED_BY_HAND  # shown also while the VRAM moves back
        self._aborted_moves = 0
        self._is_stopping = False
        self.requests: set[Reason] = set()
        self.needs_tree_running = False
        self.cannot_restore = False  # for now, as when the VRAM is taken
        self.broken: str | None = None  # why the run can never go on

    @property
    def parked(self) -> bool:
        return self._record is not None

    @property
    def active(self) -> bool:
        """Whether the run is parked, or its VRAM is being moved."""
        return self.parked or self._move is not None

    @property
    def ram_counts(self) -> bool:
        """Whether --max-ram applies: the run's RAM does not hold its VRAM."""
        return not self.active and time.monotonic() >= self._ram_counts_at_s

    @property
    def reasons(self) -> list[Reason]:
        if not self.parked:
            return []
        return [
            reason for reason in (PARKED_BY_HAND, PARKED_BY_QUEUE) if reason in self.requests
        ] or [self._reason]

    def answer_when_settled(self, answer: Callable[[Reply], None]) -> None:
        self._answers.append(answer)

    def restore_now(self) -> None:
        """The run is to stop, so drop all requests, and try to restore it without delay."""
        self.requests.clear()
        self.cannot_restore, self._retry_at_s, self._is_stopping = False, 0.0, True

    def advance(self, readings: Readings, pids: Callable[[], list[int]]) -> None:
        """Start a move, if one is due."""
        if self._move or self.broken:
            return
        if self.requests and not self.parked:
            self._start("park", os.getpid(), self._ram_room_bytes(readings), *pids())
        elif self.requests:
            self._reason, self.cannot_restore, self._retry_at_s = self.reasons[0], False, 0.0
        elif self.parked and time.monotonic() >= self._retry_at_s:
            obstacle = self._obstacle(readings)
            self._reason, self.cannot_restore = obstacle or self._reason, obstacle is not None
            if obstacle is None:
                self._start("restore")

    def answer_if_settled(self) -> None:
        """Reply to waiting commands, unless a move is under way. Publish the state first."""
        if not self._answers or self._move:
            return
        if self.broken:
            self._answer(Reply(self.broken, ok=False))
        elif self.requests and self.parked:
            self._answer(Reply(f"parked: {self.reasons[0].message}"))
        elif not self.requests and not self.parked:
            self._answer(Reply("its VRAM is back on the GPU"))
        elif self.cannot_restore:
            why = f"{self._reason.message}. {self._reason.advice or ''}".rstrip()
            self._answer(Reply(f"still parked: {why}"))

    def on_move_began(self) -> None:
        self.needs_tree_running = True

    def on_move_ended(self, ended: VramMoveEnded) -> None:
        move, self._move, self.needs_tree_running = self._move, None, False
        status, problem, self._record = ended.status, ended.problem, ended.record
        if not self.parked:
            self._ram_counts_at_s = time.monotonic() + _RAM_SETTLES_S
        self._aborted_moves = self._aborted_moves + 1 if status is None else 0
        if status == 0:
            return
        if move == "park" or not self.parked:
            self.requests.clear()
            then = "guard is bringing it back" if self.parked else "It is as it was"
            if status == cuda_checkpoint.MAYBE_HARMED:
                then = "It goes on, but the driver does not promise that it is unharmed"
            self._answer(Reply(f"cannot park it: {problem}. {then}.", ok=False))
        elif status == cuda_checkpoint.UNRECOVERABLE or self._aborted_moves >= _MAX_ABORTED_MOVES:
            self.broken = f"could not restore the run: {problem}"
        elif status is not None:
            other = Reason("parking", f"it cannot be restored yet: {problem}", "guard tries again.")
            self._reason = _NO_VRAM if status == cuda_checkpoint.NO_ROOM else other
            self.cannot_restore, self._retry_at_s = True, time.monotonic() + _RETRY_S

    def close(self) -> None:
        """Call this when the tree is gone."""
        self._answer(Reply("the run has ended", ok=False))
        with suppress(OSError):
            cuda_checkpoint.parked_file(self._started.folder.path).unlink()

    def _answer(self, reply: Reply) -> None:
        while self._answers:
            self._answers.pop()(reply)

    def _ram_room_bytes(self, readings: Readings) -> int:
        if (machine := readings.machine) is None:
            return 0
        reserve = reserve_bytes(self._started.manifest.limits, machine.total_bytes)
        return machine.available_bytes - (reserve or int(machine.total_bytes * _MIN_RESERVE))

    def _obstacle(self, readings: Readings) -> Reason | None:
        """Why not to restore it now. On a card at the abort temperature it would be stopped."""
        if not self._may_fit(readings):
            return _NO_VRAM
        is_hot = any(overheated(self._started.manifest.limits, gpu) for gpu in readings.gpus)
        return _TOO_HOT if is_hot and not self._is_stopping else None

    def _may_fit(self, readings: Readings) -> bool:
        """Whether a restore is worth trying.

        The first try always is, because a reading may still count the run's own VRAM.
        """
        needs = jsonio.decode(self._record or b"", cuda_checkpoint.Parked).vram_bytes
        return not self.cannot_restore or all(
            gpu.vram_total_bytes - gpu.vram_used_bytes >= needs.get(gpu.uuid, 0)
            for gpu in readings.gpus
            if gpu.vram_total_bytes and gpu.vram_used_bytes
        )

    def _start(self, move: Literal["park", "restore"], *arguments: int) -> None:
        self._move = move
        command = cuda_checkpoint.command(move, self._started.folder.path, *arguments)
        threading.Thread(target=self._move_vram, args=(command,), daemon=True).start()

    def _move_vram(self, command: list[str]) -> None:
        file, record = cuda_checkpoint.parked_file(self._started.folder.path), None
        try:
            if not self._record:
                file.unlink(missing_ok=True)  # that of an attempt which a power cut found parked
            elif not file.exists():  # the run's folder was deleted
                write_atomic(file, self._record)
            status, problem = self._run_worker(command)
        except OSError as error:
            status, problem, record = 1, str(error), self._record
        with suppress(OSError, ValueError):
            jsonio.decode(data := file.read_bytes(), cuda_checkpoint.Parked)
            record = data
        self._post(VramMoveEnded(status, problem, record))

    def _run_worker(self, command: list[str]) -> tuple[int | None, str]:
        """Returns the worker's exit status, or None if it hung or was killed, and its complaint."""
        problem = "the driver did not answer"
        with subprocess.Popen(
            command,
            env=self._started.job.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,
        ) as process:
            self._started.keeper.excluded_pids.add(process.pid)
            timer = threading.Timer(cuda_checkpoint.MOVE_TIMEOUT_S, process.kill)
            timer.start()
            for line in process.stdout or ():
                if line == b"ready\n":
                    self._post(VramMoveBegan())
                else:
                    problem = line.decode().strip()
            timer.cancel()
        return (process.returncode if process.returncode >= 0 else None), problem
