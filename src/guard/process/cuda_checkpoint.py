"""The worker that parks a process: it moves its VRAM to RAM, or back, through the CUDA driver.

It is a process of its own because the driver's checkpoint calls take seconds and can hang. It
finishes a move even if guard dies, and the run's `.parked` file records what is parked.

It prints "ready" when the target must be running, since a paused one blocks the driver. On failure
it prints the reason.
"""

import ctypes
import fcntl
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from guard.core import jsonio, procfs
from guard.core.errors import GuardError
from guard.core.locks import take
from guard.core.units import MIB, format_size
from guard.process.worker import worker_command

MOVE_TIMEOUT_S = 600.0  # 9.4 GB took 5.5 s
# The worker's exit statuses. After any other failure, the move may be tried again.
NO_ROOM, UNRECOVERABLE, MAYBE_HARMED = 3, 4, 5

_LOCKED, _CHECKPOINTED, _FAILED = 1, 2, 3  # CUprocessState
_LOCK_TIMEOUT_MS = 60_000
_SETTLE_S = 0.5
_JITTER_BYTES = 32 * MIB  # how much a desktop's VRAM varies in that time
_JITTERS_TO_SPARE = 20  # a larger drop is tolerated if the spare VRAM is this many times as much
_RESTORE_LOCK_TIMEOUT_S = 60.0
# Managed memory is mapped from /dev/nvidia-uvm, but so is a pool that each CUDA context keeps.
_UVM_POOL_BYTES = 2 * MIB
_UVM_POOLS_PER_CARD = 2  # one is usual


class Parked(Struct):
    """The contents of `.parked`."""

    pid: int
    start_ticks: int
    vram_bytes: dict[str, int]  # by the card's UUID


class _NoRoom(GuardError):
    exit_code = NO_ROOM


class _Unrecoverable(GuardError):
    exit_code = UNRECOVERABLE


class _MaybeHarmed(GuardError):
    exit_code = MAYBE_HARMED


def parked_file(run_path: Path) -> Path:
    return run_path / ".parked"


def command(*arguments: object) -> list[str]:
    """The worker's command, for `park RUN GUARD_PID FREE_RAM PID…` or `restore RUN`."""
    return worker_command("cuda-checkpoint", *arguments)


class _Driver:
    """The cuCheckpointProcess* functions of libcuda, for one process."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        try:
            self._cuda = ctypes.CDLL("libcuda.so.1")
            self._cuda.cuCheckpointProcessLock  # noqa: B018
        except (OSError, AttributeError):
            raise GuardError("parking needs NVIDIA driver 570 or newer") from None
        if error := self._cuda.cuInit(0):
            raise GuardError(f"cuInit failed with CUDA error {error}")

    def call(self, name: str, first_word: int = 0) -> int:
        """Call one with its 64-byte argument struct, and return that struct's first word."""
        arguments = (ctypes.c_uint32 * 16)(first_word)
        if error := getattr(self._cuda, f"cuCheckpointProcess{name}")(self._pid, arguments):
            raise GuardError(f"the driver's {name} call failed with CUDA error {error}")
        return int(arguments[0])


def _park(record: Path, guard_pid: int, ram_room_bytes: int, pids: set[int]) -> None:
    parked = _process_to_park(pids)
    if (need_bytes := sum(parked.vram_bytes.values())) > ram_room_bytes:
        room = format_size(max(0, ram_room_bytes))
        raise GuardError(f"it holds {format_size(need_bytes)} of VRAM, and RAM has room for {room}")
    if _has_managed_memory(parked):
        raise GuardError("it uses managed memory, as paged optimizers do, and that cannot be moved")
    driver = _Driver(parked.pid)
    with record.open("wb", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(jsonio.encode(parked))
            if os.getppid() != guard_pid:  # the keeper may have looked for the file already
                raise GuardError("guard has died")
            _report("ready")
            driver.call("Lock", _LOCK_TIMEOUT_MS)
        except (GuardError, OSError):
            record.unlink()
            raise
        try:
            driver.call("Checkpoint")
        except GuardError as error:
            driver.call("Unlock")
            record.unlink()
            raise _MaybeHarmed(f"{error}, as it does for shared or managed memory") from None


def _has_managed_memory(parked: Parked) -> bool:
    """Asked first, because a Checkpoint call that meets such memory may break the process."""
    sizes = []
    for line in Path(f"/proc/{parked.pid}/maps").read_bytes().splitlines():
        if line.endswith(b"/nvidia-uvm"):
            start, end = line.split()[0].split(b"-")
            sizes.append(int(end, 16) - int(start, 16))
    most_pools = _UVM_POOLS_PER_CARD * len(parked.vram_bytes)
    return len(sizes) > most_pools or any(size > _UVM_POOL_BYTES for size in sizes)


def _restore(record: Path) -> None:
    with record.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # waits for a move that is under way
        if not record.exists():
            return
        try:
            parked = jsonio.decode(file.read(), Parked)
        except ValueError:  # it is written before anything moves
            parked = None
        if parked and procfs.running(parked.pid, parked.start_ticks):
            with _restore_locks(parked.vram_bytes):
                _restore_process(parked)
        record.unlink(missing_ok=True)


def _restore_process(parked: Parked) -> None:
    """Restore and unlock the process, from whichever state an interrupted move left it in."""
    if not _vram_held({parked.pid}):
        _require_free_vram(parked)
    driver = _Driver(parked.pid)
    _report("ready")
    state = driver.call("GetState")
    if state == _FAILED:
        raise _Unrecoverable("the driver has given up on the process")
    if state == _CHECKPOINTED:
        _require_free_vram(parked, settle=False)
    try:
        if state == _CHECKPOINTED:
            driver.call("Restore")
        if state in (_CHECKPOINTED, _LOCKED):
            driver.call("Unlock")
    except GuardError as error:
        raise _Unrecoverable(str(error)) from None


@contextmanager
def _restore_locks(uuids: Iterable[str]) -> Iterator[None]:
    """Lock the cards. Two runs waiting for one would both see it free, and one would hang."""
    deadline_s = time.monotonic() + _RESTORE_LOCK_TIMEOUT_S
    with ExitStack() as locks:
        for name in (f"restore-{uuid}" for uuid in sorted(uuids)):
            while not (lock := take(name)) and time.monotonic() < deadline_s:
                time.sleep(0.05)
            if lock:
                locks.enter_context(lock)
        yield


def _process_to_park(pids: set[int]) -> Parked:
    held = _vram_held(pids)
    if len(held) > 1:
        raise GuardError(f"{len(held)} of its processes use a GPU, and only one can be parked")
    for pid, vram_bytes in held.items():
        if stat := procfs.stat(pid):
            return Parked(pid, stat.start_ticks, vram_bytes)
    raise GuardError("none of its processes is seen to hold VRAM on an NVIDIA card")


def _vram_held(pids: set[int]) -> dict[int, dict[str, int]]:
    import pynvml

    held: dict[int, dict[str, int]] = {}
    for uuid, card in _cards().items():
        with suppress(pynvml.NVMLError):
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card):
                if process.pid in pids and process.usedGpuMemory:
                    held.setdefault(process.pid, {})[uuid] = process.usedGpuMemory
    return held


def _require_free_vram(parked: Parked, *, settle: bool = True) -> None:
    """Raise unless the VRAM that the process needs is free, and not shrinking under a new job.

    A Restore that fails for lack of VRAM cannot be tried again: the process hangs for good.
    """
    import pynvml

    cards = _cards()
    if lost := parked.vram_bytes.keys() - cards.keys():
        raise GuardError(f"its card, {min(lost)}, does not answer")

    def free_bytes() -> dict[str, int]:
        return {u: pynvml.nvmlDeviceGetMemoryInfo(cards[u]).free for u in parked.vram_bytes}

    before = free_bytes()
    if settle:
        time.sleep(_SETTLE_S)
    for uuid, free in free_bytes().items():
        if free < (need := parked.vram_bytes[uuid]):
            raise _NoRoom(f"it needs {format_size(need)} of VRAM, and {format_size(free)} is free")
        if before[uuid] - free > min(_JITTER_BYTES, (free - need) / _JITTERS_TO_SPARE):
            raise _NoRoom("another program is taking the VRAM that it needs")


def _cards() -> dict[str, object]:
    import pynvml

    pynvml.nvmlInit()
    cards = {}
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):  # a lost card is no reason to strand the run on another
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            cards[pynvml.nvmlDeviceGetUUID(handle)] = handle
    return cards


def _report(line: str) -> None:
    try:
        os.write(1, f"{line}\n".encode(errors="replace"))
    except BrokenPipeError:
        return  # guard has died, and the move must still be finished


def main(action: str, run_path: str, *numbers: str) -> None:
    import pynvml

    record = parked_file(Path(run_path))
    try:
        if action == "park":
            guard_pid, ram_room_bytes, *pids = map(int, numbers)
            _park(record, guard_pid, ram_room_bytes, set(pids))
        else:
            _restore(record)
    except pynvml.NVMLError as error:
        _report(f"the NVIDIA driver does not answer: {error}")
        sys.exit(1)
    except (GuardError, OSError) as error:
        _report(str(error))
        sys.exit(getattr(error, "exit_code", 1))
