"""guard push: the checkpoints, then the record's files, and last the snapshot with the manifest.

Sending checkpoints: only the blocks that the remote lacks, in packs.
"""

import fcntl
import io
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from guard.checkpoints.retention_rules import keep_setting, plan_holds, worth_storing
from guard.core import jsonio
from guard.core.errors import GuardError
from guard.core.progress import OnProgress, no_progress
from guard.policy.limits import least_free_bytes
from guard.remotes.format import (
    PACK_BYTES,
    RUN_ID,
    Catalog,
    CheckpointEntry,
    DamagedObjectError,
    Inventory,
    Pack,
    Reach,
    Revision,
    compressed,
    data_name,
    parts_of,
    record_files,
    revision_name,
)
from guard.remotes.relocate import are_strangers, covers, history_of, standing
from guard.remotes.remote import Head, RaceError, Remote
from guard.remotes.transport import RemoteError
from guard.runs.checkpoints import file_hashes, recorded_checkpoints
from guard.runs.records import LIVE_STATES, Checkpoint
from guard.runs.run import RunFolder
from guard.store import ChangedError, StoreError
from guard.store.records import Version
from guard.store.repository import Repository

_MAX_LENDERS = 8  # each costs a few requests


@dataclass
class Sender:
    remote: Remote
    run: RunFolder
    lenders: list[str]  # the snapshots of other runs that may have the same blocks
    min_free_bytes: int
    on_progress: OnProgress

    def __post_init__(self) -> None:
        self.present = self.remote.list(f"data/{self.run.id}")
        self._listed = {f"data/{self.run.id}"}

    def has(self, name: str) -> bool:
        folder = name.rpartition("/")[0]
        if folder not in self._listed:
            self._listed.add(folder)
            self.present |= self.remote.list(folder)
        return name in self.present

    def send(self, checkpoint: Checkpoint) -> list[str]:
        """The objects that it needs, all of them now there. Raises StoreError."""
        from guard.store import exchange  # numpy, which a push with nothing new does without

        hashes = file_hashes(checkpoint).values()
        if (objects := self._inventory.objects_for(hashes)) is not None:
            return objects
        with exchange.pinned_versions(
            self.run, checkpoint, self.min_free_bytes, self.on_progress
        ) as versions:
            name = checkpoint.path.rpartition("/")[2]
            self.remote.write(self._objects(versions, f"sending {name}"))
        objects = self._inventory.objects_for(hashes)
        assert objects is not None
        return objects

    @cached_property
    def _inventory(self) -> Inventory:
        inventory = Inventory()
        own = {name for name in self.present if name.startswith(f"data/{self.run.id}/")}
        sealed: set[str] = set()
        for lender in self.lenders:  # what cannot be read is only sent again
            with suppress(DamagedObjectError, RaceError):
                sealed.update(self.remote.head(lender).snapshot.sealed)
        usable = own | set(filter(self.has, sealed))
        for name in sorted(usable):
            if name.endswith(".catalog"):
                with suppress(DamagedObjectError):
                    inventory.add(name, self.remote.catalog(name), usable)
        return inventory

    def _objects(self, versions: list[Version], label: str) -> Iterator[tuple[str, bytes]]:
        """The same blocks make the same packs, so those of a broken push are not sent again."""
        from guard.store import exchange

        disk, inventory, packs = Repository(self.run.runs_dir), self._inventory, []
        depths = exchange.chain_depths(disk, versions)
        # One that lies deeper there than here could make a chain too long for what stands on it.
        lacking = [id for id, depth in depths.items() if not inventory.chain(id, depth)]
        lacking.sort(key=depths.__getitem__)
        done_bytes, total_bytes = 0, sum(os.path.getsize(disk.block_file(id)) for id in lacking)
        buffer, blocks = io.BytesIO(), []
        for number, id in enumerate(lacking, 1):
            coded = exchange.export_block(disk, id)
            blocks.append((id, coded.base, buffer.write(coded.data)))
            if buffer.tell() >= PACK_BYTES or number == len(lacking):
                data = buffer.getvalue()
                packs.append(Pack(data_name(self.run.id, "pack", data), blocks))
                if self.present.get(packs[-1].name) != len(data):
                    yield packs[-1].name, data
                    self.remote.moved.add(packs[-1].name)
                self.present[packs[-1].name] = len(data)
                done_bytes += len(data)
                self.on_progress(label, done_bytes, total_bytes)
                buffer, blocks, data = io.BytesIO(), [], b""
        catalog = Catalog(packs, [v for v in versions if v.sha256 not in inventory.versions])
        text = jsonio.encode(catalog)
        name = data_name(self.run.id, "catalog", text)
        yield name, (stored := compressed(text))
        self.present[name] = len(stored)
        inventory.add(name, catalog, self.present)


class DivergedError(GuardError):
    """The copy that would be replaced has work that the other lacks."""


class Pushed(Struct, kw_only=True):
    run_id: str
    changed: bool
    sent_bytes: int
    checkpoints: list[Checkpoint]  # all that the remote now has
    problems: list[str]  # checkpoints that should have gone, and could not


def push_run(
    run: RunFolder,
    remote: Remote,
    *,
    everything: bool = False,
    force: bool = False,
    mirroring: bool = False,
    on_progress: OnProgress = no_progress,
) -> Pushed:
    """Send the run's resume point, its newest weights and all that the store holds for it.

    `everything` adds every other whole checkpoint that is on disk. What is pushed by hand of an
    ended run, or mirrored of a completed one, is sealed. The rest goes when --keep lets it go.
    """
    if not re.fullmatch(RUN_ID, run.id):
        raise GuardError(f"{run.id} cannot be pushed: an id has only letters, digits and ._-")
    before_bytes = remote.sent_bytes
    lock = os.open(run.path, os.O_RDONLY)
    try:
        with suppress(OSError):  # a filesystem without locks leaves it to the check for races
            fcntl.flock(lock, fcntl.LOCK_EX)  # a mirror and a push by hand take turns
        pushed = remote.persist(
            lambda: _Push(run, remote, everything, force, mirroring, on_progress).carry_out()
        )
    finally:
        os.close(lock)
    return replace(pushed, sent_bytes=remote.sent_bytes - before_bytes)


@dataclass
class _Push:
    run: RunFolder
    remote: Remote
    everything: bool
    force: bool
    mirroring: bool
    on_progress: OnProgress

    def __post_init__(self) -> None:
        # The manifest first: if it is final, so is all that is read after it.
        self._manifest = self.run.read_manifest()
        self._is_live = self._manifest.state in LIVE_STATES
        self._seals = self._manifest.state == "completed" or not (self._is_live or self.mirroring)
        self._keep = keep_setting(self._manifest)
        self._checkpoints = recorded_checkpoints(self.run, self._manifest)
        self._problems: list[str] = []

    def carry_out(self) -> Pushed:
        snapshots = self.remote.revisions()
        older = snapshots.pop(self.run.id, ())
        head = self.remote.head(older[-1]) if older else None
        self._refuse_to_replace(head)
        disk_bytes = shutil.disk_usage(self.run.path).total
        floor_bytes = least_free_bytes(self._manifest.limits, disk_bytes)
        if self._is_live and self._checkpoints:  # room for its next save is the trainer's
            floor_bytes += self._checkpoints[-1].size_bytes or 0
        lenders = self._lenders(snapshots)
        sender = Sender(self.remote, self.run, lenders, floor_bytes, self.on_progress)
        entries = self._send_checkpoints(sender, head.snapshot.checkpoints if head else [])
        history = self._history()
        changed = self.force or not head or not _is_current(head.snapshot, history, entries, sender)
        if changed:
            self._commit(self._snapshot(sender, head, history, entries), sender, head, older)
        return Pushed(
            run_id=self.run.id,
            changed=changed,
            sent_bytes=0,
            checkpoints=[entry.checkpoint for entry in entries],
            problems=self._problems,
        )

    def _history(self) -> list[Reach]:
        return history_of(self.run, self._manifest, recorded_checkpoints(self.run, self._manifest))

    def _refuse_to_replace(self, head: Head | None) -> None:
        ours, theirs = self._history(), head.snapshot.history if head else []
        place = standing(ours, theirs)
        # A mirror has the attempt's only writer, so its copy is the later whatever the clock says.
        if self.force or place in ("same", "ahead") or (self.mirroring and covers(ours, theirs)):
            return
        if are_strangers(ours, theirs):
            raise DivergedError(
                f"{self.remote.name} has a different run that is also called {self.run.id}; "
                "push this one to another remote"
            )
        both = shlex.join([self.run.id, self.remote.name])
        if place == "behind":
            raise DivergedError(
                f"{self.remote.name} has a later copy of {self.run.id}; "
                f"get it with: guard pull {both}"
            )
        raise DivergedError(
            f"{self.run.id} went on both here and elsewhere, and {self.remote.name} has the other "
            f"copy. To replace that: guard push --force {both}"
        )

    def _lenders(self, snapshots: dict[str, tuple[str, ...]]) -> list[str]:
        parent = self._manifest.parent
        ids = {*sorted(snapshots)[-_MAX_LENDERS:], parent.run_id if parent else ""}
        return [snapshots[run_id][-1] for run_id in sorted(ids & snapshots.keys())]

    def _send_checkpoints(
        self, sender: Sender, there: list[CheckpointEntry]
    ) -> list[CheckpointEntry]:
        known = {c.number: c for c in self._checkpoints}
        entries = {
            entry.checkpoint.number: entry
            for entry in there
            if self._is_ours(entry.checkpoint, known) and all(map(sender.has, entry.objects))
        }
        holds = Repository(self.run.runs_dir).read_holds(self.run.id)
        own = [h for h in holds if h.source_run_id == self.run.id and h.kind != "branch"]
        kept = {h.checkpoint.number for h in own if h.kind == "kept"}
        for checkpoint in self._choose({h.checkpoint.number for h in own}, entries):
            number, old = checkpoint.number, entries.get(checkpoint.number)
            is_there = old and old.checkpoint.sha256 == checkpoint.sha256
            if objects := old.objects if old and is_there else self._send(sender, checkpoint):
                is_kept = number in kept or self.everything or (old and old.kind == "kept")
                entries[number] = CheckpointEntry(
                    old.checkpoint if old and is_there else checkpoint,
                    "kept" if is_kept else "safety",
                    objects,
                    sealed=self._seals or bool(old and old.sealed),
                )
        return self._retained(entries, known)

    def _is_ours(self, checkpoint: Checkpoint, known: dict[int, Checkpoint]) -> bool:
        """After a divergence, a number means another checkpoint."""
        ours = known.get(checkpoint.number)
        return ours is not None and (ours.sha256 == checkpoint.sha256 or not self.force)

    def _choose(self, held: set[int], entries: dict[int, CheckpointEntry]) -> list[Checkpoint]:
        """The most urgent first."""
        disk = Repository(self.run.runs_dir)

        def is_stored(checkpoint: Checkpoint) -> bool:
            return all(disk.version_file(sha).exists() for sha in file_hashes(checkpoint).values())

        def may_go(checkpoint: Checkpoint) -> bool:
            if checkpoint.number in entries or is_stored(checkpoint):
                return True
            # The run is about to store it, and need not be raced to that.
            is_due = self.mirroring and self._is_live and worth_storing(checkpoint, self._keep)
            there = checkpoint.present and os.path.exists(self.run.resolve(checkpoint.path))
            return there and not is_due

        whole = [c for c in self._checkpoints if worth_storing(c, "all") and c.sha256]
        to_be_had = {c.number: c for c in whole if may_go(c)}
        others = [n for n in reversed(to_be_had) if self.everything or n in held]
        return [to_be_had[n] for n in dict.fromkeys([*_essential(to_be_had), *others])]

    def _send(self, sender: Sender, checkpoint: Checkpoint) -> list[str]:
        try:
            return sender.send(checkpoint)
        except StoreError as error:
            if not (isinstance(error, ChangedError) and self._is_live):  # or it has a newer one
                self._problems.append(f"{checkpoint.path} was not sent: {error}")
            return []

    def _retained(
        self, entries: dict[int, CheckpointEntry], known: dict[int, Checkpoint]
    ) -> list[CheckpointEntry]:
        """The remote keeps what the store would, and so never lets go of its only resume point."""
        there = {number: known[number] for number in sorted(entries)}
        stay = set(_essential(there))
        if isinstance(self._keep, int):
            stay.update(plan_holds([*there.values()], self._keep, there, ended=False))
        else:
            stay.update(number for number in there if entries[number].kind == "kept")
        return [entries[n] for n in there if n in stay or entries[n].sealed or self.everything]

    def _snapshot(
        self,
        sender: Sender,
        head: Head | None,
        history: list[Reach],
        entries: list[CheckpointEntry],
    ) -> Revision:
        files: dict[str, list[str]] = {path: [] for path in record_files(self.run)}

        def new_parts() -> Iterator[tuple[str, bytes]]:
            for path, names in files.items():
                for part in parts_of(self.run, path):
                    names.append(data_name(self.run.id, "part", part))
                    if not sender.has(names[-1]):
                        yield names[-1], (stored := compressed(part))
                        sender.present[names[-1]] = len(stored)
                        self.on_progress("sending the record", 0, 1)

        self.remote.write(new_parts())
        sealed = {name for entry in entries if entry.sealed for name in entry.objects}
        return Revision(
            name=self._manifest.name,
            folder=str(self.run.path),
            history=history,
            manifest=jsonio.encode(self._manifest, pretty=True).decode(),
            files=files,
            checkpoints=entries,
            sealed=sorted(sealed.union(head.snapshot.sealed if head else ())),
        )

    def _commit(
        self, snapshot: Revision, sender: Sender, head: Head | None, older: tuple[str, ...]
    ) -> None:
        """Of two pushes of one run at once, at least one sees the other here, and steps back."""
        text = jsonio.encode(snapshot)
        name = revision_name(self.run.id, head.number + 1 if head else 1, text)
        self.remote.write([(name, compressed(text))])
        if set(self.remote.revisions().get(self.run.id, ())) - {name, *older}:
            self.remote.delete([name])
            raise RaceError(f"another machine is pushing {self.run.id}")
        needed = {
            *snapshot.sealed,
            *(name for names in snapshot.files.values() for name in names),
            *(name for entry in snapshot.checkpoints for name in entry.objects),
        }
        spare = [n for n in sender.present.keys() - needed if n.startswith(f"data/{self.run.id}/")]
        self.remote.forget_catalogs(spare)
        with suppress(RemoteError):  # the run is there; keys that may not delete only cost space
            self.remote.delete([*older, *spare])


def _essential(checkpoints: dict[int, Checkpoint]) -> list[int]:
    """What safety copies are of: the resume point, and the newest weights while they matter.

    Failing those, the newest that guard cannot check.
    """
    numbers = [*plan_holds([*checkpoints.values()], "auto", checkpoints, ended=False)]
    return numbers or [n for n, c in checkpoints.items() if c.state == "unchecked"][-1:]


def _is_current(
    there: Revision, history: list[Reach], entries: list[CheckpointEntry], sender: Sender
) -> bool:
    return (
        standing(history, there.history) == "same"
        and entries == there.checkpoints
        and all(sender.has(name) for names in there.files.values() for name in names)
    )
