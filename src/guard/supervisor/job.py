"""`Job`: a command with its settings, and the arguments and environment that its child gets."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from msgspec import Struct

from guard.core.errors import StartError, UsageError
from guard.process import sd_notify
from guard.provenance.interpreter import choose_python
from guard.provenance.redaction import redact_text
from guard.runs.options import OPTIONS
from guard.runs.records import Checkpoint, Parent, Process, Search
from guard.runs.run import RunFolder
from guard.runs.settings import Settings

_PLACEHOLDER = r"(?<!\$)\{(output_dir|run_id|checkpoint)\}"  # ${...} is Hydra's
_TAKES_A_CHECKPOINT = (
    r"(?i)-r|-(?=[\w.-]*\Z)"
    r".*(resum|ckpt|checkpoint|load|restor|init|from|weight|model|contin|snap).*"
)


MARK_VARIABLE = "GUARD_MARK"  # how an attempt's processes are found if the keeper dies with guard


def wandb_mode(environment: Mapping[str, str]) -> Literal["online", "offline", "disabled"]:
    """The W&B mode that WANDB_MODE asks for."""
    mode = environment.get("WANDB_MODE", "").strip().lower()
    if mode in ("offline", "dryrun"):
        return "offline"
    return "disabled" if mode == "disabled" else "online"


def wandb_variables(
    target: str | None, run_id: str, name: str, environment: Mapping[str, str]
) -> dict[str, str]:
    """The variables that make a script's own `wandb.init` join the W&B run that guard logs to.

    WANDB_RESUME is left out: with the last attempt's config loaded, setting a new value would
    raise.
    """
    has_own_run = environment.get("WANDB_RUN_ID") or environment.get("WANDB_SWEEP_ID")
    if not target or has_own_run or wandb_mode(environment) != "online":
        return {}
    entity, project = target.split("/")
    return {
        "WANDB_ENTITY": entity,
        "WANDB_PROJECT": project,
        "WANDB_RUN_ID": run_id,
        "WANDB_NAME": environment.get("WANDB_NAME") or name,
        "WANDB_LAUNCH": "true",  # so that the first three win over init's arguments
        "WANDB_MODE": "shared",  # or the two writers would overwrite each other's rows
        "WANDB_X_UPDATE_FINISH_STATE": "false",  # guard knows when and how the run ends
    }


class NodeInfo(Struct, frozen=True):
    """Which node of a multi-node run this supervisor is."""

    number: int
    count: int
    min_count: int  # the fewest nodes that an elastic job can run on
    world_size: int | None  # if it is known before the ranks start
    attempt: int | None = None  # node 0's, which any other node joins


class Attachment(Struct, frozen=True):
    """A process that is already going, to supervise in place of a child."""

    process: Process
    environment: dict[str, str]  # that it started with
    python: str | None


class Job(Struct, kw_only=True):
    """Everything that one attempt is started from."""

    command: list[str]  # as the user typed it
    runs_as: list[str] | None = None  # what to start in its place, if that differs
    settings: Settings
    environment: Mapping[str, str]
    run_id: str | None = None  # the user's choice, where guard would make one up
    is_id_from_slurm: bool = False  # guard made `run_id` up, to keep across a job's requeues
    run: RunFolder | None = None  # an ended or a queued run, to add an attempt to
    checkpoint: Path | None = None  # to start from; if relative, to the run's folder
    resumed_from: int | None = None  # its number, if it is the run's own
    snapshot: Checkpoint | None = None  # the run's, to start from in place of a checkpoint
    agent_loads_checkpoint: bool = False  # or else the script is told of `checkpoint`
    added_arguments: list[str] = []  # those in `command` that `guard resume` was given
    changed_inputs: dict[str, str | None] = {}  # as in `Attempt`
    lost_checkpoints: list[Checkpoint] = []  # changed or gone since the snapshot, and not put back
    replaced_arguments: dict[str, str] = {}  # by each word that names a saved config: the original
    hash_seed: int | None = None  # that of the run which this one repeats or branches from
    pin: Path | None = None  # the folder of its pinned code
    is_queued: bool = False  # the queue started it
    shares_gpu: bool = False
    parent: Parent | None = None
    node_info: NodeInfo | None = None
    attachment: Attachment | None = None  # `environment` is then only for hooks and workers
    warnings: list[str] = []  # to print and record once it has started

    @property
    def cwd(self) -> Path:
        return self.settings.cwd

    @property
    def joins(self) -> bool:
        """Whether `run` is live, and this is one of its nodes other than node 0."""
        return self.node_info is not None and self.node_info.number > 0

    @property
    def hooks(self) -> list[tuple[str, str]]:
        """The --on hooks. Only node 0 runs them, or each would run once for each node."""
        return [] if self.joins else list(self.settings.on)

    @property
    def notify_urls(self) -> list[str]:
        return [] if self.joins else self.settings.notify_urls

    @property
    def name(self) -> str:
        scripts = (word for word in self.command if re.fullmatch(r"[^-\s]\S*\.(py|sh)", word))
        return str(self.settings.name or Path(next(scripts, self.command[0])).stem)

    @property
    def search(self) -> Search:
        settings = self.settings
        return Search(
            watch=settings.absolute(settings.watch),
            watch_only=settings.watch_only,
            ignore=settings.ignore,
            pattern=settings.pattern,
            group=settings.group,
        )

    def says_how_to_resume(self, typed_command: list[str]) -> bool:
        """Whether the user has said how the script resumes, so that the agent is not to."""
        is_given = bool(self.settings.resume_args) or self.settings.self_resuming
        return is_given or mentions(typed_command, "checkpoint")

    def wants_snapshots(self, typed_command: list[str]) -> bool:
        """Whether they are taken unasked."""
        has_agent = not (self.settings.no_agent or self.node_info)
        return has_agent and not self.says_how_to_resume(typed_command)

    def source_of(self, path: str) -> str:
        """The file that its Pythons read for `path`: the pinned copy, if there is one."""
        if self.pin is None:
            return path

        from guard.agent.pinned import source_of

        return source_of(self.pin, path)

    def python(self) -> str | None:
        """The interpreter, if the command is a Python script. Raises StartError."""
        if not self.command[0].lower().endswith(".py"):
            return None
        script = self.source_of(str(self.cwd / self.command[0]))
        if not os.path.isfile(script):
            raise StartError(f"{self.command[0]}: no such script", 127)
        if not os.access(script, os.R_OK):
            raise StartError(f"{self.command[0]}: permission denied", 126)
        return choose_python(self.settings.python, self.cwd)

    def executable(self) -> str:
        """The program of any other command, found as a shell would find it. Raises StartError."""
        name = (self.runs_as or self.command)[0]
        folders = [""] if "/" in name else os.get_exec_path(self.environment)
        paths = [path for f in folders if os.path.isfile(path := self.cwd / f / name)]
        if runnable := [path for path in paths if os.access(path, os.X_OK)]:
            return str(runnable[0])
        if paths:
            raise StartError(f"{name}: permission denied; make it executable with chmod +x", 126)
        if name and os.path.isdir(self.cwd / name):
            if self.settings.watch_only:
                raise UsageError(f"--watch-only takes no folder; write --watch {name} --watch-only")
            raise StartError(f"{name} is a folder, not a script or a command", 126)
        beside = f"; did you mean ./{name}?" if os.path.isfile(self.cwd / name) else ""
        raise StartError(f"{name}: command not found{beside}", 127)

    def check_runnable(self) -> None:
        """Raises StartError if the script or the command is missing, or may not be run."""
        if self.python() is None:
            self.executable()

    def arguments(self, run: RunFolder) -> list[str]:
        """The command, with placeholders such as {output_dir} filled in."""
        values = {
            "output_dir": str(run.output_dir),
            "run_id": run.id,
            "checkpoint": str(run.path / self.checkpoint) if self.checkpoint else "",
        }
        command = self.runs_as or self.command
        words = command if self.checkpoint else _without_checkpoint(command)
        return [
            re.sub(_PLACEHOLDER, lambda match: values[match[1]], word) if "{" in word else word
            for word in words
        ]

    def child_environment(self, run: RunFolder, attempt: int, mark: str) -> dict[str, str]:
        withheld = (*sd_notify.VARIABLES, "GUARD_CHECKPOINT")
        environment = {k: v for k, v in self.environment.items() if k not in withheld}
        if not os.isatty(1):
            # Python holds back 8 KiB of piped output, which would look like a stall.
            environment.setdefault("PYTHONUNBUFFERED", "1")
        if self.checkpoint:
            environment["GUARD_CHECKPOINT"] = str(run.path / self.checkpoint)
        environment |= wandb_variables(self.settings.wandb, run.id, self.name, environment)
        return environment | {
            "GUARD_RUN_ID": run.id,
            "GUARD_RUN_DIR": str(run.path),
            "GUARD_OUTPUT_DIR": str(run.output_dir),
            "GUARD_METRICS_FILE": str(run.logged_metrics_file(attempt)),
            "GUARD_STOP_SIGNAL": self.settings.stop_signal,
            MARK_VARIABLE: mark,
        }


def recorded_options(settings: Settings) -> dict[str, object]:
    """The options as given, except what may hold secrets: hooks, URLs, the script's arguments."""
    return {
        name: redact_text(str(raw), settings.value(name)) if name.endswith("-args") else raw
        for name, raw in settings.given.items()
        if not OPTIONS[name].secret
    }


def mentions(words: list[str], placeholder: str) -> bool:
    """Whether a word has the placeholder, named without its braces."""
    return any(placeholder in re.findall(_PLACEHOLDER, word) for word in words)


def _without_checkpoint(command: list[str]) -> list[str]:
    """The command without `--resume {checkpoint}`: few scripts take an empty path to mean none."""
    kept = command[:1]
    for word in command[1:]:
        if word == "{checkpoint}" and re.fullmatch(_TAKES_A_CHECKPOINT, kept[-1]):
            kept.pop()
        elif not ("={checkpoint}" in word and re.fullmatch(r"[-+\w.]+=\{checkpoint\}", word)):
            kept.append(word)
    return kept
