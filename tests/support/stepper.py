"""A trainer without torch, which drives guard's agent as a framework's module does.

It notes each step in steps.txt. Files in its directory steer it. `wait-N` holds it within step N,
and `crash-N` makes it fail there once. `end` ends it before its next step. When it saves
a snapshot, `nan` and `tear` spoil that, `no-space` fails it, and `stick` holds it half-way.
At a resume, `refuse` and `inexact` make it say so.
"""

import os
import signal
import subprocess

from support.trainers import script
from support.waiting import wait_for

SET_UP = """
import argparse, errno, json, struct
from _guard_agent import kept_files, resume, trainer
from support.checkpoint_files import write_torch

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--framework")
parser.add_argument("--problem")
parser.add_argument("--resume")
args, _ = parser.parse_known_args()
this, done = trainer.this, 0

def step_in(path):
    data = Path(path).read_bytes()
    return struct.unpack_from("<i", data, data.index(b"stepJ") + 5)[0]

def write(folder):
    path = Path(folder, "snapshot.pt")
    save(path, step=this.step, **({"nan": True} if os.path.exists("nan") else {}))
    if os.path.exists("tear"):
        os.truncate(path, 500)
    if os.path.exists("no-space"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    while os.path.exists("stick"):
        note("stuck")
        time.sleep(0.02)
    return {"entry": "snapshot.pt", "inexact_because": []}

def after_step(step):
    pass
"""

LOOP = """
if args.resume:
    done = step_in(args.resume)
elif part := resume.take_part():
    if os.path.exists("refuse"):
        resume.refuse("its loop has changed")
    done = step_in(part["folder"] + "/snapshot.pt")
    resume.finish(part, done, ["a generator was not saved"] if os.path.exists("inexact") else [])
elif resume.plan.get("checkpoint"):
    kept_files.put_back(())
    done = step_in(resume.plan["checkpoint"])
    resume.finish(None, done, ["the data's position is not in it"])
this.step = done
this.begin(args.framework, args.problem)
this.framework = "stepper"  # or its part would be taken for that of a loop of torch's
this.done_fraction = lambda: this.step / args.steps
for step in range(done + 1, args.steps + 1):
    while os.path.exists(f"wait-{step}"):
        note("waiting", os.getpid())
        time.sleep(0.02)
    if os.path.exists(f"crash-{step}"):
        os.remove(f"crash-{step}")
        sys.exit(3)
    if os.path.exists("end"):
        break
    time.sleep(0.02)
    with open("steps.txt", "a") as file:
        print(step, file=file)
    this.count_step()
    after_step(step)
    if this.is_snapshot_due():
        this.save(write)
note("done")
"""


def stepper(project, set_up="", *steering):
    """`set_up` is code to run before the loop. It may define `after_step(step)`."""
    for name in steering:
        project.write(name)
    return script(project, SET_UP + set_up + LOOP)


def steps(project):
    path = project.path / "steps.txt"
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def train(project, *command):
    """Start guard with this command, and wait until the script has taken three more steps."""
    before = len(steps(project))
    guard = project.start(*command, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: len(steps(project)) >= before + 3 or guard.poll() is not None)
    assert guard.poll() is None, guard.communicate()[1]
    wait_for(lambda: project.status().get("state") == "running")
    return guard


def stop(project, guard):
    """Run `guard stop`, and return what the run's own guard has said."""
    project.guard("stop")
    return guard.communicate()[1]


def finish(project, *arguments, expect=0):
    """Resume the run, which then ends before its next step."""
    project.write("end")
    try:
        return project.guard("resume", *arguments, expect=expect)
    finally:
        os.remove(project.path / "end")


def kill_everything(project):
    for process in project.processes():
        process.send_signal(signal.SIGSTOP)
    project.close()


def snapshot_folders(project):
    folder = project.latest / "snapshots"
    return sorted(os.listdir(folder)) if folder.exists() else []
