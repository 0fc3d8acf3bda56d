"""The interface that each kind of remote implements, with its errors and timeouts.

A transport stores named objects. A name is `NAME`, `FOLDER/NAME` or `FOLDER/FOLDER/NAME`, in ASCII
letters, digits and `._-`. An object is at most about 20 MiB and never changes: a name that is
written again gets the same bytes. Callers verify all that they read, so a transport need not.

A push lists a few folders, writes a batch for each new checkpoint and one for the record's files,
and commits them by writing one small object in `runs`. Other machines may do the same meanwhile.
docs/formats.md has the layout.
"""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Protocol

from guard.core.errors import GuardError
from guard.runs.run import RecordError, RunFolder

TIMEOUT_S = 20.0  # for a server that has gone silent

_SLURM_EXIT_TIMEOUT_S = 10.0


class RemoteError(GuardError):
    """The remote refused, or holds bad data. The message is one line, with no credentials."""


class UnreachableError(RemoteError):
    """The connection failed or broke, so it is worth connecting again."""


class DeniedError(RemoteError):
    """The user may not read or write that, such as another user's private run."""


class MissingError(RemoteError):
    """The remote answered that it has no object of that name."""


class Transport(Protocol):
    """An object store, used by one thread at a time. Calls time out, and raise RemoteError."""

    def list(self, folder: str) -> dict[str, int]:
        """The full name and the size of each object directly in `folder`, never from a cache.

        Empty if there is no such folder, but never because of a failure.
        """

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        """The bytes `[start:end]` of an object. Raises MissingError.

        Most reads are of nearly all of an object, so it is fine to fetch it whole and slice it.
        """

    def write(self, objects: Iterable[tuple[str, bytes]], mode: int = 0o666) -> None:
        """Store a batch, which may be empty. On return, all of it is durable and shows in `list`.

        After a failure each object is whole or absent. The batch is generated lazily and can be
        larger than memory. An exception from the iterator must propagate unchanged. A store
        of files gives them no more permissions than `mode`.
        """

    def delete(self, names: Collection[str]) -> None:
        """Remove objects, which may be gone already. A store that cannot delete may keep them."""

    def close(self) -> None:
        """Release connections and temporary files."""


def exit_timeout_s(run: RunFolder, usual_s: float) -> float:
    """How long an ended run waits for --push or --wandb to finish.

    A Slurm job that is being ended has only seconds to requeue. Its next round sends the rest.
    """
    with suppress(RecordError):
        reason = run.read_manifest().reason
        if "SLURM_JOB_ID" in os.environ and reason and reason.kind == "signal":
            return _SLURM_EXIT_TIMEOUT_S
    return usual_s
