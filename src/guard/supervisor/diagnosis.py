"""Why a script failed, from its return code and the errors at the end of its output."""

import re
import signal

from msgspec import Struct

from guard.core.text import without_escapes
from guard.core.units import MIB, format_size
from guard.runs.records import Reason

# torchrun's --tee prefix, then the one that torch gives each line of a rank's uncaught exception.
_PREFIX = re.compile(r"(\[default\d+\]:)?(\[rank\d+\]:(?: |$))?")
_FRAME = re.compile(r'\s+File ".*", line \d+')
_AFTER_FRAMES = re.compile(r"(?:[\w<>]+\.)+\w+(?:: .*|:)?|[A-Z]\w*(?:: .*|:)?")
_NOT_FATAL = re.compile(r"Exception ignored |Exception in thread ")
# What is printed with or after a fatal error. An indented progress bar is not: training went on.
_EPILOGUE = re.compile(
    r"\s(?! *\d+%\|)|wandb: |frame #|(?:\[rank\d+\]:)?\[?[IWE]\d{3,4} |.*Warning: "
)
_LAUNCHER = re.compile(r"[\w.]*\b(?:ChildFailedError|CalledProcessError|ProcessExitedException)\b")
_PEER_GONE = re.compile(r"Connection (?:closed|reset) by peer|remote process exited|Broken pipe")

# How many lines may follow an error that was fatal. A message can run to ten; and until a launcher
# notices a death, the other ranks go on printing.
_LINES_AFTER = 12
_LINES_BEFORE_LAUNCHER = 100
_MAX_LINE = 2000

_GPU_MEMORY = re.compile(
    r"(?:CUDA|HIP)(?: error:)? out of memory|(?:torch|cupy)[\w.]*\.OutOfMemoryError"
    r"|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY|Cuda failure.*out of memory"
    r"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor"  # JAX, TensorFlow
)
_SHM_REFUSED = re.compile(
    r"(?:allocate shared memory\(shm\) for|write to) file </torch_\w+>: No space left"
    r"|Error while creating shared memory segment /dev/shm/nccl"
)
_GPU_GONE = re.compile(r"GPU is lost|fallen off the bus")
_WORKER_BUS_ERROR = re.compile(r"bus error encountered in worker|killed by signal: Bus error")
_WORKER_KILLED = re.compile(r"is killed by signal: Killed|terminated with code -9\b")
_SHELL_SAW_KILL = re.compile(r"(?:: line \d+: +\d+ |^)Killed(?:  |$)")

# Dead processes have freed their shared memory, so all that can be seen is that /dev/shm is small.
# Docker's is 64 MiB.
_SMALL_SHM_BYTES = 256 * MIB
_MAX_QUOTE = 300

_CRASH = "Native code crashed; PYTHONFAULTHANDLER=1 shows the Python line that called it."
_SIGNAL_ADVICE: dict[int, str] = {
    signal.SIGKILL: "Nothing shows that memory ran out; another process may have sent it.",
    signal.SIGBUS: "A mapped file was cut short or unreachable, or /dev/shm was full.",
    signal.SIGILL: "A library may be built for a newer processor than this one.",
    signal.SIGSEGV: _CRASH,
    signal.SIGABRT: _CRASH,
    signal.SIGFPE: _CRASH,
}
_ERROR_ADVICE = {
    r"^MemoryError|DefaultCPUAllocator: |_ArrayMemoryError": (
        "It asked for more RAM than it could have; lower the batch size or load less at once."
    ),
    r"No space left on device|Disk quota exceeded": "Free some disk space, or write elsewhere.",
    r"Too many open files": "Raise the limit with `ulimit -n`, or use fewer loader workers.",
    r"^ModuleNotFoundError": "Install it, or choose another environment with --python.",
    r"device-side assert|illegal memory access": "CUDA_LAUNCH_BLOCKING=1 shows the line at fault.",
}
_ERROR_LINE = re.compile(r"[\w.]*(?:Error|Exception): .*|\s+what\(\): .*")  # rich's boxes, and C++


class _PrintedError(Struct):
    """An exception, as a traceback shows it."""

    line: str  # as in `ValueError: bad shape`
    position: int  # among the lines that are not an epilogue
    rank: str
    context: list[str] = []  # its causes, and the rest of its message

    @property
    def text(self) -> str:
        return "\n".join([self.line, *self.context])


class _RankOutput(Struct):
    """Finds tracebacks in one rank's output, a line at a time."""

    in_frames: bool = False
    fatal: bool = True
    last: _PrintedError | None = None
    cause: _PrintedError | None = None
    lines_since: int = 0

    def feed(self, line: str, position: int, rank: str) -> _PrintedError | None:
        self.lines_since += 1
        if _FRAME.match(line):
            self.in_frames = True
        elif _NOT_FATAL.search(line):
            self.fatal = False
        elif line.startswith("The above exception was the direct cause"):
            self.cause = self.last
        elif _ERROR_LINE.fullmatch(line) or (self.in_frames and _AFTER_FRAMES.fullmatch(line)):
            return self._close(_PrintedError(line.strip(), position, rank))
        elif not line[0].isspace():
            self.in_frames &= not line.startswith(("---", "==="))  # torchrun's quoted tracebacks
            if self.last and self.lines_since <= 4:
                self.last.context.append(line)
        return None

    def _close(self, error: _PrintedError) -> _PrintedError | None:
        error.context = [self.cause.text] if self.cause else []
        fatal = self.fatal
        self.in_frames, self.fatal, self.cause, self.lines_since = False, True, None, 0
        self.last = error if fatal else None
        return self.last


class _OutputTail:
    """The end of a script's output, without escape codes, and the errors in it."""

    def __init__(self, output: str) -> None:
        lines = (line[:_MAX_LINE].rstrip() for line in without_escapes(output).splitlines())
        self.text = "\n".join(filter(None, lines))
        self.last_line = ""
        self._errors: list[_PrintedError] = []
        self._length = 0
        streams: dict[str, _RankOutput] = {}
        for prefixed in self.text.splitlines():
            prefix = _PREFIX.match(prefixed)
            assert prefix  # all of it is optional
            if not (line := prefixed[prefix.end() :]):
                continue
            stream = streams.setdefault(prefix[0].rstrip(), _RankOutput())
            if error := stream.feed(line, self._length, prefix[2] or ""):
                self._errors.append(error)
            if not _EPILOGUE.match(line):
                self._length += 1
                self.last_line = line

    def fatal_error(self) -> _PrintedError | None:
        """The script's own error, seen through any launcher's, and not one that it survived."""
        own = [error for error in self._errors if not _LAUNCHER.match(error.line)]
        if by_rank := {error.rank: error for error in own if error.rank}:
            # One rank's death breaks the others' connections, and they may be heard first.
            return min(by_rank.values(), key=lambda error: bool(_PEER_GONE.search(error.text)))
        launcher = self._launcher_error()
        end = (
            launcher.position - _LINES_BEFORE_LAUNCHER if launcher else self._length - _LINES_AFTER
        )
        if own and own[-1].position >= end:
            return own[-1]
        return launcher if launcher and "ChildFailedError" not in launcher.line else None

    def worker_signal(self) -> int | None:
        """The signal that, by its launcher's report, killed the first worker to fail."""
        if not (launcher := self._launcher_error()):
            return None
        root_cause = self.text.rpartition("Root Cause (first observed failure)")[2]
        if "ChildFailedError" in launcher.line:
            code = re.search(r"exitcode\s*: (-?\d{1,3})", root_cause)
            return -int(code[1]) if code and int(code[1]) < 0 else None
        name = re.search(r"(?:died with <Signals\.|terminated with signal )(\w+)", launcher.line)
        return signal.Signals.__members__.get(name[1]) if name else None

    def _launcher_error(self) -> _PrintedError | None:
        """The innermost of the launchers' errors that end the output."""
        found = None
        for error in reversed(self._errors):
            if not _LAUNCHER.match(error.line):
                break
            # torchrun follows its error with a report on every rank.
            if "ChildFailedError" in error.line or error.position >= self._length - _LINES_AFTER:
                found = error
        return found


def diagnose(
    returncode: int,
    output_tail: str,
    *,
    oom_killed: bool,
    shm_free_bytes: int | None,
    gpu_lost: bool,
) -> Reason:
    """The reason for a failure, with advice. `returncode` is negative for a signal."""
    if oom_killed:
        return Reason(
            "kernel_oom",
            "memory ran out, and the kernel killed a process of the run",
            "Lower the batch size or the number of loader workers; --max-ram stops a run while it "
            "can still save.",
        )
    tail = _OutputTail(output_tail)
    number = _own_signal(returncode) or tail.worker_signal()
    # An error can lead to SIGABRT, but it explains no other signal.
    output_explains_it = number in (None, signal.SIGABRT)
    error = tail.fatal_error() if output_explains_it else None
    last_line = tail.last_line if output_explains_it else ""
    error_text = error.text if error else last_line
    if gpu_lost or _GPU_GONE.search(error_text):
        return Reason(
            "gpu_lost",
            "the driver lost contact with a GPU",
            "Look for Xid errors in `dmesg`, and check the card's power and cooling; it usually "
            "needs a reboot.",
        )
    return (
        _gpu_memory(error_text)
        or _shared_memory(tail, error_text, number, shm_free_bytes)
        or (_signalled(returncode, number) if number else _exited(returncode, error))
    )


def suggests_kill(returncode: int, output_tail: str) -> bool:
    """Whether the child or one of its workers died of SIGKILL, as the OOM killer's victims do."""
    tail = _OutputTail(output_tail)
    error = tail.fatal_error()
    return bool(
        signal.SIGKILL in (_own_signal(returncode), tail.worker_signal())
        or _WORKER_KILLED.search(error.text if error else tail.last_line)
        or (error and "exited unexpectedly" in error.line and "by signal" not in error.text)
        or _SHELL_SAW_KILL.search(tail.last_line)
    )


def lost_a_peer(output_tail: str) -> bool:
    """Whether the ranks failed only because they lost their connection to another."""
    tail = _OutputTail(output_tail)
    error = tail.fatal_error() if tail.worker_signal() in (None, signal.SIGABRT) else None
    return error is not None and _PEER_GONE.search(error.text) is not None


def _own_signal(returncode: int) -> int | None:
    if returncode < 0:
        return -returncode
    return returncode - 128 if 128 < returncode <= 128 + signal.SIGSYS else None


def _gpu_memory(error_text: str) -> Reason | None:
    if not _GPU_MEMORY.search(error_text):
        return None
    wanted = re.search(r"Tried to allocate ([\d.]{1,20} \w{1,5})", error_text)
    return Reason(
        "cuda_oom",
        "the GPU ran out of memory" + (f" when asked for {wanted[1]} more" if wanted else ""),
        "Lower the batch size or accumulate gradients, and check that no other job is on the card.",
    )


def _shared_memory(
    tail: _OutputTail, error_text: str, number: int | None, free_bytes: int | None
) -> Reason | None:
    # A worker reports the cause itself, and the trainer then only that the worker is missing.
    evidence = tail.text if "DataLoader" in error_text else error_text
    small = free_bytes is not None and free_bytes < _SMALL_SHM_BYTES
    if _SHM_REFUSED.search(evidence):
        message = "/dev/shm ran out of room"
    elif _WORKER_BUS_ERROR.search(evidence):
        message = "a loader worker died of a bus error, the sign of a full /dev/shm"
    elif number == signal.SIGBUS and small:
        message = "it died of a bus error, the sign of a full /dev/shm"
    else:
        return None
    return Reason(
        "shm_full",
        message + ("" if free_bytes is None else f" ({format_size(free_bytes)} free now)"),
        "Enlarge /dev/shm (in Docker, --shm-size), or use fewer loader workers or smaller batches.",
    )


def _signalled(returncode: int, number: int) -> Reason:
    name = next((s.name for s in signal.Signals if s == number), f"signal {number}")
    if returncode < 0:
        message = f"killed by {name}"
    elif _own_signal(returncode):
        message = f"exited with status {returncode}, which stands for {name}"
    else:
        message = f"a worker was killed by {name}"
    return Reason("signal", message, _SIGNAL_ADVICE.get(number))


def _exited(returncode: int, error: _PrintedError | None) -> Reason:
    message = f"exited with status {returncode}"
    if error is None:
        return Reason("exit", message)
    quote = error.line
    if len(quote) > _MAX_QUOTE:
        quote = quote[: _MAX_QUOTE - 1] + "…"
    advice = (text for pattern, text in _ERROR_ADVICE.items() if re.search(pattern, error.line))
    return Reason("exit", f"{message}: {quote}", next(advice, None))
