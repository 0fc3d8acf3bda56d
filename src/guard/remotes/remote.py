"""`Remote`: finding and reading the runs on a remote, and reconnecting when a connection breaks."""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from guard.core.errors import UsageError
from guard.remotes.folder import FolderTransport
from guard.remotes.format import (
    FORMAT,
    FORMAT_NAME,
    Catalog,
    DamagedObjectError,
    Revision,
    parse,
    parse_revision_name,
    unpack,
)
from guard.remotes.transport import (
    DeniedError,
    MissingError,
    RemoteError,
    Transport,
    UnreachableError,
)
from guard.runs.lookup import start_order

T = TypeVar("T")

_RETRY_WAITS_S = (0.2, 0.5, 1.0)
_TIMEOUT_S = 10.0  # a failure that took this long was a timeout, which is not retried


class RaceError(UnreachableError):
    """Another push changed the run meanwhile."""


class NoSuchRunError(RemoteError):
    """The remote does not have the run."""


class Head(NamedTuple):
    """A run's newest revision."""

    run_id: str
    number: int
    revision: Revision


class Remote:
    """A connection to one remote. It is opened on first use, and counts the bytes moved."""

    def __init__(self, address: str, name: str) -> None:
        self.address = address
        self.name = name  # as the user typed it
        self.sent_bytes = self.received_bytes = 0
        self.transferred: set[object] = set()  # packs or parts of them, to detect progress
        self._transport: Transport | None = None
        self._has_format = False
        self._catalogs: dict[str, Catalog] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._transport:
            self._transport.close()
        self._transport = None

    def with_retries(self, work: Callable[[], T]) -> T:
        """Call `work`, and retry it after a connection failure for as long as it makes progress."""
        waits_s = list(_RETRY_WAITS_S)
        self.transferred.clear()
        while True:
            before, began_s = len(self.transferred), time.monotonic()
            try:
                return work()
            except RemoteError as error:
                self.close()
                if len(self.transferred) > before:
                    waits_s = list(_RETRY_WAITS_S)
                elif time.monotonic() - began_s > _TIMEOUT_S:
                    waits_s = []
                if not (waits_s and isinstance(error, UnreachableError)):
                    raise type(error)(f"{self.name}: {error}") from None
                time.sleep(waits_s.pop(0))

    def list(self, folder: str) -> dict[str, int]:
        return self._connected().list(folder)

    def read(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        try:
            data = self._connected().read(name, start, end)
        except MissingError:  # a mirror deletes what its newest revision no longer needs
            raise RaceError(f"{name} is missing; push the run again") from None
        self.received_bytes += len(data)
        return data

    def write(self, objects: Iterable[tuple[str, bytes]], mode: int = 0o666) -> None:
        def counted() -> Iterable[tuple[str, bytes]]:
            for name, data in objects:
                yield name, data
                self.sent_bytes += len(data)
                del data  # free it before the next pack is built

        transport = self._connected()
        if not self._has_format:
            transport.write([(FORMAT_NAME, FORMAT)])
            self._has_format = True
        transport.write(counted(), mode)

    def delete(self, names: Collection[str]) -> None:
        if names:
            self._connected().delete(names)

    def content(self, name: str) -> bytes:
        """Read, decompress and verify an object other than a pack."""
        return unpack(name, self.read(name))

    def catalog(self, name: str) -> Catalog:
        if name not in self._catalogs:
            self._catalogs[name] = parse(name, self.content(name), Catalog)
        return self._catalogs[name]

    def forget_catalogs(self, names: Iterable[str]) -> None:
        for name in names:
            self._catalogs.pop(name, None)

    def revisions(self) -> "dict[str, tuple[str, ...]]":
        """By run id, the object names of the run's revisions, oldest first."""
        by_run: dict[str, tuple[str, ...]] = {}
        for name in sorted(self.list("runs")):
            if parts := parse_revision_name(name):
                by_run[parts[0]] = (*by_run.get(parts[0], ()), name)
        return by_run

    def head(self, name: str) -> Head:
        parts = parse_revision_name(name)
        assert parts
        return Head(*parts, parse(name, self.content(name), Revision))

    def find(self, reference: str | None) -> Head:
        """The run with this id, name or unique id prefix; or, given none, the newest."""
        newest = {run_id: names[-1] for run_id, names in sorted(self.revisions().items())}
        if reference in newest:
            return self.head(newest[reference])
        if reference is None and not newest:
            raise NoSuchRunError("it has no runs")
        newest = dict(sorted(newest.items(), key=lambda item: self._start_order(*item)))
        if reference is None:
            return self.head([*newest.values()][-1])
        for run_id in reversed(newest):
            slug = run_id.partition("__")[2].rpartition("__")[0] if _is_dated(run_id) else ""
            may_match = _alphanumeric(reference).startswith(_alphanumeric(slug)) or slug == "run"
            with suppress(DeniedError):
                if may_match and (head := self.head(newest[run_id])).revision.name == reference:
                    return head
        prefixed = [run_id for run_id in newest if reference and run_id.startswith(reference)]
        if len(prefixed) > 1:
            raise UsageError(f"{reference!r} could be any of {', '.join(prefixed[-5:])}")
        if not prefixed:
            has = f"; its newest are {', '.join([*newest][-3:])}" if newest else ""
            raise NoSuchRunError(f"it has no run {reference!r}{has}")
        return self.head(newest[prefixed[0]])

    def _start_order(self, run_id: str, name: str) -> tuple[str, str]:
        history = []
        with suppress(DamagedObjectError, DeniedError):  # reported if that run is asked for
            history = [] if _is_dated(run_id) else self.head(name).revision.history
        return start_order(run_id, history[0].started_at if history else "")

    def _connected(self) -> Transport:
        if self._transport is None:
            self._transport = connect(self.address)
            try:
                found = self._transport.read(FORMAT_NAME, 0, 64)
            except MissingError:
                if self._has_format:  # starting over would fill the disk under the mount point
                    raise UnreachableError("all that it held is gone; is it mounted?") from None
                return self._transport
            if found != FORMAT:
                raise RemoteError(
                    f"it has the format {found.decode(errors='replace').strip()!r}, and this guard "
                    f"reads {FORMAT.decode().strip()!r}; upgrade guard to use it"
                )
            self._has_format = True
        return self._transport


def connect(address: str) -> Transport:
    """Open the transport for an absolute path, or for a URL that `Settings` has accepted."""
    if address.startswith("/"):
        return FolderTransport(Path(address))
    scheme = address.partition("://")[0]
    try:
        # Each is imported only when it is used, since it needs the extra of the scheme's name.
        if scheme == "s3":
            from guard.remotes import s3

            return s3.connect(address)
        if scheme == "sftp":
            from guard.remotes import sftp

            return sftp.connect(address)
        if scheme == "wandb":
            from guard.remotes.wandb import remote as wandb

            return wandb.connect(address)
    except ModuleNotFoundError as error:
        raise RemoteError(
            f"{scheme}:// needs {error.name}, which is not installed. "
            f'In a clone of guard, run: pip install ".[{scheme}]"'
        ) from None
    raise ValueError(f"no transport for {scheme}://")


def _is_dated(run_id: str) -> bool:
    """Whether the id starts with the run's start time, as the ids that guard generates do."""
    return bool(start_order(run_id, "")[0])


def _alphanumeric(text: str) -> str:
    """Reduce a name or a slug to the characters that both keep."""
    return "".join(c for c in text.lower() if c.isascii() and c.isalnum())
