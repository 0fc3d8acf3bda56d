"""A remote's runs, over a connection that is made again when it breaks."""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import NamedTuple, Self, TypeVar

from guard.core.errors import UsageError
from guard.remotes.format import (
    FORMAT,
    FORMAT_NAME,
    Catalog,
    DamagedObjectError,
    Revision,
    checked,
    parse_revision_name,
    parsed,
)
from guard.remotes.transport import MissingError, RemoteError, Transport, UnreachableError, connect
from guard.runs.lookup import start_order

T = TypeVar("T")

_WAITS_S = (0.2, 0.5, 1.0)
_TIMEOUT_S = 10.0  # a failure that took this long was a timeout, and is not waited for twice


class RaceError(UnreachableError):
    """Another push changed the run meanwhile."""


class NoSuchRunError(RemoteError):
    """The remote does not have the run."""


class Head(NamedTuple):
    """A run's newest snapshot."""

    run_id: str
    number: int
    snapshot: Revision


class Remote:
    def __init__(self, address: str, name: str) -> None:
        self.address = address
        self.name = name  # as it is typed
        self.sent_bytes = self.received_bytes = 0
        self.moved: set[object] = set()  # packs and their parts, to tell if a try got further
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

    def persist(self, work: Callable[[], T]) -> T:
        """Do work that can carry on where it broke off, again for as long as it gets further."""
        waits_s = list(_WAITS_S)
        self.moved.clear()
        while True:
            before, began_s = len(self.moved), time.monotonic()
            try:
                return work()
            except RemoteError as error:
                self.close()
                if len(self.moved) > before:
                    waits_s = list(_WAITS_S)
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
        except MissingError:  # a mirror deletes what its newest snapshot no longer needs
            raise RaceError(f"{name} is missing; push the run again") from None
        self.received_bytes += len(data)
        return data

    def write(self, objects: Iterable[tuple[str, bytes]]) -> None:
        def counted() -> Iterable[tuple[str, bytes]]:
            for name, data in objects:
                yield name, data
                self.sent_bytes += len(data)
                del data  # before the next pack is made

        transport = self._connected()
        if not self._has_format:
            transport.write([(FORMAT_NAME, FORMAT)])
            self._has_format = True
        transport.write(counted())

    def delete(self, names: Collection[str]) -> None:
        if names:
            self._connected().delete(names)

    def content(self, name: str) -> bytes:
        return checked(name, self.read(name))

    def catalog(self, name: str) -> Catalog:
        if name not in self._catalogs:
            self._catalogs[name] = parsed(name, self.content(name), Catalog)
        return self._catalogs[name]

    def forget_catalogs(self, names: Iterable[str]) -> None:
        for name in names:
            self._catalogs.pop(name, None)

    def revisions(self) -> "dict[str, tuple[str, ...]]":
        """The names of each run's, oldest first."""
        by_run: dict[str, tuple[str, ...]] = {}
        for name in sorted(self.list("runs")):
            if parts := parse_revision_name(name):
                by_run[parts[0]] = (*by_run.get(parts[0], ()), name)
        return by_run

    def head(self, name: str) -> Head:
        parts = parse_revision_name(name)
        assert parts
        return Head(*parts, parsed(name, self.content(name), Revision))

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
            slug = run_id.partition("__")[2].rpartition("__")[0] if is_dated(run_id) else ""
            may_be = _letters(reference).startswith(_letters(slug)) or slug == "run"
            if may_be and (head := self.head(newest[run_id])).snapshot.name == reference:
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
        with suppress(DamagedObjectError):  # which is told to whoever asks for that run
            history = [] if is_dated(run_id) else self.head(name).snapshot.history
        return start_order(run_id, history[0].started_at if history else "")

    def _connected(self) -> Transport:
        if self._transport is None:
            self._transport = connect(self.address)
            try:
                found = self._transport.read(FORMAT_NAME, 0, 64)
            except MissingError:
                if self._has_format:  # begun anew, it would fill the disk under a mount point
                    raise UnreachableError("all that it held is gone; is it mounted?") from None
                return self._transport
            if found != FORMAT:
                raise RemoteError(
                    f"it has the format {found.decode(errors='replace').strip()!r}, and this guard "
                    f"reads {FORMAT.decode().strip()!r}; upgrade guard to use it"
                )
            self._has_format = True
        return self._transport


def is_dated(run_id: str) -> bool:
    """Whether the id tells when its run began, as those do that guard makes up."""
    return bool(start_order(run_id, "")[0])


def _letters(text: str) -> str:
    """What a name and the slug in its run's id have in common."""
    return "".join(c for c in text.lower() if c.isascii() and c.isalnum())
