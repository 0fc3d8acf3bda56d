"""What collecting metrics costs: idle, with a line printed each step, and under a flood of output.

python benchmarks/metrics.py [SECONDS]
"""

import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from contextlib import ExitStack
from pathlib import Path

from guard.core import clock
from guard.metrics.collector import Collector
from guard.runs.records import Attempt, Manifest
from guard.runs.run import create_run

# Appends a block of lines each 10 ms, and rotates the log as the keeper does.
PRINTER = """
import itertools, os, sys, time
path, lines = sys.argv[1], int(sys.argv[2])
for step in itertools.count():
    with open(path, "ab") as log:
        log.write(b"step=%d loss=0.%06d lr=3e-4 acc=0.5\\n" % (step, step) * lines)
        if log.tell() > 50 << 20:
            os.replace(path, path + ".1")
    time.sleep(0.01 - time.time() % 0.01)
"""
LOADS = {"idle": 0, "100 lines/s": 1, "200 MB/s": 50_000}


def measure(lines: int, seconds: float, *, memory: bool) -> float:
    """The collector's share of a core over the second half of the time, or its peak bytes."""
    with tempfile.TemporaryDirectory() as cwd, ExitStack() as undo:
        run, now = create_run(Path(cwd, "guard-runs"), "bench", None, undo), clock.stamp()
        run.log_file.touch()
        attempts = [Attempt(number=1, started_at=now, command=["train.py"])]
        manifest = Manifest(
            run_id=run.id,
            name="bench",
            state="running",
            command=[],
            cwd=cwd,
            started_at=now,
            attempts=attempts,
        )
        if lines:
            printer = subprocess.Popen([sys.executable, "-c", PRINTER, run.log_file, str(lines)])
            undo.callback(printer.wait)
            undo.callback(printer.kill)
        if memory:
            tracemalloc.start()
            undo.callback(tracemalloc.stop)
        collector = Collector(
            run, manifest, folders=list, on_metrics=len, on_diverged=len, on_warning=max
        )
        thread = threading.Thread(target=collector.run)
        thread.start()
        undo.callback(thread.join)
        undo.callback(collector.finish)
        time.sleep(seconds / 2)
        start_s = time.process_time()
        time.sleep(seconds / 2)
        if memory:
            return tracemalloc.get_traced_memory()[1]
        return (time.process_time() - start_s) / (seconds / 2)


def main() -> None:
    seconds = float(sys.argv[1]) if sys.argv[1:] else 40.0
    for name, lines in LOADS.items():
        share = measure(lines, seconds, memory=False)
        peak_bytes = measure(lines, 4, memory=True)
        print(f"{name:12} {share:7.3%} of a core, {peak_bytes / 1024:5.0f} KiB at most", flush=True)


if __name__ == "__main__":
    main()
