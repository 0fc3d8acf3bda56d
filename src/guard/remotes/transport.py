"""What a place must do to be a remote: keep named objects.

A name is `NAME`, `FOLDER/NAME` or `FOLDER/FOLDER/NAME`, in ASCII letters, digits and `._-`. An
object is at most about 20 MiB and never changes: a name that is written again gets the same bytes.
Nothing that is read is trusted, so a transport need check no content.

A push lists a few folders, writes a batch for each new checkpoint and one for the record's files,
and last a batch of one small object in `runs`, which makes the rest count. Other machines may do
the same meanwhile. docs/formats.md has the layout.

How long a run's end waits for what passes its record on.
"""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from importlib import import_module
from typing import Protocol, cast

from guard.core.errors import GuardError
from guard.runs.run import RecordError, RunFolder

TIMEOUT_S = 20.0  # for a server that has gone silent

# Scheme → the extra that it needs, and a module with a function `connect(url) -> Transport`.
_SCHEMES = {
    "s3": ("s3", "guard.remotes.s3"),
    "sftp": ("sftp", "guard.remotes.sftp"),
    "wandb": ("wandb", "guard.remotes.wandb.remote"),
}

_BEFORE_A_REQUEUE_S = 10.0


class RemoteError(GuardError):
    """The remote said no, or holds something wrong. One line, with no credential in it."""


class UnreachableError(RemoteError):
    """The connection failed or broke, so it is worth connecting again."""


class MissingError(RemoteError):
    """The remote answered that it has no object of that name."""


class Transport(Protocol):
    """Used by one thread at a time. Its own failures are RemoteError, and none waits for ever."""

    def list(self, folder: str) -> dict[str, int]:
        """The whole name and the size of each object directly in `folder`, as of now.

        Empty if there is no such folder, but never because of a failure.
        """

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        """Those bytes of an object, as a slice would give them. Raises MissingError.

        Most reads are of nearly all of an object, so one may fetch it whole and slice it.
        """

    def write(self, objects: Iterable[tuple[str, bytes]]) -> None:
        """Store a batch, which may be empty. On return all of it is durable, and is listed.

        After a failure each object is whole or absent. The batch is made as it is iterated and can
        be larger than memory. What the iteration raises must pass through unchanged.
        """

    def delete(self, names: Collection[str]) -> None:
        """Remove objects, which may be gone already. A place that cannot may leave them."""

    def close(self) -> None:
        """Let go of connections and temporary files."""


def connect(url: str) -> Transport:
    """`url` is an absolute path, or has a known scheme. See `Settings.remote`."""
    if url.startswith("/"):
        return cast(Transport, import_module("guard.remotes.folder").connect(url))
    scheme = url.partition("://")[0]
    extra, module = _SCHEMES[scheme]
    try:
        return cast(Transport, import_module(module).connect(url))
    except ModuleNotFoundError as error:
        raise RemoteError(
            f"{scheme}:// needs {error.name}, which is not installed. "
            f'In a clone of guard, run: pip install ".[{extra}]"'
        ) from None


def exit_timeout_s(run: RunFolder, usual_s: float) -> float:
    """A Slurm job that is being ended has seconds to requeue in. Its next round sends the rest."""
    with suppress(RecordError):
        reason = run.read_manifest().reason
        if "SLURM_JOB_ID" in os.environ and reason and reason.kind == "signal":
            return _BEFORE_A_REQUEUE_S
    return usual_s
