"""Moving a process's VRAM to its RAM and back, with the driver's checkpoint calls.

A process of its own, since the calls take seconds and can hang. It finishes a move even if guard
dies, and the run's `.parked` file says what is parked to whoever comes next. It prints "ready" when
the target has to be running, for a stopped one blocks the driver, and on failure the reason.
"""

import ctypes
import fcntl
import os
import sys
import time
from pathlib import Path

from msgspec import Struct

from guard.core import jsonio, procfs
from guard.core.errors import GuardError
from guard.core.units import format_size

LONGEST_MOVE_S = 600.0  # 9.4 GB took 5.5 s
NO_ROOM = 3  # its exit status when a restore was not tried, and so may be tried again

_LOCKED, _CHECKPOINTED, _FAILED = 1, 2, 3  # CUprocessState
_LOCK_TIMEOUT_MS = 60_000
_SETTLE_S = 0.5


class Parked(Struct):
    pid: int
    start_ticks: int
    vram_bytes: dict[str, int]  # by the card's UUID


class _NoRoom(GuardError):
    exit_code = NO_ROOM


def parked_file(run_path: Path) -> Path:
    return run_path / ".parked"


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-P", "-m", "guard.supervisor.mover", *map(str, arguments)]


class _Driver:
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
        """Each takes a pid and 64 bytes. Returns the first word of those, as the call left it."""
        arguments = (ctypes.c_uint32 * 16)(first_word)
        if error := getattr(self._cuda, f"cuCheckpointProcess{name}")(self._pid, arguments):
            raise GuardError(f"the driver's {name} call failed with CUDA error {error}")
        return int(arguments[0])


def _park(record: Path, guard_pid: int, ram_room_bytes: int, pids: set[int]) -> None:
    parked = _survey(pids)
    if (need_bytes := sum(parked.vram_bytes.values())) > ram_room_bytes:
        room = format_size(max(0, ram_room_bytes))
        raise GuardError(f"it holds {format_size(need_bytes)} of VRAM, and RAM has room for {room}")
    driver = _Driver(parked.pid)
    with record.open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(jsonio.encode(parked))
        file.flush()
        try:
            if os.getppid() != guard_pid:  # the keeper may have looked for the file already
                raise GuardError("guard has died")
            _say("ready")
            driver.call("Lock", _LOCK_TIMEOUT_MS)
        except GuardError:
            record.unlink()
            raise
        try:
            driver.call("Checkpoint")
        except GuardError as error:
            driver.call("Unlock")
            record.unlink()
            raise GuardError(f"{error}; managed memory cannot be parked") from None


def _restore(record: Path) -> None:
    with record.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # waits for a move that is under way
        if not record.exists():
            return
        parked = jsonio.decode(file.read(), Parked)
        if procfs.running(parked.pid, parked.start_ticks):
            driver = _Driver(parked.pid)
            _insist_on_room(parked)
            _say("ready")
            state = driver.call("GetState")
            if state == _FAILED:
                raise GuardError("the driver has given up on the process")
            if state == _CHECKPOINTED:
                _insist_on_room(parked, settle=False)
                driver.call("Restore")
            if state in (_CHECKPOINTED, _LOCKED):
                driver.call("Unlock")
        record.unlink()


def _survey(pids: set[int]) -> Parked:
    import pynvml

    held: dict[int, dict[str, int]] = {}
    for uuid, card in _cards().items():
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card):
            if process.pid in pids and process.usedGpuMemory:
                held.setdefault(process.pid, {})[uuid] = process.usedGpuMemory
    if len(held) > 1:
        raise GuardError(f"{len(held)} of its processes use a GPU, and only one can be parked")
    for pid, vram_bytes in held.items():
        if stat := procfs.stat(pid):
            return Parked(pid, stat.start_ticks, vram_bytes)
    raise GuardError("none of its processes is seen to hold VRAM on an NVIDIA card")


def _insist_on_room(parked: Parked, *, settle: bool = True) -> None:
    """A Restore that fails for lack of VRAM cannot be tried again: the job hangs for good.

    So the room must be there, and not be shrinking, as it is under a job that has just begun.
    """
    import pynvml

    cards = _cards()

    def free_bytes() -> dict[str, int]:
        return {u: pynvml.nvmlDeviceGetMemoryInfo(cards[u]).free for u in parked.vram_bytes}

    before = free_bytes()
    time.sleep(_SETTLE_S * settle)
    for uuid, free in free_bytes().items():
        if free < (need := parked.vram_bytes[uuid]):
            raise _NoRoom(f"it needs {format_size(need)} of VRAM, and {format_size(free)} is free")
        if free < before[uuid]:
            raise _NoRoom("another program is taking the VRAM that it needs")


def _cards() -> dict[str, object]:
    import pynvml

    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return {pynvml.nvmlDeviceGetUUID(handle): handle for handle in handles}


def _say(line: str) -> None:
    try:
        os.write(1, f"{line}\n".encode(errors="replace"))
    except BrokenPipeError:
        return  # guard has died, and the move must still be finished


def main() -> None:
    import pynvml

    action, run_path, *numbers = sys.argv[1:]
    record = parked_file(Path(run_path))
    try:
        if action == "park":
            guard_pid, ram_room_bytes, *pids = map(int, numbers)
            _park(record, guard_pid, ram_room_bytes, set(pids))
        else:
            _restore(record)
    except pynvml.NVMLError as error:  # raised only before a move, so nothing is lost
        _say(f"the NVIDIA driver does not answer: {error}")
        sys.exit(NO_ROOM)
    except (GuardError, OSError, ValueError) as error:
        _say(str(error))
        sys.exit(getattr(error, "exit_code", 1))


if __name__ == "__main__":
    main()
