"""Records a run's code: the commit, and a diff of its uncommitted source files."""

import hashlib
import os
import stat
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from msgspec import Struct

from guard.core import permissions
from guard.core.atomic import write_atomic
from guard.core.paths import repository_root
from guard.core.units import MIB
from guard.provenance import fingerprints, patch
from guard.provenance.git import GitEntry, GitRepository, GitStatus
from guard.provenance.patch import FileVersion
from guard.provenance.redaction import Redactor, is_code
from guard.provenance.startup import CONFIG_SUFFIXES, CaptureRequest
from guard.runs.records import Git, Redaction
from guard.runs.run import RunFolder

_SCRIPT_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".cmake", ".mk")
_SCRIPT_NAMES = ("Makefile", "Dockerfile", "CMakeLists.txt", "requirements*.txt", "*.lock")
CONFIG_AND_TEMPLATE_SUFFIXES = (*CONFIG_SUFFIXES, ".jinja", ".j2")
NOT_SOURCE = [
    *("guard-runs", "site-packages", "node_modules", "__pycache__", ".ipynb_checkpoints"),
    *("wandb", "mlruns", "lightning_logs", ".hydra", "checkpoint-[0-9]*", ".cache", ".*_cache"),
]
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
_SECRET_FILES = (
    *(".env", ".env.*", "*.env", ".netrc", ".pypirc", ".npmrc", ".git-credentials", "kaggle.json"),
    *("*.pem", "*.key", "id_rsa", "id_ecdsa", "id_ed25519", "credentials"),
    *(f"{stem}.{suffix}" for stem in ("credentials", "secrets") for suffix in ("json", "y*ml")),
    "secrets.toml",
)
_MAX_FOLDERS = 1000  # to pass to git as arguments; with more, git lists the whole tree

_SUBMODULE_MODE = "160000"
_MAX_FILE_BYTES = MIB
_MAX_READ_BYTES = 8 * MIB  # of committed and working files together
_MAX_FILES = 1000
_MAX_NAMES_LEFT_OUT = 200


def is_script(path: str) -> bool:
    """Whether the file is code, a shell script, or a build or requirements file."""
    return (
        is_code(path)
        or path.lower().endswith(_SCRIPT_SUFFIXES)
        or _name_matches(path, _SCRIPT_NAMES)
    )


def is_secret_file(path: str) -> bool:
    return _name_matches(path, _SECRET_FILES)


def _changed_since(path: Path, started_ns: int) -> bool:
    try:
        return path.lstat().st_ctime_ns > started_ns
    except OSError:
        return False


def _uncommitted_sources(
    repository: GitRepository, status: GitStatus, request: CaptureRequest, runs_dir: Path
) -> list[str]:
    """The paths for the diff: changed tracked files, untracked code, then untracked configs."""
    root = repository.root
    runs = _inside(root, [str(runs_dir)])
    data = _inside(root, request.inputs)
    named = _inside(root, [*(file.path for file in request.configs), *_programs(request)])

    @cache
    def is_environment(folder: str) -> bool:
        marked = any(os.path.exists(root / folder / mark) for mark in _ENVIRONMENT_MARKERS)
        return bool(folder) and (marked or is_environment(os.path.dirname(folder)))

    def in_project(path: str) -> bool:
        return not f"{path}/".startswith(runs) and not is_environment(os.path.dirname(path))

    def is_config(path: str) -> bool:
        # A file written since the start is the run's output, not its config.
        return (
            path.lower().endswith(CONFIG_AND_TEMPLATE_SUFFIXES)
            and not f"{path}/".startswith(data)
            and not _changed_since(root / path, request.started_ns)
        )

    folders = [p for p in status.untracked if p.endswith("/") and p not in data and in_project(p)]
    listed = repository.untracked_in(
        folders if len(folders) <= _MAX_FOLDERS else ["."], skipping=NOT_SOURCE
    )
    files = [p for p in status.untracked if not p.endswith("/")] + listed
    code = [p for p in files if f"{p}/" in named or p.endswith("/") or is_script(p)]
    untracked = filter(in_project, code + [p for p in files if is_config(p)])
    tracked = (path for path in status.changed if not f"{path}/".startswith(runs))
    return list(dict.fromkeys([*tracked, *untracked]))


def _programs(request: CaptureRequest) -> list[str]:
    return [os.path.join(request.cwd, word) for word in request.command[:1]]


def _inside(root: Path, paths: list[str]) -> tuple[str, ...]:
    """Those of `paths` that lie below `root`, relative to it and each ending in a slash."""
    prefix = os.path.realpath(root).rstrip("/") + "/"
    real = map(os.path.realpath, paths)
    return tuple(path.removeprefix(prefix) + "/" for path in real if path.startswith(prefix))


def _name_matches(path: str, patterns: tuple[str, ...]) -> bool:
    name = os.path.basename(path)
    return any(fnmatch(name, pattern) for pattern in patterns)


class RecordedCode(Struct):
    commit: str | None
    dirty: bool
    git: Git
    redactions: list[Redaction]


def record_if_in_git(
    run: RunFolder, request: CaptureRequest, redactor: Redactor
) -> RecordedCode | None:
    """As `record`. It also notes the secrets that the diff has shown."""
    if (root := repository_root(Path(request.cwd))) is None:
        return None
    known = set(redactor.known_values)
    found = record(run, request, root, redactor)
    fingerprints.note(run, set(redactor.known_values) - known)
    return found


def record(run: RunFolder, request: CaptureRequest, root: Path, redactor: Redactor) -> RecordedCode:
    """Describe the repository at `root`, and write inputs/uncommitted.diff if it is dirty."""
    repository = GitRepository(root)
    status = repository.status()
    paths = _uncommitted_sources(repository, status, request, run.runs_dir)
    code = RecordedCode(status.commit, False, Git(root=str(root), branch=status.branch), [])
    if url := repository.remote_url(status.branch):
        code.git.remote_url, keys = redactor.text(url)
        code.redactions += [Redaction(source="git_url", key=key) for key in keys]

    diff, included = _diff(repository, paths, code, redactor)
    code.dirty = bool(diff or code.git.left_out)
    code.git.changed = request.commit not in (None, status.commit) or any(
        _changed_since(root / path, request.started_ns)
        for path in paths[:_MAX_FILES]
        if not path.endswith("/")
    )
    if diff:
        file = run.inputs_dir / "uncommitted.diff"
        modes = (permissions.for_copy(root / path, run.path) for path in included)
        write_atomic(file, diff, mode=permissions.strictest(modes))
        code.git.diff, code.git.diff_sha256 = run.recorded(file), hashlib.sha256(diff).hexdigest()
    return code


def _diff(
    repository: GitRepository, paths: list[str], code: RecordedCode, redactor: Redactor
) -> tuple[bytes, set[str]]:
    """The redacted patch of `paths`, and the files in it. Others go into `git.left_out`."""
    considered = paths[:_MAX_FILES]
    entries = repository.entries(code.commit, considered) if code.commit else {}
    chosen = _within_budget(repository.root, considered, entries)
    contents = repository.contents([entries[path].blob for path in chosen if path in entries])
    patches, left_out = [], []
    for path in sorted(chosen):  # a first pass: an earlier file may have a secret without its name
        with suppress(OSError):
            if new := _working_version(repository.root / path):
                redactor.text(new.data.decode(errors="surrogateescape"), code=is_code(path))
    for path in sorted(considered):
        entry = entries.get(path)
        old = FileVersion(entry.mode, contents.get(entry.blob, b""), entry.blob) if entry else None
        try:
            if path in chosen:
                new = _working_version(repository.root / path)
                if not any(version and b"\0" in version.data for version in (old, new)):
                    file_patch, keys = patch.make(path, old, new, redactor)
                    patches.append(file_patch)
                    code.redactions += [
                        Redaction(source="git_diff", key=k, path=path) for k in keys
                    ]
                    continue
        except OSError:
            pass  # an unreadable file is left out
        if old and old.mode != _SUBMODULE_MODE and not os.path.lexists(repository.root / path):
            patches.append(patch.removal(path, old))
        else:
            left_out.append(path)
    code.git.left_out = (left_out + paths[_MAX_FILES:])[:_MAX_NAMES_LEFT_OUT]
    return b"".join(patches), set(considered).difference(left_out)


def _within_budget(root: Path, paths: list[str], entries: dict[str, GitEntry]) -> set[str]:
    """The files to read within the size limits, code first. Never a nested repository."""
    chosen, left_bytes = set(), _MAX_READ_BYTES
    for path in sorted(paths, key=lambda path: not is_script(path)):
        old_bytes = entries[path].size_bytes if path in entries else 0
        if old_bytes is None or is_secret_file(path) or os.path.exists(root / path / ".git"):
            continue
        try:
            new_bytes = (root / path).lstat().st_size
        except OSError:
            new_bytes = 0
        if max(old_bytes, new_bytes) <= _MAX_FILE_BYTES and old_bytes + new_bytes <= left_bytes:
            chosen.add(path)
            left_bytes -= old_bytes + new_bytes
    return chosen


def _working_version(path: Path) -> FileVersion | None:
    """The file or symlink in the working tree, or None if there is none."""
    try:
        mode = path.lstat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISLNK(mode):
        return FileVersion("120000", os.fsencode(os.readlink(path)))
    if stat.S_ISREG(mode):
        return FileVersion("100755" if mode & stat.S_IXUSR else "100644", path.read_bytes())
    return None
