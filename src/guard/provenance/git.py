"""Read-only git queries. None takes a lock or writes to the repository."""

import io
import os
from pathlib import Path

from msgspec import Struct

from guard.provenance.programs import program_output

# git sets these for its hooks. If guard runs in one, they would point git away from the project.
_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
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
    def __init__(self, root: Path) -> None:
        self.root = root
        self._env = {k: v for k, v in os.environ.items() if k not in _LOCATION_VARIABLES} | {
            "GIT_OPTIONAL_LOCKS": "0",
            "GIT_LITERAL_PATHSPECS": "1",
            "GIT_NO_LAZY_FETCH": "1",
            "GIT_TERMINAL_PROMPT": "0",
        }

    def status(self) -> GitStatus:
        status = GitStatus(None, None, [], [])
        for line in self._list(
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

    def remote_url(self, branch: str | None) -> str | None:
        """The URL of the branch's remote (origin by default), or else of the first remote."""
        settings = dict(line.partition("\n")[::2] for line in self._list("config", "-z", "--list"))
        urls = {k: v for k, v in settings.items() if k.startswith("remote.") and k.endswith(".url")}
        remote = settings.get(f"branch.{branch}.remote", "origin")
        return urls.get(f"remote.{remote}.url") or next(iter(urls.values()), None)

    def untracked_in(self, folders: list[str], *, skipping: list[str]) -> list[str]:
        """The untracked files in `folders` that are not ignored and match none of `skipping`."""
        if not folders:
            return []
        excludes = [f"--exclude={pattern}" for pattern in skipping]
        return self._list(
            "ls-files", "-z", "--others", "--exclude-standard", *excludes, "--", *folders
        )

    def entries(self, commit: str, paths: list[str]) -> dict[str, GitEntry]:
        """The tree entries of `commit` at or under `paths`, by path."""
        found = {}
        for line in self._list("ls-tree", "-r", "-l", "-z", commit, "--", *paths) if paths else []:
            facts, _, path = line.partition("\t")
            mode, _, blob, size = facts.split()
            found[path] = GitEntry(mode, blob, int(size) if size.isdigit() else None)
        return found

    def contents(self, blobs: list[str]) -> dict[str, bytes]:
        """The bytes of each blob, by id."""
        if not blobs:
            return {}
        stream = io.BytesIO(self._git("cat-file", "--batch", stdin="\n".join(blobs).encode()))
        return {blob: stream.read(int(stream.readline().split()[2]) + 1)[:-1] for blob in blobs}

    def _list(self, *arguments: str) -> list[str]:
        return os.fsdecode(self._git(*arguments)).split("\0")[:-1]

    def _git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        command = ["git", "-c", "core.fsmonitor=false", *arguments]
        return program_output(command, self.root, env=self._env, stdin=stdin)
