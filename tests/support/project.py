"""A user's project folder, and the real `guard` command run in it."""

import json
import os
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil

from support.waiting import wait_for

BIN = Path(sys.executable).parent
GUARD = str(BIN / "guard")
ROOT = Path(__file__).parents[2]


class Project:
    def __init__(self, home):
        self.path = home / "project"
        self.path.mkdir()
        self.runs_dir = self.path / "guard-runs"
        self._home = home
        self._started = []
        inherited = ("GUARD_", "CUDA_", "CONDA_", "NOTIFY_", "WATCHDOG_", "DBUS_", "XDG_", "PYTHON")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(inherited)} | {
            "VIRTUAL_ENV": sys.prefix,
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "XDG_CONFIG_HOME": str(home / "config"),
            "XDG_CACHE_HOME": str(home / "cache"),
            "XDG_STATE_HOME": str(home / "state"),
            "TEST_PROJECT": str(home),
            "OMP_NUM_THREADS": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def write(self, name, text=""):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def guard(self, *args, expect=0, **popen):
        """Run guard to its end, and check its exit status unless `expect` is None."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = self.start(*args, **pipes | popen)
        out, err = process.communicate(timeout=200)
        assert expect in (None, process.returncode), f"exit {process.returncode}: {out}{err}"
        return subprocess.CompletedProcess(process.args, process.returncode, out, err)

    def json(self, *args, **options):
        return json.loads(self.guard(*args, "--json", **options).stdout)

    def start(self, *args, **popen):
        """Start guard in the background. Its output is the test's unless `popen` says otherwise."""
        defaults = {"cwd": self.path, "env": self.env, "stdin": subprocess.DEVNULL}
        command = [GUARD, *map(str, args)]
        self._started.append(subprocess.Popen(command, start_new_session=True, **defaults | popen))
        return self._started[-1]

    @property
    def latest(self):
        return (self.runs_dir / "latest").resolve()

    def record(self, name, run=None):
        """A JSON file of the newest run, or the whole lines of a JSON Lines one; empty if none."""
        path = (run or self.latest) / name
        if name.endswith(".jsonl"):
            lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
            return [json.loads(line) for line in lines]
        return json.loads(path.read_bytes()) if path.exists() else {}

    def manifest(self, run=None):
        return self.record("manifest.json", run)

    def status(self, run=None):
        return self.record("status.json", run)

    def wait_state(self, state):
        return wait_for(lambda: (status := self.status()).get("state") == state and status)

    def wait_file(self, name):
        return wait_for(lambda: (self.path / name).exists() and self.path / name)

    def processes(self):
        """Everything alive that this project's commands started, wherever it has gone."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_PROJECT") == str(self._home):
                    found.append(process)
        return found

    def close(self):
        while leftovers := self.processes():
            for process in leftovers:
                with suppress(psutil.Error):
                    process.kill()
        for process in self._started:
            process.wait()
