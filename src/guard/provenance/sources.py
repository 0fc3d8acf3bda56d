"""Which files are a job's code and configs, and whether they have changed."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from zlib import crc32

from guard.agent.pinned import located
from guard.agent.project import is_installed
from guard.command.parse import parse_command
from guard.core.errors import GuardError
from guard.core.paths import repository_root, shown, within
from guard.core.units import MIB, format_size
from guard.provenance.code import (
    CONFIG_AND_TEMPLATE_SUFFIXES,
    NOT_SOURCE,
    is_script,
    is_secret_file,
)
from guard.provenance.git import GitRepository
from guard.provenance.secret_names import words
from guard.provenance.startup import CONFIG_WORDS, MAX_CONFIG_BYTES, CaptureRequest
from guard.watch.walk import SkipList, Walk

_WALKED_ENTRIES = 100_000  # a project may hold a dataset; what git tracks is found in any case
_MAX_CONFIGS_IN_A_FOLDER = 200  # more are a dataset's labels
_DATA_FOLDERS = ("data", "dataset", "datasets")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")  # a config beside these describes them
_SETTINGS_WORDS = {*CONFIG_WORDS, "params", "settings", "options", "args"}
_MAX_CODE_BYTES = 8 * MIB  # in one file
_MAX_FILES, _MAX_TOTAL_BYTES = 20_000, 256 * MIB


def source_files(requests: list[CaptureRequest], runs_dir: Path) -> list[str]:
    """The `located` paths of these jobs' code and configs. Raises GuardError if there is too much.

    That is what their commands name, and what is in the projects of their folder and their scripts.
    """
    cwd = Path(requests[0].cwd)
    programs = {program for one in requests for program in parse_command(one.command).programs}
    scripts = {located(str(cwd / name)) for name in programs if is_script(name)}
    named = scripts | {located(file.path) for one in requests for file in one.configs}
    folders = {cwd, *(Path(script).parent for script in scripts if not is_installed(script))}
    data = {os.path.realpath(path) for one in requests for path in one.inputs}
    found: set[str] = set()
    for root in {repository_root(folder) or folder for folder in folders}:
        found.update(_in_project(root, runs_dir, data))
    paths = (p for p in named | found if not any(within(p, folder) for folder in data))
    sizes = {path: size for path in paths if (size := _size_if_source(path)) is not None}
    if len(sizes) > _MAX_FILES or sum(sizes.values()) > _MAX_TOTAL_BYTES:
        raise GuardError(
            f"the project has over {_MAX_FILES:,} files or {format_size(_MAX_TOTAL_BYTES)} of code "
            "and configs; name its datasets with --input"
        )
    return sorted(sizes)


def _in_project(root: Path, runs_dir: Path, data: set[str]) -> Iterator[str]:
    """All code, even if git ignores it, and the configs that are neither ignored nor data."""

    def is_other(folder: str) -> bool:
        return folder in data or any(fnmatch(os.path.basename(folder), p) for p in NOT_SOURCE)

    walk, skip_list = Walk([str(root)], budget=_WALKED_ENTRIES), SkipList(runs_dir, also=is_other)
    paths = {entry.path for entry in walk.files(skip_list, follow_links=True)}
    weights = {os.path.dirname(path) for path in paths if path.endswith(_WEIGHTS)} - {str(root)}
    configs = {
        path
        for path in paths
        if _is_config(name := os.path.relpath(path, root))
        if name.partition("/")[0] not in ("..", *_DATA_FOLDERS)
        and os.path.dirname(path) not in weights
    }
    if os.path.exists(root / ".git"):
        tracked, ignored = _ask_git(root)
        paths |= {str(root / name) for name in tracked}
        configs = {path for path in configs if ignored.isdisjoint(_with_parents(path))}
        configs |= {str(root / name) for name in tracked if _is_config(name)}
    counts = Counter(map(os.path.dirname, configs))
    few = (path for path in configs if counts[os.path.dirname(path)] <= _MAX_CONFIGS_IN_A_FOLDER)
    for path in (*filter(is_script, paths), *few):
        if not (is_secret_file(path) or path.endswith(".ipynb")):
            yield located(path)


def _ask_git(root: Path) -> tuple[list[str], set[str]]:
    """The names that it tracks, and the paths of the files and folders that it ignores."""
    git = GitRepository(root)
    ignored = git.listed("ls-files", "-z", "-oi", "--exclude-standard", "--directory")
    return git.listed("ls-files", "-z", "--recurse-submodules"), {str(root / n) for n in ignored}


def _with_parents(path: str) -> list[str]:
    return [path, *map(str, Path(path).parents)]


def _is_config(name: str) -> bool:
    """JSON is as often data or results, so its path must say that it is a config."""
    if name.lower().endswith(".json"):
        return not _SETTINGS_WORDS.isdisjoint(words(name))
    return name.lower().endswith(CONFIG_AND_TEMPLATE_SUFFIXES)


def _size_if_source(path: str) -> int | None:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return None
    size_bytes = os.path.getsize(path)
    return (
        size_bytes
        if size_bytes <= (_MAX_CODE_BYTES if is_script(path) else MAX_CONFIG_BYTES)
        else None
    )


def checksums(paths: Iterable[str]) -> dict[str, int]:
    """Of those that can be read."""
    found = {}
    for path in paths:
        with suppress(OSError):
            found[path] = crc32(Path(path).read_bytes())
    return found


def changed_since(earlier: Mapping[str, int]) -> list[str]:
    """The files whose `checksums` are no longer these, as a message shows them."""
    return sorted(shown(path) for path, _ in earlier.items() - checksums(earlier).items())
