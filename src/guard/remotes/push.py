"""`guard push`: send the checkpoints, then the record's files, then a revision to commit them."""

import fcntl
import io
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from guard.checkpoints.retention_rules import keep_setting, plan_holds, worth_storing
from guard.core import jsonio, permissions
from guard.core.errors import GuardError
from guard.core.progress import OnProgress, no_progress
from guard.core.text import first_few
from guard.policy.limits import least_free_bytes
from guard.provenance.fingerprints import is_secret_in
from guard.remotes.format import (
    PACK_BYTES,
    RUN_ID,
    AttemptProgress,
    Catalog,
    CheckpointEntry,
    DamagedObjectError,
    Inventory,
    Pack,
    ResultEntry,
    Revision,
    compressed,
    data_name,
    parts_of,
    record_files,
    revision_name,
)
from guard.remotes.history import DivergedError, are_different_runs, compare, covers, history_of
from guard.remotes.remote import Head, RaceError, Remote
from guard.remotes.results import OutgoingResults, read_results
from guard.remotes.transport import DeniedError, RemoteError
from guard.runs.checkpoints import file_hashes, is_on_disk, recorded_checkpoints
from guard.runs.command_line import line_for
from guard.runs.good import is_healthy
from guard.runs.records import LIVE_STATES, Checkpoint
from guard.runs.run import RunFolder
from guard.store import ChangedError, StoreError
from guard.store.records import Version
from guard.store.repository import Repository

_MAX_OTHER_RUNS = 8  # searched for blocks to reuse; each costs a few requests


@dataclass
class _Sender:
    """Sends checkpoints in packs, leaving out the blocks that the remote already has."""

    remote: Remote
    run: RunFolder
    other_revisions: list[str]  # of runs that may have sent the same blocks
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

    def send(self, checkpoint: Checkpoint, mode: int) -> list[str]:
        """Send what is missing, and return all objects that it needs. Raises StoreError."""
        from guard.store import exchange  # imports numpy, which a push of nothing new avoids

        hashes = file_hashes(checkpoint).values()
        if (objects := self._inventory.objects_for(hashes)) is not None:
            return objects
        with exchange.pinned_versions(
            self.run, checkpoint, self.min_free_bytes, self.on_progress
        ) as versions:
            name = checkpoint.path.rpartition("/")[2]
            self.remote.write(self._objects(versions, f"sending {name}"), mode)
        objects = self._inventory.objects_for(hashes)
        assert objects is not None
        return objects

    @cached_property
    def _inventory(self) -> Inventory:
        inventory = Inventory()
        own = {name for name in self.present if name.startswith(f"data/{self.run.id}/")}
        sealed: set[str] = set()
        for other in self.other_revisions:  # if one is unreadable, its blocks are sent again
            with suppress(DamagedObjectError, DeniedError, RaceError):
                sealed.update(self.remote.head(other).revision.sealed)
        usable = own | set(filter(self.has, sealed))
        for name in sorted(usable):
            if name.endswith(".catalog"):
                with suppress(DamagedObjectError, DeniedError):
                    inventory.add(name, self.remote.catalog(name), usable)
        return inventory

    def _objects(self, versions: list[Version], label: str) -> Iterator[tuple[str, bytes]]:
        """Yield packs, then their catalog. Packs are deterministic, so a retry skips those sent."""
        from guard.store import exchange

        repository, inventory, packs = Repository(self.run.runs_dir), self._inventory, []
        depths = exchange.chain_depths(repository, versions)
        # Resend a block whose chain is longer there than here, or deltas on it could get too deep.
        lacking = [id for id, depth in depths.items() if not inventory.chain(id, depth)]
        lacking.sort(key=depths.__getitem__)
        done_bytes, total_bytes = (
            0,
            sum(os.path.getsize(repository.block_file(id)) for id in lacking),
        )
        buffer, blocks = io.BytesIO(), []
        for number, id in enumerate(lacking, 1):
            coded = exchange.export_block(repository, id)
            blocks.append((id, coded.base, buffer.write(coded.data)))
            if buffer.tell() >= PACK_BYTES or number == len(lacking):
                data = buffer.getvalue()
                packs.append(Pack(data_name(self.run.id, "pack", data), blocks))
                if self.present.get(packs[-1].name) != len(data):
                    yield packs[-1].name, data
                    self.remote.transferred.add(packs[-1].name)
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


class PushResult(Struct, kw_only=True):
    run_id: str
    changed: bool
    sent_bytes: int
    checkpoints: list[Checkpoint]  # all that the remote now has
    snapshot: Checkpoint | None = None
    results: list[str] = []  # the result files that the remote now has
    redacted: list[str] = []  # those of them that went without a secret
    over_limits: list[str] = []  # the files in output/ that are too large, or too many, to be sent
    problems: list[str]  # what could not be sent, and why


def push_run(
    run: RunFolder,
    remote: Remote,
    *,
    everything: bool = False,
    force: bool = False,
    mirroring: bool = False,
    on_progress: OnProgress = no_progress,
) -> PushResult:
    """Send the run's snapshot, resume point and newest weights, and all that the store holds.

    `everything` adds every other whole checkpoint that is on disk. Checkpoints are sealed, and so
    never deleted from the remote, if the run has ended and is pushed by hand, or has completed. The
    rest are deleted there as --keep says.
    """
    if not re.fullmatch(RUN_ID, run.id):
        raise GuardError(f"{run.id} cannot be pushed: an id has only letters, digits and ._-")
    before_bytes = remote.sent_bytes
    lock = os.open(run.path, os.O_RDONLY)
    try:
        with suppress(OSError):  # without file locks, `_commit` still detects the race
            fcntl.flock(lock, fcntl.LOCK_EX)  # a mirror and a push by hand take turns
        pushed = remote.with_retries(
            lambda: _Push(run, remote, everything, force, mirroring, on_progress).execute()
        )
    finally:
        os.close(lock)
    return replace(pushed, sent_bytes=remote.sent_bytes - before_bytes)


@dataclass
class _Push:
    """One try at a push."""

    run: RunFolder
    remote: Remote
    everything: bool
    force: bool
    mirroring: bool
    on_progress: OnProgress

    def __post_init__(self) -> None:
        # Read the manifest first: if it is final, so is everything that is read after it.
        self._manifest = self.run.read_manifest()
        self._is_live = self._manifest.state in LIVE_STATES
        self._seals = self._manifest.state == "completed" or not (self._is_live or self.mirroring)
        self._keep = keep_setting(self._manifest)
        self._checkpoints = recorded_checkpoints(self.run, self._manifest)
        self._problems: list[str] = []

    def execute(self) -> PushResult:
        revisions = self.remote.revisions()
        older = revisions.pop(self.run.id, ())
        head = self.remote.head(older[-1]) if older else None
        self._check_not_behind(head)
        disk_bytes = shutil.disk_usage(self.run.path).total
        floor_bytes = least_free_bytes(self._manifest.limits, disk_bytes)
        if self._is_live and self._checkpoints:  # leave room for the trainer's next save
            floor_bytes += self._checkpoints[-1].size_bytes or 0
        other_revisions = self._other_revisions(revisions)
        sender = _Sender(self.remote, self.run, other_revisions, floor_bytes, self.on_progress)
        entries = self._send_checkpoints(sender, head.revision.checkpoints if head else [])
        snapshot = self._send_snapshot(sender, head.revision.snapshot if head else None)
        outgoing = self._read_results()
        results = self._send_results(sender, outgoing, head.revision.results if head else {})
        history = self._history()
        changed = self.force or not head or not _is_current(head.revision, history, entries, sender)
        there = (head.revision.snapshot, head.revision.results) if head else None
        if changed := changed or (snapshot, results) != there:
            revision = self._send_record(sender, head, history, entries)
            self._commit(replace(revision, snapshot=snapshot, results=results), sender, head, older)
        return PushResult(
            run_id=self.run.id,
            changed=changed,
            sent_bytes=0,
            checkpoints=[entry.checkpoint for entry in entries],
            snapshot=snapshot.checkpoint if snapshot else None,
            results=list(results),
            redacted=outgoing.redacted,
            over_limits=outgoing.over_limits,
            problems=self._problems,
        )

    def _history(self) -> list[AttemptProgress]:
        return history_of(self.run, self._manifest, recorded_checkpoints(self.run, self._manifest))

    def _check_not_behind(self, head: Head | None) -> None:
        """Raise DivergedError if the push would replace work that this copy lacks."""
        ours, theirs = self._history(), head.revision.history if head else []
        relation = compare(ours, theirs)
        # A mirror runs beside the attempt's only writer, so its copy is newer whatever clocks say.
        if self.force or relation in ("same", "ahead") or (self.mirroring and covers(ours, theirs)):
            return
        if are_different_runs(ours, theirs):
            raise DivergedError(
                f"{self.remote.name} has a different run that is also called {self.run.id}; "
                "push this one to another remote"
            )
        if relation == "behind":
            raise DivergedError(
                f"{self.remote.name} has a later copy of {self.run.id}; "
                f"get it with: {line_for('pull', self.run).adding(self.remote.name)}"
            )
        raise DivergedError(
            f"{self.run.id} went on both here and elsewhere, and {self.remote.name} has the other "
            f"copy. To replace that: {line_for('push --force', self.run).adding(self.remote.name)}"
        )

    def _other_revisions(self, revisions: dict[str, tuple[str, ...]]) -> list[str]:
        """The heads of the run's parent and of the latest runs, whose blocks it may share."""
        parent = self._manifest.parent
        ids = {*sorted(revisions)[-_MAX_OTHER_RUNS:], parent.run_id if parent else ""}
        return [revisions[run_id][-1] for run_id in sorted(ids & revisions.keys())]

    def _send_checkpoints(
        self, sender: _Sender, there: list[CheckpointEntry]
    ) -> list[CheckpointEntry]:
        known = {c.number: c for c in self._checkpoints}
        entries = {
            entry.checkpoint.number: entry
            for entry in there
            if self._matches_local(entry.checkpoint, known) and all(map(sender.has, entry.objects))
        }
        holds = Repository(self.run.runs_dir).read_holds(self.run.id)
        own = [h for h in holds if h.source_run_id == self.run.id and h.kind != "branch"]
        kept = {h.checkpoint.number for h in own if h.kind == "kept"}
        for checkpoint in self._choose({h.checkpoint.number for h in own}, entries):
            number, old = checkpoint.number, entries.get(checkpoint.number)
            is_sent = old and old.checkpoint.sha256 == checkpoint.sha256
            modes = old.modes if old and is_sent else self._modes_of(checkpoint)
            if objects := old.objects if old and is_sent else self._send(sender, checkpoint, modes):
                is_kept = number in kept or self.everything or (old and old.kind == "kept")
                entries[number] = CheckpointEntry(
                    old.checkpoint if old and is_sent else checkpoint,
                    "kept" if is_kept else "safety",
                    objects,
                    sealed=self._seals or bool(old and old.sealed),
                    modes=modes,
                )
        return self._retained(entries, known)

    def _send_snapshot(
        self, sender: _Sender, old: CheckpointEntry | None
    ) -> CheckpointEntry | None:
        """The remote keeps the one that it has until a newer one is there, or the run completes."""
        snapshot = self._manifest.snapshot
        if snapshot is None:
            return None
        old = old if old and all(map(sender.has, old.objects)) else None
        if (old and old.checkpoint.sha256 == snapshot.sha256) or not is_on_disk(self.run, snapshot):
            return old
        if not self.everything and self._holds_secret(snapshot):
            line = line_for("push --all", self.run).adding(self.remote.name)
            text = "the snapshot was not sent, since one of the script's variables holds a secret"
            self._problems.append(f"{text}. To send it even so: {line}")
            return old
        modes = self._modes_of(snapshot)
        objects = self._send(sender, snapshot, modes)
        return CheckpointEntry(snapshot, "safety", objects, modes=modes) if objects else old

    def _read_results(self) -> OutgoingResults:
        """A live run has none: a file of its may be half written, or part of a save under way."""
        if self._is_live:
            return OutgoingResults()
        outgoing = read_results(self.run, self._checkpoints, with_secret=self.everything)
        if outgoing.secret:
            line = line_for("push --all", self.run).adding(self.remote.name)
            text = f"not sent, for holding a secret: {first_few(outgoing.secret)}"
            self._problems.append(f"{text}. To send even so: {line}")
        return outgoing

    def _send_results(
        self, sender: _Sender, outgoing: OutgoingResults, there: dict[str, ResultEntry]
    ) -> dict[str, ResultEntry]:
        """Those that only the remote has stay there, unless the push is forced."""
        modes = {entry.part: entry.mode for entry in outgoing.entries.values()}
        for mode in set(modes.values()):
            lacking = (name for name in modes if modes[name] == mode and not sender.has(name))
            if objects := {name: compressed(outgoing.contents[name]) for name in lacking}:
                self.remote.write(objects.items(), mode)
                sender.present |= {name: len(stored) for name, stored in objects.items()}
                self.on_progress("sending the results", 0, 1)
        kept = {path: e for path, e in there.items() if sender.has(e.part) and not self.force}
        return kept | outgoing.entries

    def _holds_secret(self, snapshot: Checkpoint) -> bool:
        with suppress(FileNotFoundError):  # a newer one has replaced it, so it cannot be sent
            return is_secret_in(self.run, map(self.run.resolve, file_hashes(snapshot)))
        return False

    def _matches_local(self, checkpoint: Checkpoint, known: dict[int, Checkpoint]) -> bool:
        """After a divergence, the same number can stand for a different checkpoint."""
        ours = known.get(checkpoint.number)
        return ours is not None and (ours.sha256 == checkpoint.sha256 or not self.force)

    def _choose(self, held: set[int], entries: dict[int, CheckpointEntry]) -> list[Checkpoint]:
        """The checkpoints that should be on the remote, the most important first."""
        repository = Repository(self.run.runs_dir)

        def can_send(checkpoint: Checkpoint) -> bool:
            if checkpoint.number in entries or repository.has_checkpoint(checkpoint):
                return True
            # Wait for the run to store it, rather than doing the same work twice.
            will_be_stored = (
                self.mirroring and self._is_live and worth_storing(checkpoint, self._keep)
            )
            return is_on_disk(self.run, checkpoint) and not will_be_stored

        whole = [c for c in self._checkpoints if worth_storing(c, "all") and c.sha256]
        sendable = {c.number: c for c in whole if can_send(c)}
        others = [n for n in reversed(sendable) if self.everything or n in held]
        return [sendable[n] for n in dict.fromkeys([*_essential(sendable), *others])]

    def _modes_of(self, checkpoint: Checkpoint) -> dict[str, int]:
        files = Repository(self.run.runs_dir).files_with_modes(self.run, checkpoint)
        return {file.path: file.mode for file in files if file.mode is not None}

    def _send(self, sender: _Sender, checkpoint: Checkpoint, modes: dict[str, int]) -> list[str]:
        try:
            return sender.send(checkpoint, permissions.strictest(modes.values()))
        except StoreError as error:
            is_superseded = isinstance(error, ChangedError) and self._is_live
            if not is_superseded:
                self._problems.append(f"{checkpoint.path} was not sent: {error}")
            return []

    def _retained(
        self, entries: dict[int, CheckpointEntry], known: dict[int, Checkpoint]
    ) -> list[CheckpointEntry]:
        """Apply --keep as the store does, so that the remote never loses its only resume point."""
        there = {number: known[number] for number in sorted(entries)}
        kept_numbers = set(_essential(there))
        if isinstance(self._keep, int):
            kept_numbers.update(plan_holds([*there.values()], self._keep, there))
        else:
            kept_numbers.update(number for number in there if entries[number].kind == "kept")
        return [
            entries[n] for n in there if n in kept_numbers or entries[n].sealed or self.everything
        ]

    def _send_record(
        self,
        sender: _Sender,
        head: Head | None,
        history: list[AttemptProgress],
        entries: list[CheckpointEntry],
    ) -> Revision:
        """Send the new parts of the record's files, and return the revision that lists them."""
        files: dict[str, list[str]] = {path: [] for path in record_files(self.run)}
        found = {p: permissions.for_copy(self.run.resolve(p), self.run.runs_dir) for p in files}
        modes = {path: permissions.strictest([mode]) for path, mode in found.items()}

        def new_parts(mode: int) -> Iterator[tuple[str, bytes]]:
            for path in (path for path in files if modes[path] == mode):
                for part in parts_of(self.run, path):
                    files[path].append(name := data_name(self.run.id, "part", part))
                    if not sender.has(name):
                        yield name, (stored := compressed(part))
                        sender.present[name] = len(stored)
                        self.on_progress("sending the record", 0, 1)

        for mode in set(modes.values()):
            self.remote.write(new_parts(mode), mode)
        sealed = {name for entry in entries if entry.sealed for name in entry.objects}
        return Revision(
            name=self._manifest.name,
            folder=str(self.run.path),
            history=history,
            manifest=jsonio.encode(self._manifest, pretty=True).decode(),
            files=files,
            checkpoints=entries,
            modes=modes,
            sealed=sorted(sealed.union(head.revision.sealed if head else ())),
        )

    def _commit(
        self, revision: Revision, sender: _Sender, head: Head | None, older: tuple[str, ...]
    ) -> None:
        """Write the revision, and delete the objects that are no longer needed.

        If two machines push a run at once, at least one sees the other's revision and withdraws.
        """
        text = jsonio.encode(revision)
        name = revision_name(self.run.id, head.number + 1 if head else 1, text)
        mode = permissions.for_copy(self.run.manifest_file, self.run.runs_dir)
        self.remote.write([(name, compressed(text))], permissions.strictest([mode]))
        if set(self.remote.revisions().get(self.run.id, ())) - {name, *older}:
            self.remote.delete([name])
            raise RaceError(f"another machine is pushing {self.run.id}")
        needed = {
            *revision.sealed,
            *(name for names in revision.files.values() for name in names),
            *(name for entry in revision.checkpoints for name in entry.objects),
            *(entry.part for entry in revision.results.values()),
            *(revision.snapshot.objects if revision.snapshot else ()),
        }
        unused = [n for n in sender.present.keys() - needed if n.startswith(f"data/{self.run.id}/")]
        self.remote.forget_catalogs(unused)
        with suppress(RemoteError):  # the push is done; a failed delete only wastes space
            self.remote.delete([*older, *unused])


def _essential(checkpoints: dict[int, Checkpoint]) -> list[int]:
    """The checkpoints that `--keep auto` would hold: the resume point, and perhaps newer weights.

    If there are none, the newest one whose format guard cannot check.
    """
    numbers = [*plan_holds([*checkpoints.values()], "auto", checkpoints)]
    unchecked = [n for n, c in checkpoints.items() if c.state == "unchecked" and is_healthy(c)]
    return numbers or unchecked[-1:]


def _is_current(
    there: Revision, history: list[AttemptProgress], entries: list[CheckpointEntry], sender: _Sender
) -> bool:
    """Whether the remote's revision already matches this copy of the run."""
    return (
        compare(history, there.history) == "same"
        and entries == there.checkpoints
        and all(sender.has(name) for names in there.files.values() for name in names)
    )
