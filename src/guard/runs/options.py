"""Every setting of a run, with its parser and help. Each is a flag and a key of guard.toml."""

import signal
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from guard.core.units import MIB, parse_duration, parse_percent, parse_size, parse_temperature
from guard.runs.addresses import parse_remote

Section = Literal[
    "Everyday options",
    "More limits",
    "Stopping",
    "Checkpoints",
    "Resuming",
    "Telling others",
    "The record",
]


Share = int | float | None  # bytes as an int, or a fraction of the whole as a float
AutoLimit = float | Literal["auto"] | None
Keep = int | Literal["auto", "all", "none"]
HOOK_EVENTS = (
    *("started", "paused", "parked", "resumed", "holding", "released"),
    *("checkpoint", "warning", "stopping", "ended"),
    *("completed", "failed", "stopped", "interrupted", "lost", "all"),
)


class Option(Struct, frozen=True):
    """How one setting is written, parsed and explained."""

    metavar: str | None  # None for a switch
    section: Section
    help: str
    parse: Callable[[str], Any] = str
    default: str | None = None
    many: bool = False
    path: bool = False  # in a settings file, relative to that file
    secret: bool = False  # so that no record or suggested command has it
    name: str = ""  # of its flag and its key: max-ram
    field: str = ""  # of Options: max_ram


def _limit(parse: Callable[[str], Any], *, auto: bool = False) -> Callable[[str], Any]:
    def parse_limit(text: str) -> Any:
        word = text.strip().lower()
        if word in ("none", "off"):
            return None
        if auto and word == "auto":
            return word
        if not (value := parse(text)):
            raise ValueError("0 is no limit to run under; to turn it off, write none")
        return value

    return parse_limit


def _share(text: str) -> int | float:
    return parse_percent(text) if text.strip().endswith("%") else parse_size(text)


def _log_size(text: str) -> int:
    if (size := parse_size(text)) < MIB:
        raise ValueError(f"{text!r} is less than the least, 1M")
    return size


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


def _versions(text: str) -> int | str:
    word = text.strip().lower()
    if word not in ("auto", "all", "none") and not (word.isdecimal() and int(word)):
        raise ValueError(f"{text!r} is not a number of versions above 0, all or none")
    return int(word) if word.isdecimal() else word


def _words(text: str) -> list[str]:
    import shlex

    return shlex.split(text)


def _hook(text: str) -> tuple[str, str]:
    event, _, command = (part.strip() for part in text.partition("="))
    if event.lower() not in HOOK_EVENTS or not command:
        raise ValueError(f"write EVENT=COMMAND, where EVENT is one of {', '.join(HOOK_EVENTS)}")
    return event.lower(), command


def _notify_url(text: str) -> str:
    """The URL, or "" for none. It is a secret, so the error does not quote it."""
    if text.strip().lower() in ("none", "off"):
        return ""
    scheme, separator, _ = text.strip().partition("://")
    if not (separator and scheme.isalnum()):
        raise ValueError("write one of apprise's URLs, such as ntfy://TOPIC, or none")
    return text.strip()


def _wandb_project(text: str) -> str:
    if len(parts := text.strip().split("/")) != 2 or not all(parts):
        raise ValueError(f"{text!r} is not written as ENTITY/PROJECT")
    return text.strip()


def _signal_name(text: str) -> str:
    name = text.strip().upper().removeprefix("SIG")
    for known in signal.Signals:
        if name in (known.name[3:], str(known.value)):
            if known.name[3:] in ("STOP", "TSTP", "TTIN", "TTOU", "CONT"):
                raise ValueError(f"{known.name} cannot ask a process to end; try TERM or INT")
            return known.name[3:]
    raise ValueError(f"{text!r} is not a signal; write one like TERM, INT or USR1")


def parse_switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError(f"{text!r} is neither true nor false")
    return word in ("true", "yes", "on")


def _option(*arguments: Any, **keywords: Any) -> Any:
    """An `Option`, typed as Any so that its field can be annotated with the parsed type."""
    return Option(*arguments, **keywords)


def _switch(section: Section, help: str) -> Any:
    return Option(None, section, help, parse_switch, "false")


_SHARE = _limit(_share)
_DURATION = _limit(parse_duration)
_HEAT = _limit(parse_temperature, auto=True)


class Options:
    """A field for each setting. To add a setting, add a field: its flag and its key follow.

    On the class, each field is the Option that describes it. On a Settings, it is the parsed value.
    """

    # fmt: off
    name: str | None = _option("NAME", "Everyday options", "Name the run.")
    max_ram: Share = _option("SIZE", "Everyday options",
        "Stop when the run's processes hold this much RAM: 12G, or 80%.", _SHARE)
    max_vram: Share = _option("SIZE", "Everyday options",
        "Stop when the run holds this much of any one card's memory.", _SHARE)
    gpu_pause_temp: AutoLimit = _option("°C", "Everyday options",
        "Keep each card from getting hotter; auto follows the card's own limit.", _HEAT, "82")
    timeout: float | None = _option("TIME", "Everyday options",
        "Stop after this long, pauses aside: 90m, 1h30m.", _DURATION)
    python: str | None = _option("PATH", "Everyday options",
        "The interpreter for a .py script.  [default: the active environment's]", path=True)
    gpu_resume_temp: AutoLimit = _option("°C", "More limits",
        "Use only long pauses, and end them here.  [default: 7 under the pause]", _HEAT)
    no_gpu_hold: bool = _switch("More limits", "Cool a card with long pauses, never short ones.")
    gpu_abort_temp: AutoLimit = _option("°C", "More limits",
        "Stop, with at most 10 s of grace.", _HEAT, "87")
    cpu_pause_temp: float | None = _option("°C", "More limits",
        "Pause while the CPU or the board is this hot.", _limit(parse_temperature))
    max_system_ram: Share = _option("SIZE", "More limits",
        "Pause when the machine uses this much.  [default: 90%, or all but 8G]", _SHARE)
    min_disk: Share = _option("SIZE", "More limits",
        "Pause when a disk that the run writes to has less free.", _SHARE, "256M")
    stall_timeout: float | None = _option("TIME", "More limits",
        "Stop after this long with no output, metric or checkpoint.", _DURATION)
    max_pause: AutoLimit = _option("TIME", "More limits",
        "Stop when a limit has paused it this long; auto is 8m with several ranks.",
        _limit(parse_duration, auto=True), "auto")
    wait: bool = _switch("More limits", "If the machine is at a limit, wait instead of refusing.")
    no_cgroup: bool = _switch("More limits", "Do without the kernel's backstop.")
    stop_signal: str = _option(
        "NAME", "Stopping", "What asks a trainer to end.", _signal_name, "TERM")
    grace: float = _option("TIME", "Stopping",
        "How long it then has, or longer while a save grows.", parse_duration, "60s")
    stop_on_nan: bool = _switch("Stopping", "Stop when a loss or saved weights turn NaN.")
    keep: Keep = _option("N|all|none", "Checkpoints",
        "Keep the newest versions in the store for good; auto holds only a safety copy.",
        _versions, "auto")
    watch: list[str] = _option(
        "DIR", "Checkpoints", "Also look for checkpoints here.", many=True, path=True)
    watch_only: bool = _switch("Checkpoints", "Look only in --watch folders and the run's output/.")
    ignore: list[str] = _option(
        "GLOB", "Checkpoints", "These files are not checkpoints.", many=True)
    pattern: list[str] = _option(
        "GLOB", "Checkpoints", "These files are checkpoints too.", many=True)
    group: list[str] = _option(
        "GLOB", "Checkpoints", "These sibling files are one checkpoint.", many=True)
    restart: int = _option("N", "Resuming",
        "Resume by itself, up to N times, after a crash or a limit.", _count, "0")
    snapshot_every: float | None = _option("TIME", "Resuming",
        "Save a snapshot this often, unless the script saves its own state.", _DURATION, "30m")
    exact: bool = _switch("Resuming", "Refuse to resume where it would not be exact.")
    no_agent: bool = _switch("Resuming", "Load nothing into Python: no snapshots, steps or stacks.")
    resume_args: list[str] | None = _option("ARGS", "Resuming",
        "Added when there is a checkpoint: '--resume {checkpoint}'.", _words)
    self_resuming: bool = _switch("Resuming", "The script finds its own checkpoint.")
    output_args: list[str] | None = _option("ARGS", "Resuming",
        "Added to keep a branch's output apart: '--out {output_dir}'.", _words)
    remote: str | None = _option(
        "REMOTE", "Resuming", "Where to fetch a run that is not here.", parse_remote)
    on: list[tuple[str, str]] = _option("EVENT=COMMAND", "Telling others",
        "Run a command with the event as JSON on stdin: paused, failed, ended, all…",
        _hook, many=True, secret=True)
    notify: list[str] = _option("URL", "Telling others",
        "Send a message when the run or its sweep ends, or needs you: ntfy://TOPIC, slack://…",
        _notify_url, many=True, secret=True)
    push: str | None = _option(
        "REMOTE", "Telling others", "Mirror the record and checkpoints as they appear.",
        parse_remote)
    wandb: str | None = _option("ENTITY/PROJECT", "Telling others",
        "Log config, metrics and readings to Weights & Biases.", _wandb_project)
    config: list[str] = _option("FILE", "The record",
        "Record a config file that the command does not name.", many=True, path=True)
    input: list[str] = _option(
        "PATH", "The record", "Record the hash of a dataset.", many=True, path=True)
    max_log: int | None = _option("SIZE", "The record",
        "Keep at most this much of the newest output.", _limit(_log_size), "256M")
    _runs_dir: str | None = _option("DIR", "The record",
        "Where runs are kept.  [default: the nearest guard-runs]", path=True)
    quiet: bool = _switch("The record", "Say nothing but warnings and what a limit did.")
    # fmt: on


OPTIONS: dict[str, Option] = {
    (name := field.strip("_").replace("_", "-")): replace(option, name=name, field=field)
    for field, option in vars(Options).items()
    if isinstance(option, Option)
}
