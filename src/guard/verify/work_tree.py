"""Checking a run's commit and diff out for a replay, as the user's repository would."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from guard.core.errors import GuardError
from guard.core.paths import repository_root
from guard.launch.recorded_code import ScratchRepository
from guard.provenance.git import GitRepository
from guard.runs.records import Manifest
from guard.runs.run import RunFolder

# What decides the bytes and names of the files checked out, or which files git ignores.
_SETTINGS = re.compile(
    r"core\.(autocrlf|eol|symlinks|filemode|attributesfile|excludesfile|sparsecheckout(cone)?)"
    r"|filter\..+"
)
_INFO_FILES = ("info/attributes", "info/exclude", "info/sparse-checkout")
_LFS_POINTER = re.compile(rb"version https://git-lfs\S+\n(?:.*\n)*?oid sha256:([0-9a-f]{64})\n")
_MAX_POINTER_BYTES = 1024


class WorkTree:
    """A scratch repository at `path` with the settings of the one at `source`."""

    def __init__(self, path: Path, source: Path) -> None:
        self._scratch, self._source = ScratchRepository(path, source), GitRepository(source)
        self._settings = self._source.settings()
        self._submodules: dict[str, WorkTree] = {}
        self.missing_submodules: list[str] = []
        self.warnings: list[str] = []

    def tracked_now(self) -> set[Path]:
        """The files that the user's repository tracks."""
        names = self._source.listed("ls-files", "-z", "--recurse-submodules")
        return {self._source.root / name for name in names}

    def write(self, run: RunFolder, manifest: Manifest) -> None:
        """Write the run's source files."""
        scratch = self._scratch
        tree = scratch.tree(run, manifest)
        scratch.run("read-tree", "--empty")
        base = manifest.git_sha or scratch.line("write-tree")
        self._take_settings()
        if manifest.git_sha:
            self._check_out(manifest.git_sha)
        self._write_changes(scratch.listed("diff-tree", "-r", "-z", base, tree))

    def lfs_pointers(self) -> Iterator[tuple[str, Path]]:
        """Each file that is a Git LFS pointer, and where the repository would have its contents."""
        storage = self._source.path_of("objects").parent / self._settings.get("lfs.storage", "lfs")
        for name in self._scratch.listed("ls-files", "-z"):
            path = self._scratch.root / name
            is_small = path.is_file() and path.stat().st_size < _MAX_POINTER_BYTES
            if is_small and (found := _LFS_POINTER.match(path.read_bytes())):
                key = found[1].decode()
                yield name, storage / "objects" / key[:2] / key[2:4] / key
        for folder, inner in self._submodules.items():
            yield from ((f"{folder}/{name}", stored) for name, stored in inner.lfs_pointers())

    def hide(self, paths: Iterable[Path]) -> None:
        """Keep git from reporting these as changes, since they are no part of the run's diff."""
        names = defaultdict(set)
        for path in paths:
            if path.is_relative_to(self._scratch.root) and (root := repository_root(path.parent)):
                names[root].add(str(path.relative_to(root)))
        for root, hidden in names.items():
            repository = GitRepository(root)
            tracked = hidden.intersection(repository.listed("ls-files", "-z"))
            listed = os.fsencode("\0".join(tracked))
            repository.run("update-index", "--assume-unchanged", "-z", "--stdin", stdin=listed)
            with open(root / ".git/info/exclude", "ab") as file:
                for name in hidden - tracked:
                    file.write(os.fsencode("\n/" + re.sub(r"[*?[\\ ]", r"\\\g<0>", name)))

    def _take_settings(self) -> None:
        for name, value in self._settings.items():
            if _SETTINGS.fullmatch(name):
                self._scratch.run("config", "--", name, value)
        (self._scratch.root / ".git/info").mkdir(exist_ok=True)
        for name in _INFO_FILES:
            if (file := self._source.path_of(name)).is_file():
                shutil.copyfile(file, self._scratch.root / ".git" / name)

    def _check_out(self, commit: str) -> None:
        scratch = self._scratch
        scratch.require(commit)
        try:
            scratch.run("checkout", "--quiet", "--force", "--detach", commit)
        except GuardError as error:  # a filter may need a key that only the user's repository has
            for name in filter(re.compile(r"filter\..+\.required").fullmatch, self._settings):
                scratch.run("config", name, "false")
            scratch.run("checkout", "--quiet", "--force", "--detach", commit)
            self.warnings.append(
                "a git filter failed, so any of its files that has changed since the run is "
                f"taken as git stores it ({error})."
            )
        for name, entry in scratch.entries(commit, ["."]).items():
            if entry.size_bytes is None and (scratch.root / name).is_dir():
                self._check_out_submodule(name, entry.blob)

    def _check_out_submodule(self, name: str, commit: str) -> None:
        try:
            inner = WorkTree(self._scratch.root / name, self._source.root / name)
            inner._take_settings()
            inner._check_out(commit)
        except GuardError:
            self.missing_submodules.append(name)
            return
        self._submodules[name] = inner
        self.missing_submodules += [f"{name}/{missing}" for missing in inner.missing_submodules]
        self.warnings += inner.warnings

    def _write_changes(self, listing: list[str]) -> None:
        """Carry out a `git diff-tree -z`. The diff holds working files, so nothing is converted."""
        changes = dict(zip(listing[1::2], map(str.split, listing[::2]), strict=True))
        written = {
            name: (mode, blob) for name, (_, mode, _, blob, how) in changes.items() if how != "D"
        }
        contents = self._scratch.contents([blob for _, blob in written.values()])
        for name, (*_, how) in changes.items():
            if how != "A":
                (self._scratch.root / name).unlink(missing_ok=True)
        for name, (mode, blob) in written.items():
            path = self._scratch.root / name
            if path.is_dir():  # the file took the place of a folder, whose files are deleted
                shutil.rmtree(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            if mode == "120000":
                path.symlink_to(os.fsdecode(contents[blob]))
            else:
                path.write_bytes(contents[blob])
                path.chmod(0o755 if mode == "100755" else 0o644)
