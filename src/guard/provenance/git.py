"""Running git. The queries here take no lock, and write nothing to the repository."""

import io
import os
from pathlib import Path

from msgspec import Struct

from guard.provenance.programs import TIMEOUT_S, program_output

_FIELDS_BEFORE_PATH = {"1": 8, "u": 10}  # in `git status --porcelain=v2`


class GitStatus(Struct):
    commit: str | None
    branch: str | None
    changed: list[str]
    untracked: list[str]  # a folder with nothing tracked in it is one entry, which ends in "/"


class GitEntry(Struct):
    """A file in a commit's tree."""

    mode: str
    blob: str
    size_bytes: int | None  # None for a submodule


class GitRepository:
    def __init__(self, root: Path, *, timeout_s: float | None = TIMEOUT_S) -> None:
        self.root, self._timeout_s = root, timeout_s
        # From a git hook, guard inherits variables that would point git at another repository.
        kept = (k for k in os.environ if not k.startswith("GIT_") or k.startswith("GIT_CONFIG"))
        self._env = {name: os.environ[name] for name in kept} | {
            "GIT_LFS_SKIP_SMUDGE": "1",
            "GIT_OPTIONAL_LOCKS": "0",
            "GIT_LITERAL_PATHSPECS": "1",
            "GIT_NO_LAZY_FETCH": "1",
            "GIT_TERMINAL_PROMPT": "0",
        }

    def status(self) -> GitStatus:
        status = GitStatus(None, None, [], [])
        for line in self.listed(
            *("status", "--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames"),
            *("--untracked-files=normal", "--ignore-submodules=untracked"),
        ):
            kind, _, rest = line.partition(" ")
            name, _, value = rest.partition(" ")
            if kind == "?":
                status.untracked.append(rest)
            elif kind in _FIELDS_BEFORE_PATH:
                status.changed.append(line.split(" ", _FIELDS_BEFORE_PATH[kind])[-1])
            elif name == "branch.oid" and value != "(initial)":
                status.commit = value
            elif name == "branch.head" and value != "(detached)":
                status.branch = value
        return status

    def settings(self) -> dict[str, str]:
        """The configuration in effect. A name that is given no value means true."""
        entries = (line.partition("\n") for line in self.listed("config", "-z", "--list"))
        return {name: value if has_value else "true" for name, has_value, value in entries}

    def path_of(self, name: str) -> Path:
        """Where a file of the .git folder is. A worktree or a submodule has it elsewhere."""
        return (self.root / self.line("rev-parse", "--git-path", name)).resolve()

    def remote_url(self, branch: str | None) -> str | None:
        """The URL of the branch's remote (origin by default), or else of the first remote."""
        settings = self.settings()
        urls = {k: v for k, v in settings.items() if k.startswith("remote.") and k.endswith(".url")}
        remote = settings.get(f"branch.{branch}.remote", "origin")
        return urls.get(f"remote.{remote}.url") or next(iter(urls.values()), None)

    def untracked_in(self, folders: list[str], *, skipping: list[str]) -> list[str]:
        """The untracked files in `folders` that are not ignored and match none of `skipping`."""
        if not folders:
            return []
        excludes = [f"--exclude={pattern}" for pattern in skipping]
        return self.listed(
            "ls-files", "-z", "--others", "--exclude-standard", *excludes, "--", *folders
        )

    def entries(self, commit: str, paths: list[str]) -> dict[str, GitEntry]:
        """The tree entries of `commit` at or under `paths`, by path."""
        found = {}
        for line in self.listed("ls-tree", "-r", "-l", "-z", commit, "--", *paths) if paths else []:
            facts, _, path = line.partition("\t")
            mode, _, blob, size = facts.split()
            found[path] = GitEntry(mode, blob, int(size) if size.isdigit() else None)
        return found

    def contents(self, blobs: list[str]) -> dict[str, bytes]:
        """The bytes of each blob, by id."""
        if not blobs:
            return {}
        stream = io.BytesIO(self.run("cat-file", "--batch", stdin="\n".join(blobs).encode()))
        return {blob: stream.read(int(stream.readline().split()[2]) + 1)[:-1] for blob in blobs}

    def line(self, *arguments: str) -> str:
        return os.fsdecode(self.run(*arguments)).rstrip("\n")

    def listed(self, *arguments: str) -> list[str]:
        return os.fsdecode(self.run(*arguments)).split("\0")[:-1]

    def run(self, *arguments: str, stdin: bytes = b"") -> bytes:
        command = ["git", "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false"]
        return program_output(
            [*command, *arguments], self.root, env=self._env, stdin=stdin, timeout_s=self._timeout_s
        )
