"""What the supervisor's benchmarks share. They borrow the tests' project and stand-in GPU."""

import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.project import Project

MIB = 1 << 20
SILENT = {"stdin": DEVNULL, "stdout": DEVNULL, "stderr": DEVNULL}


@contextmanager
def scratch_project():
    with tempfile.TemporaryDirectory() as home:
        project = Project(Path(home))
        try:
            yield project
        finally:
            project.close()


def cpu_s(process):
    """To the nanosecond: psutil counts in ticks of 10 ms, which is all that an idle guard uses."""
    return time.clock_gettime(~process.pid << 3 | 2)


def pss_mib(process):
    return process.memory_full_info().pss / MIB


def guards_own(guard):
    """guard's processes, by what each is."""
    top = psutil.Process(guard.pid)
    children = {child.cmdline()[-1]: child for child in top.children()}
    return {"guard": top} | {"keeper" if k.isdigit() else k: p for k, p in children.items()}


def steady_cost(processes, seconds):
    """For each of the named processes: percent of a core over that time, and then PSS in MiB."""
    before = {name: cpu_s(process) for name, process in processes.items()}
    time.sleep(seconds)
    return {
        name: (100 * (cpu_s(process) - before[name]) / seconds, pss_mib(process))
        for name, process in processes.items()
    }


def total(costs):
    return tuple(map(sum, zip(*costs.values(), strict=True)))


def row(label, text):
    print(f"  {label:44} {text}", flush=True)


def run_sections(sections):
    """Those that the command line names, or else all."""
    by_name = {section.__name__: section for section in sections}
    for section in [by_name[name] for name in sys.argv[1:]] or sections:
        print(f"{section.__doc__} [{section.__name__}]", flush=True)
        section()
