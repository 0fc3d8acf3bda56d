"""Questions to git. None of them takes a lock or writes to the repository.

Asking another program a question, with a bound on the wait.
"""

import io
import os
import subprocess
from pathlib import Path

from msgspec import Struct

from guard.core.errors import GuardError

_TIMEOUT_S = 20

# Set when guard is started from a git hook, these would point git away from the project.
_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_FIELDS_BEFORE_PATH = {"1": 8, "u": 10}  # in `git status --porcelain=v2`


def output(
    command: list[str], cwd: Path, *, env: dict[str, str] | None = None, stdin: bytes = b""
) -> bytes:
    name = os.path.basename(command[0])
    try:
        done = subprocess.run(
            command, cwd=cwd, env=env, input=stdin, capture_output=True, timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise GuardError(f"{name} gave no answer in {_TIMEOUT_S} s") from None
    except OSError as error:
        raise GuardError(f"cannot run {name}: {error.strerror}") from None
    if done.returncode:
        said = os.fsdecode(done.stderr).strip().partition("\n")[0]
        raise GuardError(f"{name} failed: {said or f'exit status {done.returncode}'}")
    return done.stdout


class GitStatus(Struct):
    commit: str | None
    branch: str | None
    changed: list[str]
    untracked: list[str]  # a folder with nothing tracked in it is one entry, which ends in "/"


class GitEntry(Struct):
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
        """That of the branch's own remote, else of origin, else of the first."""
        settings = dict(line.partition("\n")[::2] for line in self._list("config", "-z", "--list"))
        urls = {k: v for k, v in settings.items() if k.startswith("remote.") and k.endswith(".url")}
        remote = settings.get(f"branch.{branch}.remote", "origin")
        return urls.get(f"remote.{remote}.url") or next(iter(urls.values()), None)

    def untracked_in(self, folders: list[str], *, skipping: list[str]) -> list[str]:
        if not folders:
            return []
        excludes = [f"--exclude={pattern}" for pattern in skipping]
        return self._list(
            "ls-files", "-z", "--others", "--exclude-standard", *excludes, "--", *folders
        )

    def entries(self, commit: str, paths: list[str]) -> dict[str, GitEntry]:
        found = {}
        for line in self._list("ls-tree", "-r", "-l", "-z", commit, "--", *paths) if paths else []:
            facts, _, path = line.partition("\t")
            mode, _, blob, size = facts.split()
            found[path] = GitEntry(mode, blob, int(size) if size.isdigit() else None)
        return found

    def contents(self, blobs: list[str]) -> dict[str, bytes]:
        if not blobs:
            return {}
        stream = io.BytesIO(self._git("cat-file", "--batch", stdin="\n".join(blobs).encode()))
        return {blob: stream.read(int(stream.readline().split()[2]) + 1)[:-1] for blob in blobs}

    def _list(self, *arguments: str) -> list[str]:
        return os.fsdecode(self._git(*arguments)).split("\0")[:-1]

    def _git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        command = ["git", "-c", "core.fsmonitor=false", *arguments]
        return output(command, self.root, env=self._env, stdin=stdin)
