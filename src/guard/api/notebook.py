"""`RunManifest`: the record of a run that guard did not start, as in a notebook."""

import dataclasses
import os
import signal
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace, TracebackType
from typing import Any, Self

from msgspec.structs import replace

from guard.api import context, script
from guard.api.artifacts import sha256_of
from guard.api.recording import Recording
from guard.core import jsonio
from guard.core.errors import UsageError
from guard.core.paths import real_path
from guard.core.units import format_size
from guard.provenance.redaction import redact_text
from guard.provenance.startup import MAX_CONFIG_BYTES, ConfigFile
from guard.runs.records import Reason, State
from guard.runs.run import RecordError, RunFolder
from guard.runs.writer import RunWriter

PathLike = str | os.PathLike[str]


class RunManifest:
    """Writes a run folder like that of `guard exec`, though it enforces no limits.

        with guard.RunManifest("probe").begin({"lr": 1e-3}) as run:
            run.record_metrics(step=1, loss=0.5)
            run.record_artifact_hash("model.pt")

    `inputs` are datasets to hash. Under `guard exec` it joins that run instead of making another,
    and on ranks other than 0 it writes nothing.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        runs_dir: PathLike | None = None,
        inputs: PathLike | Iterable[PathLike] = (),
    ) -> None:
        self._name, self._runs_dir = name, runs_dir
        self._inputs = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
        self._recording: Recording | None = None
        self._begun = self._ended = False

    @property
    def path(self) -> Path | None:
        """The run's folder, once there is one."""
        return self._recording.run.path if self._recording else context.supervised_run()

    def begin(self, config: object = None) -> Self:
        """Start the run, and record the code, the environment and `config`: a mapping, a dataclass,
        an argparse namespace or a file's path. A second call adds to the config."""
        if self._ended:
            raise UsageError("this run is finalized; make a new guard.RunManifest for the next")
        file = None if config is None else _config_file(config)
        if not self._begun and not context.supervised_run() and context.is_first_rank():
            given = self._runs_dir
            runs_dir = real_path(os.path.expanduser(given)) if given else context.runs_dir()
            inputs = [os.fspath(path) for path in self._inputs]
            self._recording = Recording(self._name, runs_dir, inputs, context.warn_once)
            context.recordings.append(self._recording)
        self._begun = True
        if file and (recording := self._active_recording()):
            recording.add_config(file)
        return self

    def record_metrics(
        self, values: Mapping[str, Any] | None = None, /, *, step: Any = None, **named: Any
    ) -> None:
        """As `guard.log`."""
        if recording := self._active_recording():
            recording.add_metrics(script.metric_fields(values, step, named))
        else:
            script.log(values, step=step, **named)

    def record_artifact_hash(self, path: PathLike, *, step: int | None = None) -> str:
        """Record a file or a folder as it is now, and return its SHA-256."""
        if recording := self._active_recording():
            return recording.add_artifact(Path(path), None if step is None else int(step))
        return sha256_of(Path(path))

    def finalize(self, out_dir: PathLike | None = None) -> Path | None:
        """End the run as completed, and return its folder.

        Checkpoints written under `out_dir` since `begin` are recorded, and a copy of the manifest
        is left there.
        """
        if not self._ended:
            self._end("completed", None, 0, [Path(out_dir)] if out_dir else [])
        if out_dir and self._recording:
            _copy_manifest(self._recording, Path(out_dir))
        return self.path

    def __enter__(self) -> Self:
        return self.begin()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._ended:
            self._end(*_outcome(error), [])

    def _active_recording(self) -> Recording | None:
        """The recording to write to. None under `guard exec`, on other ranks and in a fork."""
        if self._ended or not self._begun:
            raise UsageError("this run is finalized" if self._ended else "call begin() first")
        return self._recording if self._recording in context.recordings else None

    def _end(self, state: State, reason: Reason | None, code: int, folders: list[Path]) -> None:
        if recording := self._active_recording():
            recording.finish(state, reason, code, folders)
            context.recordings.remove(recording)
        self._ended = True


def _outcome(error: BaseException | None) -> tuple[State, Reason | None, int]:
    """The state, reason and return code of a run that ended with this exception, or none."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "completed", None, 0
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", Reason("user", "it was interrupted by hand"), -signal.SIGINT
    name = type(error).__name__
    message = redact_text(f"{name}: {error}").partition("\n")[0][:300]
    code = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1
    return "failed", Reason("cuda_oom" if name == "OutOfMemoryError" else "exit", message), code


def _config_file(config: object) -> ConfigFile:
    if isinstance(config, str | os.PathLike):
        path = os.path.abspath(config)
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_CONFIG_BYTES + 1)
        except OSError as error:
            raise UsageError(f"cannot read the config {path}: {error.strerror}") from None
    elif isinstance(plain := _to_json_types(config), dict):
        path, data = "given.json", jsonio.encode(plain, pretty=True)
    else:
        raise UsageError("a config is a mapping, a dataclass, a namespace or a file's path")
    if len(data) > MAX_CONFIG_BYTES:
        raise UsageError(f"the config is over {format_size(MAX_CONFIG_BYTES)}; give data as inputs")
    return ConfigFile(path=path, data=data)


def _to_json_types(value: Any) -> object:
    """Convert any library's containers to dicts and lists. JSON encodes the rest as text."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _to_json_types(item) for key, item in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_to_json_types(item) for item in value]
    return value


def _copy_manifest(recording: Recording, folder: Path) -> None:
    """Copy the manifest to `folder`, with absolute paths so that `guard verify FOLDER` works."""
    run, manifest, copy = recording.run, recording.manifest, RunFolder(real_path(folder))
    if copy.path == run.path:
        return
    if copy.manifest_file.exists() and not _has_copied_manifest(copy):
        context.warn_once(str(folder), f"{copy.manifest_file} is something else, and is kept.")
        return

    def absolute(recorded: str | None) -> Any:
        return recorded and run.absolute(recorded)

    copy.path.mkdir(parents=True, exist_ok=True)
    RunWriter(copy).write_manifest(
        replace(
            manifest,
            env=replace(manifest.env, packages=absolute(manifest.env.packages)),
            git=manifest.git and replace(manifest.git, diff=absolute(manifest.git.diff)),
            inputs=[replace(i, copy=absolute(i.copy)) for i in manifest.inputs],
            checkpoints=[replace(c, path=absolute(c.path)) for c in manifest.checkpoints],
            artifact_hashes={absolute(p): sha for p, sha in manifest.artifact_hashes.items()},
        )
    )


def _has_copied_manifest(folder: RunFolder) -> bool:
    try:
        return folder.read_manifest().run_id != folder.id and not folder.events_file.exists()
    except RecordError:
        return False
