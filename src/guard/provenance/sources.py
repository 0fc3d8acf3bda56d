"""Which of a repository's uncommitted files are the run's source."""

import os
from fnmatch import fnmatch
from functools import cache
from pathlib import Path

from guard.provenance.opening import Request
from guard.provenance.redaction import is_code
from guard.provenance.repository import Repository, Status

_SCRIPT_SUFFIXES = (".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".cmake", ".mk")
_SCRIPT_NAMES = ("Makefile", "Dockerfile", "CMakeLists.txt", "requirements*.txt", "*.lock")
_CONFIG_SUFFIXES = (
    *(".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet"),
    *(".jinja", ".j2"),
)
_NOT_SOURCE = [
    *("guard-runs", "site-packages", "node_modules", "__pycache__", ".ipynb_checkpoints"),
    *("wandb", "mlruns", "lightning_logs", ".hydra", "checkpoint-[0-9]*", ".cache", ".*_cache"),
]
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_SECRET_FILES = (
    *(".env", ".env.*", "*.env", ".netrc", ".pypirc", ".npmrc", ".git-credentials", "kaggle.json"),
    *("*.pem", "*.key", "id_rsa", "id_ecdsa", "id_ed25519", "credentials"),
    *(f"{stem}.{suffix}" for stem in ("credentials", "secrets") for suffix in ("json", "y*ml")),
    "secrets.toml",
)
_MAX_FOLDERS = 1000  # that are named to git; beyond that, it lists the whole tree


def is_script(path: str) -> bool:
    return is_code(path) or path.lower().endswith(_SCRIPT_SUFFIXES) or _named(path, _SCRIPT_NAMES)


def is_secret_file(path: str) -> bool:
    return _named(path, _SECRET_FILES)


def changed_since(path: Path, opened_ns: int) -> bool:
    try:
        return path.lstat().st_ctime_ns > opened_ns
    except OSError:
        return False


def uncommitted(
    repository: Repository, status: Status, request: Request, runs_dir: Path
) -> list[str]:
    """Tracked files that changed, then untracked code, then untracked configs."""
    root = repository.root
    runs = _inside(root, [str(runs_dir)])
    data = _inside(root, request.inputs)
    named = _inside(root, [*(file.path for file in request.configs), *_programs(request)])

    @cache
    def is_environment(folder: str) -> bool:
        marked = any(os.path.exists(root / folder / mark) for mark in _ENVIRONMENT_MARKS)
        return bool(folder) and (marked or is_environment(os.path.dirname(folder)))

    def in_project(path: str) -> bool:
        return not f"{path}/".startswith(runs) and not is_environment(os.path.dirname(path))

    def is_config(path: str) -> bool:
        # One written since the start is the run's own output.
        return (
            path.lower().endswith(_CONFIG_SUFFIXES)
            and not f"{path}/".startswith(data)
            and not changed_since(root / path, request.opened_ns)
        )

    folders = [p for p in status.untracked if p.endswith("/") and p not in data and in_project(p)]
    listed = repository.untracked_in(
        folders if len(folders) <= _MAX_FOLDERS else ["."], skipping=_NOT_SOURCE
    )
    files = [p for p in status.untracked if not p.endswith("/")] + listed
    code = [p for p in files if f"{p}/" in named or p.endswith("/") or is_script(p)]
    untracked = filter(in_project, code + [p for p in files if is_config(p)])
    tracked = (path for path in status.changed if not f"{path}/".startswith(runs))
    return list(dict.fromkeys([*tracked, *untracked]))


def _programs(request: Request) -> list[str]:
    return [os.path.join(request.cwd, word) for word in request.command[:1]]


def _inside(root: Path, paths: list[str]) -> tuple[str, ...]:
    """Those of `paths` that lie below `root`, relative to it and each ending in a slash."""
    prefix = os.path.realpath(root).rstrip("/") + "/"
    real = map(os.path.realpath, paths)
    return tuple(path.removeprefix(prefix) + "/" for path in real if path.startswith(prefix))


def _named(path: str, patterns: tuple[str, ...]) -> bool:
    name = os.path.basename(path)
    return any(fnmatch(name, pattern) for pattern in patterns)
