"""One run's folder: the names of its files, and reading and writing its records."""

import os
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError
from guard.runs.records import SCHEMA_VERSION, Manifest, Status

T = TypeVar("T")


class RecordError(GuardError):
    """A manifest is missing, damaged, or from a newer guard."""


class _Versioned(Struct):
    schema_version: int


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.id = path.name

    def __repr__(self) -> str:
        return f"RunFolder({self.path!r})"

    @property
    def runs_dir(self) -> Path:
        return self.path.parent

    @property
    def manifest_file(self) -> Path:
        return self.path / "manifest.json"

    @property
    def status_file(self) -> Path:
        return self.path / "status.json"

    @property
    def history_file(self) -> Path:
        return self.path / "status.jsonl"

    @property
    def events_file(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def checkpoints_file(self) -> Path:
        return self.path / "checkpoints.jsonl"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def log_file(self) -> Path:
        return self.path / "output.log"

    @property
    def older_log_file(self) -> Path:
        """What `log_file` was renamed to when it last reached half of `--max-log`."""
        return self.path / "output.log.1"

    @property
    def sums_file(self) -> Path:
        return self.path / "SHA256SUMS"

    @property
    def lock_file(self) -> Path:
        """There from the start of an attempt until its record is finished."""
        return self.path / ".lock"

    @property
    def inputs_dir(self) -> Path:
        return self.path / "inputs"

    @property
    def output_dir(self) -> Path:
        return self.path / "output"

    def recorded(self, path: Path | str) -> str:
        """An absolute path as records spell it: relative to this folder if it is inside."""
        return os.fspath(path).removeprefix(f"{self.path}/")

    def resolve(self, recorded: str) -> Path:
        return self.path / recorded

    def read_manifest(self) -> Manifest:
        return self.read_manifest_as(Manifest)

    def read_manifest_as(self, view: type[T]) -> T:
        """The manifest as any struct with some of its fields, which is quicker than all of it."""
        try:
            data = self.manifest_file.read_bytes()
            version = jsonio.decode(data, _Versioned).schema_version
            if version > SCHEMA_VERSION:
                raise RecordError(
                    f"{self.id} was written by a newer guard (schema {version}, and this one "
                    f"reads up to {SCHEMA_VERSION}); upgrade guard to open it"
                )
            return jsonio.decode(data, view)
        except OSError as error:
            raise RecordError(f"cannot read {self.manifest_file}: {error.strerror}") from None
        except ValueError as error:
            raise RecordError(f"{self.manifest_file} is damaged: {error}") from None

    def write_manifest(self, manifest: Manifest, *, sync: bool = True) -> None:
        write_atomic(self.manifest_file, jsonio.encode(manifest, pretty=True), sync=sync)

    def write_status(self, status: Status) -> None:
        write_atomic(self.status_file, jsonio.encode(status), sync=False)

    def read_status(self) -> Status | None:
        """The newest status. It is not synced to disk, so a power loss can leave none."""
        try:
            return jsonio.decode(self.status_file.read_bytes(), Status)
        except (OSError, ValueError):
            return None
