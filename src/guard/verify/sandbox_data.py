"""Filling a replay's sandbox with what git does not hold, so that no write reaches the original.

What is small is copied, and what is large is mounted (process/mounts.py). Links are pointed at
their targets' counterparts. What runs made is left out, or the replay would find its work done.
"""

import filecmp
import os
import shutil
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from guard.core.paths import real_path, shown, within
from guard.core.text import first_few
from guard.core.units import GIB, MIB
from guard.process import mounts
from guard.provenance.code import is_script
from guard.runs.run import RUNS_DIR_NAME
from guard.verify.file_history import FileHistory
from guard.verify.sandbox import Sandbox
from guard.watch.walk import is_environment


class _Size(NamedTuple):
    bytes: int
    files: int

    def fits(self, limit: "_Size") -> bool:
        return self.bytes <= limit.bytes and self.files <= limit.files


_SMALL = _Size(64 * MIB, 2_000)  # more is copied only if it cannot be mounted
_MAX_COPIED = _Size(GIB, 50_000)  # in all
_SKIPPED = (".git", RUNS_DIR_NAME, "__pycache__")

_CHANGED = "these have changed since the run began, and are taken as they are now: {}."
_UNREADABLE = "these could not be copied, and are not in the replay: {}."
_TOO_LARGE = (
    "these are too large to copy and cannot be mounted here, so they are not in the replay: {}. "
    "If the script only reads them, link them in with --input."
)
_LINKED = (
    "these are too large to copy and cannot be mounted here, so they are linked in, and a write "
    "to them changes the original: {}."
)
_MANY_LINKS = (
    "these hold too many links for guard to redirect them all, and a write through one may change "
    "the original: {}."
)


class SandboxData:
    """Brings originals into `sandbox`. `tracked` are the files that git tracks now."""

    def __init__(self, sandbox: Sandbox, history: FileHistory, tracked: Collection[Path]) -> None:
        self.sandbox, self.history, self._tracked = sandbox, history, tracked
        self._room = _MAX_COPIED
        self._seen: set[Path] = set()
        self._can_mount: dict[tuple[int, bool], bool] = {}  # by device, and whether it is a folder
        self._warned: dict[str, list[Path]] = defaultdict(list)
        self.replaced: list[Path] = []  # counterparts that are not as git left them

    def warnings(self) -> Iterator[str]:
        for text, paths in self._warned.items():
            yield text.format(first_few([shown(path) for path in paths]))

    def bring_input(self, original: Path) -> None:
        """Bring a path that the user has named, as it is now."""
        self.sandbox.current_inputs.add(original)
        for folder in reversed(original.parents):
            target = self.sandbox.path_of(folder)
            if target.is_symlink() or (folder.is_symlink() and not target.exists()):
                self._redirect_link(folder)
                self.bring_input(real_path(folder) / original.relative_to(folder))
                return
        if not os.path.lexists(target := self.sandbox.path_of(original)):
            self.replaced.append(target)
        self.bring(original, is_input=True)

    def bring(self, original: Path, *, is_input: bool = False) -> None:
        """Bring what the run found at `original` and the sandbox lacks."""
        if original in self._seen or self.sandbox.is_mounted(original):
            return
        self._seen.add(original)
        target = self.sandbox.path_of(original)
        try:
            if not self.sandbox.contains(target.parent):
                return
            if target.is_symlink():
                self._bring_link(original, is_input=is_input)
            elif not target.exists():
                self._bring_missing(original, is_input=is_input)
            elif target.is_dir() and original.is_dir():
                self._bring_folder(original, is_input=is_input)
            elif target.is_file() and original.is_file():
                self._update(original, is_input=is_input)
        except OSError:
            self._warned[_UNREADABLE].append(original)

    def bring_file(self, source: Path, original: Path, *, is_input: bool = False) -> None:
        """Give the counterpart of `original` the contents of the file `source`."""
        target, size = self.sandbox.path_of(original), _Size(source.stat().st_size, 1)
        if target.exists():
            self.replaced.append(target)
            target.unlink()
        target.parent.mkdir(parents=True, exist_ok=True)
        # A mounted file is read-only, and the replay will write what the run wrote.
        if self.history.was_written_by_run(source) and self._has_disk_for(size):
            shutil.copy2(source, target)
        elif not self._bring_if_large(source, original, size, is_input=is_input):
            shutil.copy2(source, target)
            self._room = _Size(self._room.bytes - size.bytes, self._room.files - 1)

    def _bring_missing(self, original: Path, *, is_input: bool) -> None:
        origin, mode = self.history.origin(original), original.lstat().st_mode
        if self.history.is_checkpoint(original) if is_input else origin == "output":
            self.sandbox.left_out.append(original)
            return
        is_new_code = origin == "later" and (original in self._tracked or is_script(str(original)))
        if is_new_code and not is_input:
            return
        if stat.S_ISLNK(mode):
            self._bring_link(original, is_input=is_input)
        elif stat.S_ISDIR(mode):
            self._bring_folder(original, is_input=is_input)
            if origin != "later" and original not in self._warned.get(_TOO_LARGE, ()):
                self.sandbox.path_of(original).mkdir(parents=True, exist_ok=True)
        elif stat.S_ISREG(mode):
            self.bring_file(original, original, is_input=is_input)
            if origin != "unchanged" and not is_input:
                self._warned[_CHANGED].append(original)

    def _update(self, original: Path, *, is_input: bool) -> None:
        """A file untouched since before the run is what it read, whatever git checks out now."""
        target = self.sandbox.path_of(original)
        if (is_input or self.history.is_as_found(original)) and not filecmp.cmp(original, target):
            self.bring_file(original, original, is_input=is_input)

    def _bring_folder(self, original: Path, *, is_input: bool) -> None:
        target = self.sandbox.path_of(original)
        if is_environment(str(original)) and not target.exists():
            self.sandbox.link(original)
            return
        names = sorted(os.listdir(original))
        # A mount shows all that the folder holds now, so one with code in it is gone through.
        is_whole = not target.exists() or len(names) - len(os.listdir(target)) > _SMALL.files
        if is_whole and not self._holds_outputs(original):
            size = _measure(original, _SMALL)
            if self._bring_if_large(original, original, size, is_input=is_input):
                return
        for path in (original / name for name in names if name not in _SKIPPED):
            if path != self.sandbox.runs_dir:
                self.bring(path, is_input=is_input)
        for name in set(os.listdir(target) if target.is_dir() else ()) - {*names}:
            self._bring_links_in(original / name)

    def _holds_outputs(self, folder: Path) -> bool:
        return self.history.holds_checkpoints(folder) or self.sandbox.path.is_relative_to(folder)

    def _bring_links_in(self, original: Path) -> None:
        """Deal with the links in a part of the checkout that the project no longer has."""
        target = self.sandbox.path_of(original)
        if target.is_symlink():
            self.bring(original)
        elif target.is_dir() and target.name != ".git":
            for name in os.listdir(target):
                self._bring_links_in(original / name)

    def _bring_link(self, original: Path, *, is_input: bool) -> None:
        source = self._redirect_link(original)
        if source and source.exists() and not original.is_relative_to(source):
            self.bring(source, is_input=is_input)

    def _redirect_link(self, original: Path) -> Path | None:
        """Make the link lead to the counterpart of where it led. Returns that place, if any."""
        target = self.sandbox.path_of(original)
        is_checked_out = target.is_symlink()
        text = os.readlink(target if is_checked_out else original)
        source = real_path(original.parent / text.removeprefix(str(self.sandbox.path)))
        is_special = source.exists() and not (source.is_file() or source.is_dir())
        is_shared = is_special or is_environment(str(source))
        destination = source if is_shared else self.sandbox.path_of(source)
        if real_path(target.parent / text) != destination:
            text = str(destination)
            self.replaced += [target] if is_checked_out else []
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        target.symlink_to(text)
        return None if is_shared else source

    def _bring_if_large(self, source: Path, original: Path, size: _Size, *, is_input: bool) -> bool:
        """Mount, link or leave out what is too large to copy. Returns False if it is not."""
        if size.fits(_SMALL) and size.fits(self._room) and self._has_disk_for(size):
            return False
        target = self.sandbox.path_of(original)
        has_content = target.exists()
        if self._mount(source, target):
            self._bring_links_out_of(source, is_input=is_input)
            return True
        size = _measure(source, self._room) if source.is_dir() else size
        if has_content or (size.fits(self._room) and self._has_disk_for(size)):
            return False
        if is_input:
            target.symlink_to(source)
        self._warned[_LINKED if is_input else _TOO_LARGE].append(original)
        return True

    def _bring_links_out_of(self, folder: Path, *, is_input: bool) -> None:
        """Cover each link that leads out of an overlaid folder with one to the counterpart."""
        links = (Path(entry.path) for entry in _entries(folder) if entry.is_symlink())
        for count, link in enumerate(link for link in links if _leads_out(link, folder)):
            if count == _SMALL.files:
                self._warned[_MANY_LINKS].append(folder)
                return
            if link not in self._seen and self.sandbox.contains(self.sandbox.path_of(link.parent)):
                self._bring_link(link, is_input=is_input)

    def _mount(self, source: Path, target: Path) -> bool:
        is_folder, existed = source.is_dir(), target.exists()
        target.parent.mkdir(parents=True, exist_ok=True)
        (target.mkdir if is_folder else target.touch)(exist_ok=True)
        mount, kind = mounts.Mount(str(source), str(target)), (source.stat().st_dev, is_folder)
        if kind not in self._can_mount:
            self._can_mount[kind] = mounts.is_possible(str(self.sandbox.path), mount)
        if self._can_mount[kind]:
            self.sandbox.add_mount(mount)
        elif not existed:
            (target.rmdir if is_folder else target.unlink)()
        return self._can_mount[kind]

    def _has_disk_for(self, size: _Size) -> bool:
        return size.bytes < shutil.disk_usage(self.sandbox.path).free / 4


def _measure(folder: Path, limit: _Size) -> _Size:
    """The folder's size, counted only until it passes `limit`."""
    size = _Size(0, 0)
    for entry in _entries(folder):
        with suppress(OSError):
            size = _Size(size.bytes + entry.stat(follow_symlinks=False).st_size, size.files + 1)
        if not size.fits(limit):
            break
    return size


def _entries(folder: Path) -> Iterator[os.DirEntry[str]]:
    """All that is below the folder and can be listed. Links are not followed."""
    pending = [str(folder)]
    while pending:
        with suppress(OSError), os.scandir(pending.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending.append(entry.path)
                yield entry


def _leads_out(link: Path, folder: Path) -> bool:
    """Whether the link, if seen in a mount of `folder`, leads out of that mount."""
    text = os.readlink(link)
    return os.path.isabs(text) or not within(os.path.normpath(link.parent / text), str(folder))
