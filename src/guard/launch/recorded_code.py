"""Rebuilding a run's code, from its recorded commit and diff, in a scratch repository.

That reads the objects of the user's repository and, unlike a worktree, writes nothing there.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

from guard.core.errors import GuardError
from guard.core.hashing import hash_file
from guard.runs.markers import REPLAYS_FOLDER
from guard.runs.records import Manifest
from guard.runs.run import RunFolder

_SANDBOX_PREFIX = re.compile(rf"/[^:=,]*?/{re.escape(REPLAYS_FOLDER)}/[^/]+(?=/)")


def as_original(text: str) -> str:
    """`text`, with each path inside a replay's sandbox replaced by the path that it copies."""
    return _SANDBOX_PREFIX.sub("", text) if f"/{REPLAYS_FOLDER}/" in text else text


class ScratchRepository:
    """A new git repository at `path` that can read the objects of those at `sources`."""

    def __init__(self, path: Path, *sources: Path) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        git_folders = [_git_folder(source) for source in sources]
        object_format = _text(_git(sources[0], "rev-parse", "--show-object-format"))
        self.git("init", "--quiet", "--template=", f"--object-format={object_format}")
        lines = b"".join(os.fsencode(home / "objects") + b"\n" for home in git_folders)
        (path / ".git/objects/info/alternates").write_bytes(lines)
        if (git_folders[0] / "shallow").exists():
            shutil.copy(git_folders[0] / "shallow", path / ".git")

    def git(self, *arguments: str) -> bytes:
        return _git(self.path, *arguments)

    def tree(self, run: RunFolder, manifest: Manifest) -> str:
        """The id of the git tree that is the run's commit with its diff applied."""
        if manifest.git_sha:
            self._require(manifest.git_sha)
        self.git("read-tree", manifest.git_sha or "--empty")
        self._apply(run, manifest, "--cached")
        return _text(self.git("write-tree"))

    def check_out(self, run: RunFolder, manifest: Manifest) -> list[str]:
        """Write the run's source files. Returns the submodules that could not be checked out."""
        missing = self._check_out(manifest.git_sha, root_of(manifest)) if manifest.git_sha else []
        self._apply(run, manifest)
        return missing

    def _check_out(self, commit: str, source: Path) -> list[str]:
        self._require(commit)
        self.git("checkout", "--quiet", "--detach", commit)
        missing = []
        for line in os.fsdecode(self.git("ls-tree", "-r", "-z", commit)).split("\0"):
            if line.startswith("160000 "):
                facts, _, name = line.partition("\t")
                try:
                    inner = ScratchRepository(self.path / name, source / name)
                    missing += [
                        f"{name}/{m}" for m in inner._check_out(facts.split()[2], source / name)
                    ]
                except GuardError:
                    missing.append(name)
        return missing

    def _require(self, commit: str) -> None:
        try:
            self.git("cat-file", "-e", "--end-of-options", f"{commit}^{{commit}}")
        except GuardError:
            raise GuardError(f"commit {commit[:12]} is not in the repository; fetch it") from None

    def _apply(self, run: RunFolder, manifest: Manifest, *flags: str) -> None:
        if manifest.git and manifest.git.diff:
            diff = run.resolve(manifest.git.diff)
            if not diff.is_file() or hash_file(diff) != manifest.git.diff_sha256:
                raise GuardError(f"{diff} is gone, or has changed since it was recorded")
            self.git("apply", "--whitespace=nowarn", *flags, str(diff))


def root_of(manifest: Manifest) -> Path:
    """The root of the git repository that the run was started in. Raises GuardError."""
    if manifest.git is None:
        raise GuardError(f"{manifest.run_id} was not run in a git repository")
    return Path(as_original(manifest.git.root))  # a replay's checkout does not last


def _git_folder(root: Path) -> Path:
    if not os.path.exists(root / ".git"):
        raise GuardError(f"the repository at {root} is gone")
    return (root / _text(_git(root, "rev-parse", "--git-common-dir"))).resolve()


def _git(cwd: Path, *arguments: str) -> bytes:
    # From a git hook, guard inherits variables that would point git at the user's repository.
    env = {k: v for k, v in os.environ.items() if k[:4] != "GIT_" or k[:10] == "GIT_CONFIG"}
    command = ["git", "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false", *arguments]
    try:
        done = subprocess.run(
            command,
            cwd=cwd,
            env=env | {"GIT_LFS_SKIP_SMUDGE": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except FileNotFoundError:
        raise GuardError("git is not installed") from None
    if done.returncode:
        raise GuardError(f"git {arguments[0]} failed: {_text(done.stderr)}")
    return done.stdout


def _text(output: bytes) -> str:
    return os.fsdecode(output).rstrip("\n")
