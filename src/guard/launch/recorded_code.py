"""Rebuilding a run's code, from its recorded commit and diff, in a scratch repository.

That reads the objects of the user's repository and, unlike a worktree, writes nothing there.
"""

import os
import re
import shutil
from pathlib import Path

from guard.core.errors import GuardError
from guard.core.hashing import hash_file
from guard.provenance.git import GitRepository
from guard.runs.markers import REPLAYS_FOLDER
from guard.runs.records import Manifest
from guard.runs.run import RunFolder

_SANDBOX_PREFIX = re.compile(rf"/[^:=,]{{0,4096}}?/{re.escape(REPLAYS_FOLDER)}/[^/]+(?=/)")


def as_original(text: str) -> str:
    """`text`, with each path inside a replay's sandbox replaced by the path that it copies."""
    return _SANDBOX_PREFIX.sub("", text) if f"/{REPLAYS_FOLDER}/" in text else text


class ScratchRepository(GitRepository):
    """A new git repository at `root` that can read the objects of those at `sources`."""

    def __init__(self, root: Path, *sources: Path) -> None:
        super().__init__(root, timeout_s=None)
        for source in sources:
            if not os.path.exists(source / ".git"):
                raise GuardError(f"the repository at {source} is gone")
        originals = [GitRepository(source) for source in sources]
        root.mkdir(parents=True, exist_ok=True)
        object_format = originals[0].line("rev-parse", "--show-object-format")
        self.run("init", "--quiet", "--template=", f"--object-format={object_format}")
        lines = b"".join(os.fsencode(one.path_of("objects")) + b"\n" for one in originals)
        (root / ".git/objects/info/alternates").write_bytes(lines)
        if (shallow := originals[0].path_of("shallow")).exists():
            shutil.copy(shallow, root / ".git")

    def tree(self, run: RunFolder, manifest: Manifest) -> str:
        """The id of the git tree that is the run's commit with its diff applied."""
        if manifest.git_sha:
            self.require(manifest.git_sha)
        self.run("read-tree", manifest.git_sha or "--empty")
        if manifest.git and manifest.git.diff:
            diff = run.resolve(manifest.git.diff)
            if not diff.is_file() or hash_file(diff) != manifest.git.diff_sha256:
                raise GuardError(f"{diff} is gone, or has changed since it was recorded")
            self.run("apply", "--whitespace=nowarn", "--cached", str(diff))
        return self.line("write-tree")

    def require(self, commit: str) -> None:
        try:
            self.run("cat-file", "-e", "--end-of-options", f"{commit}^{{commit}}")
        except GuardError:
            raise GuardError(f"commit {commit[:12]} is not in the repository; fetch it") from None


def root_of(manifest: Manifest) -> Path:
    """The root of the git repository that the run was started in. Raises GuardError."""
    if manifest.git is None:
        raise GuardError(f"{manifest.run_id} was not run in a git repository")
    return Path(as_original(manifest.git.root))  # a replay's checkout does not last
