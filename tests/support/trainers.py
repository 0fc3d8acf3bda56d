"""Tiny trainers that start at once, and ways to look at their processes."""

import textwrap
from contextlib import suppress
from pathlib import Path

import psutil

from guard.core import procfs

from support.waiting import wait_for

_PRELUDE = f"""
import os, signal, subprocess, sys, time
from pathlib import Path
sys.path.insert(0, {str(Path(__file__).parents[1])!r})

def note(name, text=""):
    draft = name + ".part" + str(os.getpid())  # two runs may note the same
    Path(draft).write_text(str(text))
    os.replace(draft, name)

def until(name):
    while not os.path.exists(name):
        time.sleep(0.02)

def save(path, **options):
    from support.checkpoint_files import write_torch
    write_torch(path, optimizer=True, **options)

def spawn(then=lambda: None):
    pid = os.fork()
    if pid == 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        then()
        until("end")
        os._exit(0)
    return pid
"""

IDLE = """
note("ready", os.getpid())
until("end")
"""

# Saves on SIGTERM, if its worker is still there, as a DataLoader's would have to be.
SAVER = """
worker = spawn()
def on_term(*_):
    print("saving")
    time.sleep(0.3)
    assert os.waitpid(worker, os.WNOHANG) == (0, 0)
    save("last.pt", step=7)
    os._exit(0)
signal.signal(signal.SIGTERM, on_term)
note("ready", os.getpid())
until("end")
"""

STUBBORN = """
signal.signal(signal.SIGTERM, lambda *_: note("asked"))
note("ready", os.getpid())
until("end")
"""

# A worker, one in its own session, and a daemon whose parent is gone.
FAMILY = """
spawn()
spawn(os.setsid)
os.waitpid(spawn(lambda: (os.setsid(), spawn(), os._exit(0))), 0)
note("ready", os.getpid())
until("end")
"""


def script(project, body, name="train.py"):
    """Write a script that can use the prelude's `note`, `until`, `save` and `spawn`."""
    project.write(name, _PRELUDE + textwrap.dedent(body))
    return name


def start(project, body, *options, **popen):
    """Run such a script under guard, and wait until it has noted "ready"."""
    guard = project.start("exec", *options, script(project, body), **popen)
    project.wait_file("ready")
    wait_for(project.status)
    return guard


def finish(project, guard):
    """Let the script end, and check that nothing got in its way."""
    project.write("end")
    assert guard.wait() == 0
    assert project.manifest()["state"] == "completed"


def job(project):
    """The script's processes, wherever they have gone."""
    found = []
    for process in project.processes():
        with suppress(psutil.Error):
            if "GUARD_MARK" in process.environ():
                found.append(process)
    return found


def helper(project, argument):
    """Wait for the process of guard's that has this among its arguments."""
    return wait_for(
        lambda: [p for p in project.processes() if argument in procfs.command_line(p.pid)]
    )[0]


def frozen(project):
    """For each of the script's processes, whether it is stopped."""
    states = []
    for process in job(project):
        with suppress(psutil.Error):
            states.append(process.status() == psutil.STATUS_STOPPED)
    return states


def wait_frozen(project):
    wait_for(lambda: (states := frozen(project)) and all(states))


def wait_thawed(project):
    wait_for(lambda: not any(frozen(project)))


def wait_warning(project, words):
    return wait_for(lambda: [w for w in project.manifest().get("warnings", []) if words in w])


def keeper(project):
    return psutil.Process(project.status()["pid"]).parent()


def outcome(project):
    manifest = project.manifest()
    return manifest["state"], (manifest["reason"] or {}).get("kind")


def events(project):
    return [event["event"] for event in project.record("events.jsonl")]


def good_steps(project):
    return [c["step"] for c in project.manifest()["checkpoints"] if c["state"] == "intact"]


def wait_statuses(project, count=2):
    """Wait until guard has published that many more statuses, and so has looked again."""
    for _ in range(count):
        seen = project.status()["time"]
        wait_for(lambda seen=seen: project.status()["time"] != seen)
