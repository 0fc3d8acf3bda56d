"""A project whose commands reach the W&B stand-in, and nothing else."""

import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support.waiting import paths_in
from support.wandb_server import WandbServer


@contextmanager
def serving(project):
    server = WandbServer()
    # Not under pytest's folder, whose name is too long for the SDK's Unix socket.
    temporary = Path(tempfile.mkdtemp())
    (home := project.path.parent / "home").mkdir()
    for name in [n for n in project.env if n.startswith("WANDB_") or n.lower().endswith("_proxy")]:
        del project.env[name]
    project.env |= server.environment(home) | {"TMPDIR": str(temporary)}
    try:
        yield server
        assert not server.strays, server.strays
    finally:
        project.close()
        server.close()
        shutil.rmtree(temporary)


def leftovers(project):
    """Processes, temporary files and caches."""
    folders = (project.env[name] for name in ("TMPDIR", "HOME", "XDG_CACHE_HOME"))
    files = [p for f in folders for p in paths_in(f) if "wandb" in str(p.relative_to(f))]
    return project.processes() + files


def files_with(folder, text):
    return [p for p in folder.rglob("*") if p.is_file() and text.encode() in p.read_bytes()]
