"""Stopping and resuming plain PyTorch loops, with guard itself or, many times faster, without."""

import atexit
import json
import multiprocessing
import os
import runpy
import shutil
import subprocess
import sys
import textwrap
import time
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from guard.agent import protocol

from support.waiting import wait_for

TWO_RANKS = "torchrun", "--standalone", "--nproc-per-node", "2", "train.py"

PRELUDE = """\
import copy, itertools, random
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from ticks import finish, tick

torch.manual_seed(0), np.random.seed(0), random.seed(0)
x = torch.randn(24, 4)
data = TensorDataset(x)

def make():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 4))

def loss_of(model, batch):
    loss = (model(batch) - batch).square().mean()
    tick(loss.item())
    return loss
"""

ONE_MODEL = """
model = make()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)

def step(batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()
"""

_AGENT = Path(protocol.__file__).parent


def write_script(folder, *parts):
    """Write train.py, and return the folder that it must be able to import `ticks` from."""
    library = folder.parent / "site-packages"
    library.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("ticks.py"), library)
    (folder / "train.py").write_text("".join(map(textwrap.dedent, parts)))
    return library


def take_ticks(folder):
    """What each rank has noted since this was last called."""
    files = sorted(folder.glob("ticks*.txt"))
    ticks = [file.read_text().splitlines() for file in files]
    for file in files:
        file.unlink()
    return ticks


def bare(project, script, *command):
    """Write train.py, and give the ticks of running it without guard."""
    project.env["PYTHONPATH"] = str(write_script(project.path, PRELUDE, script))
    subprocess.run(command or ["python", "train.py"], cwd=project.path, env=project.env, check=True)
    return take_ticks(project.path)


def stop_at(project, tick, *command):
    """Run guard with this command, and `guard stop` it at that tick. Returns what guard said."""
    project.write("stop-at", str(tick))
    guard = project.start(*command, stderr=subprocess.PIPE, text=True)
    wait_for(lambda: (project.path / "waiting").exists() or guard.poll() is not None, 200)
    assert guard.poll() is None, guard.communicate()[1]
    (project.path / "waiting").unlink()
    project.guard("stop")
    return guard.communicate()[1]


def check_two_stops(project, script, command, ticks):
    """A run that is stopped at both ticks, and resumed, ends as one that ran without guard."""
    expected = bare(project, script, *command)
    assert "no work is lost" in stop_at(project, ticks[0], "exec", *command or ["train.py"])
    stop_at(project, ticks[1], "resume")
    assert "exactly" in project.guard("resume", "--exact").stderr
    assert take_ticks(project.path) == expected
    manifest = project.manifest()
    assert [attempt["exact"] for attempt in manifest["attempts"]] == [None, True, True]
    assert (manifest["state"], manifest["warnings"]) == ("completed", [])


class ForkedRun:
    """Attempts at train.py in forks of a Python that has imported torch, which takes seconds.

    The agent is real. This class plays guard's part of agent/protocol.py.
    """

    def __init__(self, folder):
        self.folder, self._home = folder, folder.parent / "attempts"
        self._since_ns = time.time_ns() - 10**7
        self._attempts = self._ended_ns = self._last_step = 0
        self.snapshot = None
        self.reports = []  # of the newest attempt
        self.inexact_because = []  # of all of them

    def bare(self, *arguments):
        """The ticks of a run with no agent."""
        assert self._wait(self._start(None, arguments)) == 0
        return take_ticks(self.folder)

    def attempt(self, *arguments, stop_at=None, patience_s=30, exact=False):
        """Start, or resume if there is a snapshot. Returns the exit status; None after a stop."""
        self._attempts += 1
        agent = self._home / str(self._attempts)
        agent.mkdir(parents=True)
        if self.snapshot:
            time.sleep(0.02)  # a file's time is coarse
            plan = {"snapshot": str(self.snapshot), "kept": str(agent / "kept"), "exact": exact}
            plan |= {"since_ns": self._since_ns, "changed": []}
            plan |= {"until_ns": self._ended_ns, "last_step": self._last_step}
            (agent / protocol.PLAN).write_text(json.dumps(plan))
        if stop_at is not None:
            (self.folder / "stop-at").write_text(str(stop_at))
        process, waiting = self._start(agent, arguments), self.folder / "waiting"
        wait_for(lambda: waiting.exists() or not process.is_alive(), 200)
        is_stopped = waiting.exists() and self._stop(process, agent, patience_s)
        status = self._wait(process)
        (self.folder / "stop-at").unlink(missing_ok=True)
        self.reports, self._ended_ns = _reports(agent), time.time_ns()
        for progress in agent.glob(f"*{protocol.PROGRESS_SUFFIX}"):
            self._last_step = max(self._last_step, json.loads(progress.read_text())["step"])
        assert not self.said("off", "traceback"), self.said("off", "traceback")[0]
        for reasons in self.said("resumed", "inexact_because"):
            self.inexact_because += reasons
        self.inexact_because += self.said("inexact", "because")
        return None if is_stopped else status

    def said(self, kind, field):
        return [report[field] for report in self.reports if report["kind"] == kind]

    def _start(self, agent, arguments):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo", "numpy.random", "tqdm"])
        process = context.Process(None, _run, "MainProcess", (self.folder, agent, arguments))
        process.start()
        return process

    def _wait(self, process):
        process.join(200)
        process.kill()
        return process.exitcode

    def _stop(self, process, agent, patience_s):
        def answers():
            return [report for report in _reports(agent) if report["kind"] == "answer"]

        (self.folder / "waiting").unlink()
        request = {"id": "1", "pids": [process.pid], "folder": str(agent / "snapshot")}
        request |= {"hold": True, "signal": "TERM", "patience": patience_s}
        (agent / protocol.REQUEST).write_text(json.dumps(request))
        os.kill(process.pid, protocol.REQUEST_SIGNAL)
        wait_for(lambda: answers() or not process.is_alive(), 200)
        if not answers() or answers()[0]["problem"]:
            assert not any(answer["traceback"] for answer in answers()), answers()[0]["traceback"]
            return False
        self.snapshot = agent / "snapshot"
        os.killpg(process.pid, 9)
        return True


def _reports(agent):
    files = agent.glob(f"*{protocol.REPORTS_SUFFIX}")
    return [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]


def _run(folder, agent, arguments):
    os.setsid()
    os.chdir(folder)
    sys.argv = ["train.py", *arguments]
    sys.path[:0] = [str(folder), str(folder.parent / "site-packages")]
    multiprocessing.set_start_method("fork", force=True)
    sys.modules["torch"].set_num_threads(1)
    sys.modules["torch"].seed()
    for name in [name for name in sys.modules if name.startswith(("support", "__mp_main__"))]:
        del sys.modules[name]  # they are no part of the script's project
    if agent:
        os.environ[protocol.FOLDER_VARIABLE] = str(agent)
        spec = spec_from_file_location("sitecustomize", _AGENT / "site" / "sitecustomize.py")
        sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    # Nor is this frame, so the script runs as a function of a library's would call it.
    multiprocessing.util.Finalize(None, atexit._run_exitfuncs, exitpriority=0)
    multiprocessing.util.Finalize(None, runpy.run_path, ("train.py", None, "__main__"), None, 1)
