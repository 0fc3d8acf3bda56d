"""Who is to be told when a queued job or a sweep ends: a file for each, in the queue's notify/.

Any process that sees the end may try to claim the file. One succeeds, and sends the message. The
files are a stored format, which docs/formats.md describes.
"""

import os
from contextlib import suppress
from zlib import crc32

from msgspec import Struct

from guard.core import jsonio
from guard.core.atomic import sync_folder, write_atomic
from guard.daemon.queue import Queue, QueueEntry
from guard.runs.run import slug


class Subscription(Struct, kw_only=True):
    """It holds secrets."""

    urls: list[str]
    environment: dict[str, str]  # the submitter's, for its proxy or its desktop
    run: str  # the folder of the job's run, or of one of the sweep's
    sweep: str | None = None
    reported: list[str] = []  # kinds of trouble


def subscription_key(entry: QueueEntry) -> str:
    """The same for all jobs of a sweep."""
    name = f"sweep-{entry.sweep}" if entry.sweep else entry.run_id
    return f"{slug(name)}.{crc32(os.fsencode(f'{entry.runs_dir}/{name}')):08x}.json"


class Subscriptions:
    def __init__(self, queue: Queue) -> None:
        self._queue, self._folder = queue, queue.state / "notify"

    def all_keys(self) -> set[str]:
        return {path.name for path in self._folder.glob("*.json")}

    def get(self, key: str) -> Subscription | None:
        with suppress(OSError, ValueError):
            return jsonio.decode((self._folder / key).read_bytes(), Subscription)
        return None

    def add(self, entry: QueueEntry, urls: list[str], environment: dict[str, str]) -> None:
        """Hold the queue's lock, and add the jobs first. A sweep keeps the URLs that it has."""
        if urls:
            key, run = subscription_key(entry), str(entry.run.path)
            new = Subscription(urls=urls, environment=environment, run=run, sweep=entry.sweep)
            if old := self.get(key):
                new.urls, new.reported = list(dict.fromkeys([*old.urls, *urls])), old.reported
            self._folder.mkdir(mode=0o700, exist_ok=True)
            self._write(key, new)

    def claim_end(self, key: str, ended_id: str | None = None) -> Subscription | None:
        """Remove and return it, if all its jobs have ended. `ended_id` is one known to have."""
        with self._queue.locked():
            for entry in self._queue.entries():
                has_ended = entry.run_id == ended_id or (entry.start and entry.start.has_ended)
                if not has_ended and subscription_key(entry) == key:
                    return None
            subscription = self.get(key)
            with suppress(FileNotFoundError):
                (self._folder / key).unlink()
                sync_folder(self._folder)
            return subscription

    def claim_trouble(self, key: str, kind: str) -> Subscription | None:
        """Return it, unless it has been told of this kind of trouble."""
        with self._queue.locked():
            subscription = self.get(key)
            if subscription is None or kind in subscription.reported:
                return None
            subscription.reported.append(kind)
            with suppress(OSError):  # the trouble may be a full disk
                self._write(key, subscription)
            return subscription

    def _write(self, key: str, subscription: Subscription) -> None:
        write_atomic(self._folder / key, jsonio.encode(subscription), mode=0o600)
