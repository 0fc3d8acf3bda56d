"""The run's code: the commit, and a diff that turns a checkout of it into the working tree."""

import hashlib
import os
import stat
from pathlib import Path

from msgspec import Struct

from guard.core.atomic import write_atomic
from guard.core.units import MIB
from guard.provenance import patch, sources
from guard.provenance.opening import Request
from guard.provenance.patch import Version
from guard.provenance.redaction import Redactor
from guard.provenance.repository import Entry, Repository
from guard.runs.folder import RunFolder
from guard.runs.records import Git, Redaction

_MAX_FILE_BYTES = MIB
_MAX_READ_BYTES = 8 * MIB  # of committed and working files together
_MAX_FILES = 1000
_MAX_NAMES_LEFT_OUT = 200


class Code(Struct):
    commit: str | None
    dirty: bool
    git: Git
    redactions: list[Redaction]


def record(run: RunFolder, request: Request, root: Path, redactor: Redactor) -> Code:
    repository = Repository(root)
    status = repository.status()
    paths = sources.uncommitted(repository, status, request, run.runs_dir)
    code = Code(status.commit, False, Git(root=str(root), branch=status.branch), [])
    if url := repository.remote_url(status.branch):
        code.git.remote_url, keys = redactor.text(url)
        code.redactions += [Redaction(source="git_url", key=key) for key in keys]

    diff = _diff(repository, paths, code, redactor)
    code.dirty = bool(diff or code.git.left_out)
    code.git.changed = request.commit not in (None, status.commit) or any(
        sources.changed_since(root / path, request.opened_ns)
        for path in paths[:_MAX_FILES]
        if not path.endswith("/")
    )
    if diff:
        file = run.inputs_dir / "uncommitted.diff"
        write_atomic(file, diff)
        code.git.diff, code.git.diff_sha256 = run.recorded(file), hashlib.sha256(diff).hexdigest()
    return code


def _diff(repository: Repository, paths: list[str], code: Code, redactor: Redactor) -> bytes:
    """The patches of all files that can have one. The others go into `code.git.left_out`."""
    considered = paths[:_MAX_FILES]
    entries = repository.entries(code.commit, considered) if code.commit else {}
    chosen = _within_budget(repository.root, considered, entries)
    contents = repository.contents([entries[path].blob for path in chosen if path in entries])
    patches, left_out = [], []
    for path in sorted(considered):
        entry = entries.get(path)
        old = Version(entry.mode, contents.get(entry.blob, b""), entry.blob) if entry else None
        try:
            if path in chosen:
                new = _working(repository.root / path)
                if not any(version and b"\0" in version.data for version in (old, new)):
                    made, keys = patch.make(path, old, new, redactor)
                    patches.append(made)
                    code.redactions += [
                        Redaction(source="git_diff", key=k, path=path) for k in keys
                    ]
                    continue
        except OSError:
            pass  # unreadable, so left out like the rest
        if old and old.mode != "160000" and not os.path.lexists(repository.root / path):
            patches.append(patch.removal(path, old))
        else:
            left_out.append(path)
    code.git.left_out = (left_out + paths[_MAX_FILES:])[:_MAX_NAMES_LEFT_OUT]
    return b"".join(patches)


def _within_budget(root: Path, paths: list[str], entries: dict[str, Entry]) -> set[str]:
    """The files worth reading, code first. Submodules and nested repositories never are."""
    chosen, left_bytes = set(), _MAX_READ_BYTES
    for path in sorted(paths, key=lambda path: not sources.is_script(path)):
        old_bytes = entries[path].size_bytes if path in entries else 0
        if (
            old_bytes is None
            or sources.is_secret_file(path)
            or os.path.exists(root / path / ".git")
        ):
            continue
        try:
            new_bytes = (root / path).lstat().st_size
        except OSError:
            new_bytes = 0
        if max(old_bytes, new_bytes) <= _MAX_FILE_BYTES and old_bytes + new_bytes <= left_bytes:
            chosen.add(path)
            left_bytes -= old_bytes + new_bytes
    return chosen


def _working(path: Path) -> Version | None:
    try:
        mode = path.lstat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISLNK(mode):
        return Version("120000", os.fsencode(os.readlink(path)))
    if stat.S_ISREG(mode):
        return Version("100755" if mode & stat.S_IXUSR else "100644", path.read_bytes())
    return None
