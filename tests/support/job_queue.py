"""Driving a test project's queue and daemon, with cheap shell jobs."""

import json
import os
import signal
import uuid
from pathlib import Path

from msgspec.structs import replace

from guard.core import procfs
from guard.daemon.queue import Queue
from guard.daemon.status import read_status
from guard.runs.state import state_folder
from guard.runs.writer import RunWriter

from support.nvml import Cards
from support.waiting import wait_for

# Adds a line to NAME.starts, and lasts until NAME.end holds its exit status.
_JOB = """
echo "$CUDA_VISIBLE_DEVICES" >> "$0.starts"
until [ -s "$0.end" ]; do sleep 0.1; done
exit "$(cat "$0.end")"
"""


class UniqueCards(Cards):
    """Stand-in GPUs with random UUIDs, since a daemon also sees the runs of parallel tests."""

    def __init__(self, project, tmp_path, count=1):
        super().__init__(project, tmp_path, count)
        self.uuids = [f"GPU-{uuid.uuid4()}" for _ in range(count)]
        for number, name in enumerate(self.uuids, 1):
            self._devices[number]["uuid"] = name
        self._publish()


class QueueHarness:
    """Starts the daemon, and submits and inspects jobs by name."""

    def __init__(self, project):
        self.project = project
        self.state = Path(project.env["XDG_STATE_HOME"], "guard", state_folder().name)
        self.queue = Queue(self.state)
        self._log = project.path.parent / "daemon.log"
        self.ids = {}

    def start_daemon(self, *options, **popen):
        with self._log.open("ab") as log:
            self.daemon = self.project.start("daemon", *options, stderr=log, **popen)
        wait_for(lambda: self.daemon.poll() is not None or self.status())
        assert self.daemon.poll() is None, self.log

    def kill_daemon(self):
        os.killpg(self.daemon.pid, signal.SIGKILL)
        self.daemon.wait()

    def lose_power(self):
        """Simulate a power cut: kill every process at once, and change the recorded boot ids."""
        for process in self.project.processes():
            if "guard" in " ".join(procfs.command_line(process.pid)[:4]):
                process.suspend()
        self.project.close()
        for entry in self.queue.entries():
            if entry.start:
                self.queue.save(replace(entry, start=replace(entry.start, boot_id="another")))
                manifest = entry.run.read_manifest()
                manifest.attempts[-1].supervisor.boot_id = "another"
                RunWriter(entry.run).write_manifest(manifest)

    def status(self):
        return read_status(self.state)

    @property
    def log(self):
        return self._log.read_text()

    def submit(self, name, *options, command=None, **popen):
        command = command or ["sh", "-c", _JOB, name]
        done = self.project.guard("submit", "--name", name, *options, *command, **popen)
        self.ids[name] = done.stdout.strip()
        return done

    def folder(self, name):
        return self.project.runs_dir / self.ids[name]

    def manifest(self, name):
        return json.loads((self.folder(name) / "manifest.json").read_bytes())

    def wait_state(self, name, state):
        return wait_for(lambda: (found := self.manifest(name))["state"] == state and found)

    def wait_reason(self, name, words):
        return wait_for(lambda: words in str(self.manifest(name)["reason"]))

    def starts(self, name):
        """The job's CUDA_VISIBLE_DEVICES at each of its starts."""
        file = self.project.path / f"{name}.starts"
        return file.read_text().splitlines() if file.exists() else []

    def wait_start(self, name):
        return wait_for(lambda: self.starts(name))[0]

    def end(self, name, status=0):
        self.project.write(f"{name}.end", str(status))

    def wait_empty(self):
        wait_for(lambda: not self.queue.entries())

    def order(self):
        return [entry.name for entry in self.queue.entries()]
