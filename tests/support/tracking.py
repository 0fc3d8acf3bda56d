"""A run's checkpoint tracker on a thread, with real processes that write checkpoints."""

import json
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

from guard.checkpoints.tracker import Tracker
from guard.core import clock, procfs
from guard.runs import checkpoints
from guard.runs.messages import SaveActivity, WarningMessage
from guard.runs.records import Attempt, Manifest, Process, Search, Supervisor
from guard.runs.run import RunFolder
from guard.runs.writer import RunWriter

from support.waiting import wait_for

PRELUDE = """
import os, shutil, sys, time
from pathlib import Path
from support.checkpoint_files import *
def pause():
    print(flush=True)
    sys.stdin.readline()
"""
ENV = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}


def next_moment():
    """A stamp that is clearly later than every file so far, and earlier than every one to come."""
    moment_s = time.time() + 0.02
    wait_for(lambda: time.time() > moment_s + 0.015)
    return clock.stamp(moment_s)


class Writer:
    """A script that stops at each `pause()` until it is told to go on."""

    def __init__(self, code, cwd, args):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), *args]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, cwd=cwd, env=ENV, **pipes)
        self.process.stdout.readline()

    def go_on(self):
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()
        self.process.stdout.readline()

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Run:
    def __init__(self, cwd, name, args, search):
        self.cwd = cwd
        self.folder = RunFolder(cwd / "guard-runs" / f"20260101-000000__{name}__nogit")
        self.folder.output_dir.mkdir(parents=True)
        self.messages = []
        self.writers = []
        self._thread = None
        self.manifest = Manifest(
            run_id=self.folder.id,
            name=name,
            state="running",
            command=["python", "train.py", *map(str, args)],
            cwd=str(cwd),
            started_at=clock.stamp(),
            search=Search(**search),
        )
        self.new_attempt()

    def new_attempt(self):
        number, command = len(self.manifest.attempts) + 1, self.manifest.command
        attempt = Attempt(number=number, started_at=next_moment(), command=command)
        self.manifest.attempts.append(attempt)
        RunWriter(self.folder).write_manifest(self.manifest)

    def supervised_by(self, supervisor: Supervisor, pid):
        supervisor.process = Process(pid=pid, start_ticks=procfs.stat(pid).start_ticks)
        self.manifest.attempts[-1].supervisor = supervisor
        RunWriter(self.folder).write_manifest(self.manifest)

    def spawn(self, code, *args):
        self.writers.append(Writer(code, self.cwd, args))
        return self.writers[-1]

    def track(self):
        """Start the tracker, and wait for its first message."""
        self.tracker = self._tracker()
        count = len(self.messages)
        self._thread = threading.Thread(target=self.tracker.run, daemon=True)
        self._thread.start()
        wait_for(lambda: len(self.messages) > count)
        return self

    def finish(self, until=None):
        """End the attempt, with a tracker that only scans if none was started."""
        self.kill_writers()
        if self._thread:
            self.tracker.finish()
            self._thread.join()
            self._thread = None
        else:
            tracker = self._tracker(until)
            tracker.finish()
            tracker.run()
        assert "checkpoint_tracking" not in self.warnings(), self.warnings()
        if self.folder.path.exists():
            self.manifest.attempts[-1].ended_at = clock.stamp()
            RunWriter(self.folder).write_manifest(self.manifest)
        return self.checkpoints()

    def close(self):
        self.kill_writers()
        if self._thread:
            self.tracker.finish()
            self._thread.join()

    def kill_writers(self):
        while self.writers:
            writer = self.writers.pop()
            if writer.process.returncode is None:
                writer.kill()

    def checkpoints(self):
        return checkpoints.read_checkpoints(self.folder)

    def wait_count(self, count):
        return wait_for(lambda: len(found := self.checkpoints()) >= count and found)

    def table(self, *fields):
        """Each version's path from the working directory, with these fields."""
        rows = ((self.relative(c), *(getattr(c, f) for f in fields)) for c in self.checkpoints())
        return [row if fields else row[0] for row in rows]

    def relative(self, checkpoint):
        return checkpoint.path.removeprefix(f"{self.cwd}/")

    def sent(self, kind):
        return [message for message in self.messages if isinstance(message, kind)]

    def savings(self):
        return [message.active for message in self.sent(SaveActivity)]

    def warnings(self):
        return {message.kind: message.message for message in self.sent(WarningMessage)}

    def check_sums(self):
        """How many files `sha256sum -c` finds to be right; it must find none wrong."""
        command = ["sha256sum", "--strict", "-c", "SHA256SUMS"]
        done = subprocess.run(command, cwd=self.folder.path, capture_output=True, check=True)
        return done.stdout.count(b": OK\n")

    def in_namespace(self, setup, code):
        """Run `code` beside a tracker in a user namespace of its own. Returns what it prints."""
        script = PRELUDE + _BESIDE_A_TRACKER + textwrap.dedent(code)
        shell = ["sh", "-ec", f'{setup}\nexec "$@"', "sh"]
        command = ["unshare", "-Urm", *shell, sys.executable, "-c", script, self.folder.path]
        return json.loads(subprocess.check_output(command, cwd=self.cwd, env=ENV))

    def _tracker(self, until=None):
        def pids():
            return [writer.process.pid for writer in self.writers]

        return Tracker(
            self.folder, self.manifest, pids=pids, notify=self.messages.append, until=until
        )


_BESIDE_A_TRACKER = """
import json, threading
from guard.runs.messages import CheckpointRecorded, WarningMessage
from guard.checkpoints.tracker import Tracker
from guard.runs.run import RunFolder
from guard.runs.checkpoints import read_checkpoints
from support.waiting import wait_for
run, messages = RunFolder(Path(sys.argv[1])), []
tracker = Tracker(run, run.read_manifest(), pids=list, notify=messages.append)
thread = threading.Thread(target=tracker.run, daemon=True)
def sent(kind):
    return [message for message in messages if isinstance(message, kind)]
def report():
    tracker.finish()
    thread.join()
    names = [os.path.basename(c.path) for c in read_checkpoints(run)]
    print(json.dumps({"warnings": [t.kind for t in sent(WarningMessage)], "recorded": names}))
"""
