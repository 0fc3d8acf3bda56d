"""Which blocks and versions a remote has, and where they lie."""

from collections import defaultdict
from collections.abc import Container, Iterable
from itertools import count
from typing import NamedTuple

from guard.remotes.layout import Catalog
from guard.store.blocks import MAX_DEPTH
from guard.store.records import Version


class Place(NamedTuple):
    order: int  # of the pack, as it was sent
    pack: str
    offset: int
    size_bytes: int
    id: bytes
    base: bytes
    catalog: str


class Inventory:
    """Two stores may code a block differently, so it can lie in several places."""

    def __init__(self) -> None:
        self.versions: dict[str, tuple[Version, str]] = {}  # and the name of its catalog
        self._places: dict[bytes, list[Place]] = defaultdict(list)
        self._orders = count()

    def add(self, name: str, catalog: Catalog, present: Container[str]) -> None:
        self.versions.update((version.sha256, (version, name)) for version in catalog.versions)
        for pack in catalog.packs:
            offset, order = 0, next(self._orders)
            for id, base, size_bytes in pack.blocks if pack.name in present else ():
                self._places[id].append(Place(order, pack.name, offset, size_bytes, id, base, name))
                offset += size_bytes

    def chain(self, id: bytes, most_depth: int = MAX_DEPTH) -> list[Place]:
        """The shortest way to have the block, its deepest base first. Empty if there is none."""
        chains = []
        for place in self._places.get(id, ()):
            if not place.base:
                return [place]
            if most_depth and (under := self.chain(place.base, most_depth - 1)):
                chains.append([*under, place])
        return min(chains, key=len, default=[])

    def objects_for(self, hashes: Iterable[str]) -> list[str] | None:
        """The catalogs and packs that these files need, or None if something is lacking."""
        names = set()
        for sha256 in hashes:
            if sha256 not in self.versions:
                return None
            version, catalog = self.versions[sha256]
            names.add(catalog)
            for id in set(version.blocks()):
                if not (chain := self.chain(id)):
                    return None
                names.update(name for place in chain for name in (place.pack, place.catalog))
        return sorted(names)
