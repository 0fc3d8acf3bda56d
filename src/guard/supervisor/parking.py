"""Parking: a pause in which the run's VRAM waits in RAM, so that its card is empty."""

import os
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple

from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.policy.limits import reserve_bytes
from guard.policy.readings import Readings
from guard.process import cuda_checkpoint
from guard.runs.records import Reason
from guard.supervisor.control import Reply
from guard.supervisor.start import Started

BY_HAND = Reason("user", "guard pause --release-gpu was run", "Carry on with: guard resume")
BY_QUEUE = Reason("preempted", "a job of higher priority has its GPU", "Resumes after that job.")
_NO_VRAM = Reason("vram", "its VRAM is taken", "Resumes when that is free.")

_RETRY_S = 2.0
_MAX_CUT_OFF = 2  # moves in a row that hung, or were killed
_RAM_SETTLES_S = 10.0  # after a restore, until the RAM that held the VRAM is surely given back
_LEAST_RESERVE = 0.05  # of the machine's RAM, with --max-system-ram none


class Moving(NamedTuple):
    """The mover needs the tree to run."""


class Moved(NamedTuple):
    status: int | None  # None if it hung, or was killed
    problem: str
    record: bytes | None  # what `.parked` then held


class Parking:
    """Follows `wishes`: parked while there is one, and else restored as soon as there is room."""

    def __init__(self, run: Started, post: Callable[[object], None]) -> None:
        self._run, self._post = run, post
        self._move: Literal["park", "restore"] | None = None
        self._record: bytes | None = None
        self._retry_at_s = self._ram_counts_at_s = 0.0
        self._answers: list[Callable[[Reply], None]] = []
        self._cause = BY_HAND  # the last that was given, which stands while the VRAM moves back
        self._cut_off = 0
        self.wishes: set[Reason] = set()
        self.needs_tree_running = False
        self.lacks_room = False  # or whatever else a restore needs
        self.broken: str | None = None  # why the run can never go on

    @property
    def parked(self) -> bool:
        return self._record is not None

    @property
    def active(self) -> bool:
        return self.parked or self._move is not None

    @property
    def ram_counts(self) -> bool:
        return not self.active and time.monotonic() >= self._ram_counts_at_s

    @property
    def causes(self) -> list[Reason]:
        if not self.parked:
            return []
        return [wish for wish in (BY_HAND, BY_QUEUE) if wish in self.wishes] or [self._cause]

    def when_settled(self, answer: Callable[[Reply], None]) -> None:
        self._answers.append(answer)

    def give_up(self) -> None:
        """The run is to stop, so try the restore now."""
        self.wishes.clear()
        self.lacks_room, self._retry_at_s = False, 0.0

    def advance(self, readings: Readings, pids: Callable[[], list[int]]) -> None:
        if self._move or self.broken:
            return
        if self.wishes and not self.parked:
            self._start("park", os.getpid(), self._ram_room_bytes(readings), *pids())
        elif self.wishes:
            self._cause, self.lacks_room, self._retry_at_s = self.causes[0], False, 0.0
        elif self.parked and time.monotonic() >= self._retry_at_s and self._may_fit(readings):
            self.lacks_room = False
            self._start("restore")

    def answer_if_settled(self) -> None:
        """Once the state that the answer speaks of has been published."""
        if not self._answers or self._move:
            return
        if self.broken:
            self._answer(Reply(self.broken, ok=False))
        elif self.wishes and self.parked:
            self._answer(Reply(f"parked: {self.causes[0].message}"))
        elif not self.wishes and not self.parked:
            self._answer(Reply("its VRAM is back on the GPU"))
        elif self.lacks_room:
            self._answer(Reply(f"still parked: {self._cause.message}. {self._cause.advice}"))

    def hear(self, message: Moving | Moved) -> None:
        self.needs_tree_running = isinstance(message, Moving)
        if isinstance(message, Moving):
            return
        move, self._move = self._move, None
        status, problem, self._record = message
        if not self.parked:
            self._ram_counts_at_s = time.monotonic() + _RAM_SETTLES_S
        self._cut_off = self._cut_off + 1 if status is None else 0
        if status == 0:
            return
        if move == "park" or not self.parked:
            self.wishes.clear()
            then = "guard is bringing it back" if self.parked else "It is as it was"
            self._answer(Reply(f"cannot park it: {problem}. {then}.", ok=False))
        elif status == cuda_checkpoint.BEYOND_HELP or self._cut_off >= _MAX_CUT_OFF:
            self.broken = f"could not restore the run: {problem}"
        elif status is not None:
            other = Reason("parking", f"it cannot be restored yet: {problem}", "guard tries again.")
            self._cause = _NO_VRAM if status == cuda_checkpoint.NO_ROOM else other
            self.lacks_room, self._retry_at_s = True, time.monotonic() + _RETRY_S

    def close(self) -> None:
        """The tree is gone."""
        self._answer(Reply("the run has ended", ok=False))
        with suppress(OSError):
            cuda_checkpoint.parked_file(self._run.folder.path).unlink()

    def _answer(self, reply: Reply) -> None:
        while self._answers:
            self._answers.pop()(reply)

    def _ram_room_bytes(self, readings: Readings) -> int:
        if (machine := readings.machine) is None:
            return 0
        reserve = reserve_bytes(self._run.manifest.limits, machine.total_bytes)
        return machine.available_bytes - (reserve or int(machine.total_bytes * _LEAST_RESERVE))

    def _may_fit(self, readings: Readings) -> bool:
        """Only spares asking the mover again in vain: a reading may still show the run itself."""
        needs = jsonio.decode(self._record or b"", cuda_checkpoint.Parked).vram_bytes
        return not self.lacks_room or all(
            gpu.vram_total_bytes - gpu.vram_used_bytes >= needs.get(gpu.uuid, 0)
            for gpu in readings.gpus
            if gpu.vram_total_bytes and gpu.vram_used_bytes
        )

    def _start(self, move: Literal["park", "restore"], *arguments: int) -> None:
        self._move = move
        command = cuda_checkpoint.command(move, self._run.folder.path, *arguments)
        threading.Thread(target=self._run_mover, args=(command,), daemon=True).start()

    def _run_mover(self, command: list[str]) -> None:
        file, record = cuda_checkpoint.parked_file(self._run.folder.path), None
        try:
            if not self._record:
                file.unlink(missing_ok=True)  # that of an attempt which a power cut found parked
            elif not file.exists():  # the run's folder was deleted
                write_atomic(file, self._record)
            status, problem = self._hear_out(command)
        except OSError as error:
            status, problem, record = 1, str(error), self._record
        with suppress(OSError, ValueError):
            jsonio.decode(data := file.read_bytes(), cuda_checkpoint.Parked)
            record = data
        self._post(Moved(status, problem, record))

    def _hear_out(self, command: list[str]) -> tuple[int | None, str]:
        problem = "the driver did not answer"
        with subprocess.Popen(
            command,
            env=self._run.job.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,
        ) as process:
            self._run.keeper.not_ours.add(process.pid)
            timer = threading.Timer(cuda_checkpoint.LONGEST_MOVE_S, process.kill)
            timer.start()
            for line in process.stdout or ():
                if line == b"ready\n":
                    self._post(Moving())
                else:
                    problem = line.decode().strip()
            timer.cancel()
        return (process.returncode if process.returncode >= 0 else None), problem
