"""Real repositories, and provenance gathered as the supervisor's helper gathers it."""

import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

from guard.core import jsonio
from guard.provenance.capture import capture
from guard.provenance.startup import CaptureRequest, StartupFacts
from guard.runs.messages import WarningMessage
from guard.runs.run import RunFolder

_SETTINGS = ("user.name=test", "user.email=test@example.com", "commit.gpgsign=false")


def git(folder, *args):
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    done = subprocess.run(["git", *settings, *args], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def commit(folder, files, *init_options):
    write(folder, files)
    git(folder, "init", "-q", "-b", "main", *init_options)
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "--allow-empty", "-m", "Add files")
    return git(folder, "rev-parse", "HEAD")


def gathered(cwd, *command, configs=(), inputs=(), python=None, meanwhile=None, until=None):
    """The manifest's fields as attributes. `until` stops at the first patch with that field."""
    opening = StartupFacts(list(command or ["train.py"]), cwd, configs=[*configs], inputs=[*inputs])
    request = jsonio.decode(jsonio.encode(opening.request(python)), CaptureRequest)
    (cwd / "guard-runs").mkdir(exist_ok=True)
    run = RunFolder(Path(tempfile.mkdtemp(dir=cwd / "guard-runs")))
    if meanwhile:
        meanwhile()
    fields, notices = {}, []
    for patch in capture(run, request, notices.append):
        fields |= patch
        if until in patch:
            break
    (run.path / "manifest.json").write_bytes(jsonio.encode([opening.command, fields, notices]))
    troubles = [notice.message for notice in notices if isinstance(notice, WarningMessage)]
    return SimpleNamespace(**fields, run=run, notices=notices, troubles=troubles)


def files_holding(secret, folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if secret.encode() in path.read_bytes()]


def rewrite(path, text):
    """Write until the ctime, which moves in ticks, is past the present moment."""
    now_ns = time.time_ns()
    while True:
        path.write_text(text)
        if path.stat().st_ctime_ns > now_ns:
            return
