"""Sending checkpoints: only the blocks that the remote lacks, in packs."""

import io
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from guard.core import jsonio
from guard.remotes import layout
from guard.remotes.inventory import Inventory
from guard.remotes.layout import Catalog, DamagedObjectError, Pack
from guard.remotes.remote import RaceError, Remote
from guard.runs.folder import RunFolder
from guard.runs.ledger import file_hashes
from guard.runs.records import Checkpoint
from guard.store.disk import Disk, OnProgress
from guard.store.records import Version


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
        with exchange.lent(self.run, checkpoint, self.min_free_bytes, self.on_progress) as versions:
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

        disk, inventory, packs = Disk(self.run.runs_dir), self._inventory, []
        depths = exchange.depths(disk, versions)
        # One that lies deeper there than here could make a chain too long for what stands on it.
        lacking = [id for id, depth in depths.items() if not inventory.chain(id, depth)]
        lacking.sort(key=depths.__getitem__)
        done_bytes, total_bytes = 0, sum(os.path.getsize(disk.block_file(id)) for id in lacking)
        buffer, blocks = io.BytesIO(), []
        for number, id in enumerate(lacking, 1):
            coded = exchange.export(disk, id)
            blocks.append((id, coded.base, buffer.write(coded.data)))
            if buffer.tell() >= layout.PACK_BYTES or number == len(lacking):
                data = buffer.getvalue()
                packs.append(Pack(layout.data_name(self.run.id, "pack", data), blocks))
                if self.present.get(packs[-1].name) != len(data):
                    yield packs[-1].name, data
                    self.remote.moved.add(packs[-1].name)
                self.present[packs[-1].name] = len(data)
                done_bytes += len(data)
                self.on_progress(label, done_bytes, total_bytes)
                buffer, blocks, data = io.BytesIO(), [], b""
        catalog = Catalog(packs, [v for v in versions if v.sha256 not in inventory.versions])
        text = jsonio.encode(catalog)
        name = layout.data_name(self.run.id, "catalog", text)
        yield name, (stored := layout.compressed(text))
        self.present[name] = len(stored)
        inventory.add(name, catalog, self.present)
