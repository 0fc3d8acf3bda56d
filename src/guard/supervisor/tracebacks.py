"""Finding, in the end of a script's output, the error that it died of."""

import re
import signal
from dataclasses import dataclass, field

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\))")
# torchrun's --tee prefix, then the one that torch gives each line of a rank's uncaught exception.
_PREFIX = re.compile(r"(\[default\d+\]:)?(\[rank\d+\]:(?: |$))?")
_FRAME = re.compile(r'\s+File ".*", line \d+')
_AFTER_FRAMES = re.compile(r"(?:[\w<>]+\.)+\w+(?:: .*|:)?|[A-Z]\w*(?:: .*|:)?")
_ANYWHERE = re.compile(r"[\w.]*(?:Error|Exception): .*|\s+what\(\): .*")  # rich's boxes, and C++
_NOT_FATAL = re.compile(r"Exception ignored |Exception in thread ")
# What is printed with or after a fatal error. An indented progress bar is not: it shows life.
_EPILOGUE = re.compile(
    r"\s(?! *\d+%\|)|wandb: |frame #|(?:\[rank\d+\]:)?\[?[IWE]\d{3,4} |.*Warning: "
)
_LAUNCHER = re.compile(r"[\w.]*\b(?:ChildFailedError|CalledProcessError|ProcessExitedException)\b")
PEER_GONE = re.compile(r"Connection (?:closed|reset) by peer|remote process exited|Broken pipe")

# How many lines may follow an error that was fatal. A message can run to ten; and until a launcher
# notices a death, the other ranks go on printing.
_LINES_AFTER = 12
_LINES_BEFORE_LAUNCHER = 100
_MAX_LINE = 2000


@dataclass
class Error:
    line: str  # as in `ValueError: bad shape`
    position: int  # among the lines that are not an epilogue
    rank: str
    context: list[str] = field(default_factory=list)  # its causes, and the rest of its message

    @property
    def text(self) -> str:
        return "\n".join([self.line, *self.context])


@dataclass
class _Stream:
    """What one rank has printed so far."""

    in_frames: bool = False
    fatal: bool = True
    last: Error | None = None
    cause: Error | None = None
    lines_since: int = 0

    def feed(self, line: str, position: int, rank: str) -> Error | None:
        self.lines_since += 1
        if _FRAME.match(line):
            self.in_frames = True
        elif _NOT_FATAL.search(line):
            self.fatal = False
        elif line.startswith("The above exception was the direct cause"):
            self.cause = self.last
        elif _ANYWHERE.fullmatch(line) or (self.in_frames and _AFTER_FRAMES.fullmatch(line)):
            return self._close(Error(line.strip(), position, rank))
        elif not line[0].isspace():
            self.in_frames &= not line.startswith(("---", "==="))  # torchrun's quoted tracebacks
            if self.last and self.lines_since <= 4:
                self.last.context.append(line)
        return None

    def _close(self, error: Error) -> Error | None:
        error.context = [self.cause.text] if self.cause else []
        fatal = self.fatal
        self.in_frames, self.fatal, self.cause, self.lines_since = False, True, None, 0
        self.last = error if fatal else None
        return self.last


class Tail:
    """The last of a script's output, as a terminal would have been sent it."""

    def __init__(self, output: str) -> None:
        lines = (line[:_MAX_LINE].rstrip() for line in _ESCAPE.sub("", output).splitlines())
        self.text = "\n".join(filter(None, lines))
        self.last_line = ""
        self._errors: list[Error] = []
        self._length = 0
        streams: dict[str, _Stream] = {}
        for prefixed in self.text.splitlines():
            prefix = _PREFIX.match(prefixed)
            assert prefix  # all of it is optional
            if not (line := prefixed[prefix.end() :]):
                continue
            stream = streams.setdefault(prefix[0].rstrip(), _Stream())
            if error := stream.feed(line, self._length, prefix[2] or ""):
                self._errors.append(error)
            if not _EPILOGUE.match(line):
                self._length += 1
                self.last_line = line

    def fatal_error(self) -> Error | None:
        """The script's own error, seen through any launcher's, and not one that it survived."""
        own = [error for error in self._errors if not _LAUNCHER.match(error.line)]
        if by_rank := {error.rank: error for error in own if error.rank}:
            # One rank's death breaks the others' connections, and they may be heard first.
            return min(by_rank.values(), key=lambda error: bool(PEER_GONE.search(error.text)))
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

    def _launcher_error(self) -> Error | None:
        """The innermost of the launchers' errors that end the output."""
        found = None
        for error in reversed(self._errors):
            if not _LAUNCHER.match(error.line):
                break
            # torchrun follows its error with a report on every rank.
            if "ChildFailedError" in error.line or error.position >= self._length - _LINES_AFTER:
                found = error
        return found
