"""What it costs to record and store a run's output. Sections in `_x10` run only if named."""

import hashlib
import json
import os
import resource
import shutil
import statistics
import sys
import time
from functools import partial
from random import Random
from timeit import repeat

import psutil
from bench import SILENT, row, run_sections, scratch_project

from support import trainers

# It saves once for each file `go-N`, and then notes the time. The save is not synced.
LARGE_SAVES = """
import itertools, json
from support.checkpoint_files import weights
size, block = int(sys.argv[1]) << 20, weights(1 << 20, 0)
header = json.dumps({"w": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}})
note("ready")
for number in itertools.count():
    until(f"go-{number}")
    with open("model.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        for part in range(size >> 20):
            file.write(f"{number:3}?{part:7}?".encode() + block[12:])
    note(f"saved-{number}", time.time())
"""


def save(project, number):
    """The time at which the save ended. The disk is idle when it begins."""
    os.sync()
    time.sleep(4)  # a virtual machine writes twice as fast to memory that has just been freed
    project.write(f"go-{number}")
    while not (project.path / f"saved-{number}").exists():
        time.sleep(0.005)
    return float((project.path / f"saved-{number}").read_text())


def by_hand_s(size_mib):
    with scratch_project() as project:
        command = [sys.executable, trainers.script(project, LARGE_SAVES), str(size_mib)]
        script = psutil.Popen(command, cwd=project.path, env=project.env)
        saved_s = save(project, 0)
        shutil.copyfile(project.path / "model.safetensors", project.path / "copy")
        with open(project.path / "copy", "rb") as copy:
            os.fsync(copy.fileno())
            hashlib.file_digest(copy, "sha256")
        took_s = time.time() - saved_s
        script.kill()
        script.wait()
    return took_s


def by_guard(size_mib):
    """The time to the hold, and the most RSS that any of guard's processes had."""
    with scratch_project() as project:
        guard = project.start("exec", trainers.script(project, LARGE_SAVES), size_mib, **SILENT)
        project.wait_file("ready")
        saved_s = save(project, 0)
        while not any(project.runs_dir.glob(".store/holds/*/safety-*")):
            time.sleep(0.02)
        took_s = time.time() - saved_s
        return took_s, max(map(peak_mib, psutil.Process(guard.pid).children()))


def peak_mib(process):
    with open(f"/proc/{process.pid}/status") as lines:
        return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def safety_copy(size_mib=1430, pairs=5):
    """From the end of a 1.5 GB save to its safety copy; median of 5 alternating pairs"""
    rounds = [(by_hand_s(size_mib), *by_guard(size_mib)) for _ in range(pairs)]
    hand_s, guard_s, peaks = zip(*rounds, strict=True)
    for label, times in (("a copy, a sync and SHA-256", hand_s), ("guard", guard_s)):
        median_s = statistics.median(times)
        ratio = f"{median_s / statistics.median(hand_s):.2f} ×"
        row(label, f"{median_s:.1f} s ({ratio}), {min(times):.1f} to {max(times):.1f}")
    row("the largest of guard's workers", f"{max(peaks):.0f} MiB")


def safety_copy_x10():
    """The same for 15 GB, once"""
    safety_copy(14_300, pairs=1)


def cost_of(body, *options):
    """The CPU time of guard and its workers, and how long it stayed after the script."""
    ending = '\nnote("ended", f"{time.time()} {time.process_time()}")'
    with scratch_project() as project:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        project.start("exec", *options, trainers.script(project, body + ending), **SILENT).wait()
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        ended_s, script_s = map(float, (project.path / "ended").read_text().split())
        cpu_s = sum(after[:2]) - sum(before[:2])
        stored = sum(c["stored"] for c in project.manifest()["checkpoints"])
        metrics = project.latest / "metrics.jsonl"
        lines = sum(1 for _ in metrics.open("rb")) if metrics.exists() else 0
    return cpu_s - script_s, time.time() - ended_s, stored, lines


def keep_all(counts=(200, 2000)):
    """Small checkpoints under --keep all, 200 a second"""
    for count in counts:
        body = f"""
for step in range({count}):
    save(f"out/step-{{step}}.pt", step=step, seed=step)
    time.sleep(0.005)"""
        cpu_s, after_s, stored, _ = cost_of(body, "--keep", "all")
        row(f"{stored:,} of {count:,} stored", f"{cpu_s:.1f} CPU s; it stayed {after_s:.1f} s")


def keep_all_x10():
    """The same for 20,000"""
    keep_all([20_000])


LOGS = {
    "$GUARD_METRICS_FILE": (
        'os.environ["GUARD_METRICS_FILE"]',
        "",
        """'{"step": %d, "loss": %r, "lr": 0.0003}'""",
    ),
    "a CSV log": ('"metrics.csv"', "step,loss,lr", "'%d,%r,0.0003'"),
}


def metrics(count=10**6):
    """A million lines of metrics, each with a step and two values, written at once"""
    for label, (path, header, line) in LOGS.items():
        body = f"""
with open({path}, "a") as file:
    print({header!r}, file=file)
    for step in range({count}):
        print({line} % (step, 1 / (step + 1)), file=file)"""
        cpu_s, after_s, _, lines = cost_of(body)
        row(f"{lines:,} from {label}", f"{cpu_s:.1f} CPU s; it stayed {after_s:.1f} s")


def metrics_x10():
    """The same for ten million"""
    metrics(10**7)


SWEEP_MEMBER = """
import argparse
parser = argparse.ArgumentParser()
for name in ("lr", "width", "seed", "out", *(f"option_{number}" for number in range(36))):
    parser.add_argument(f"--{name}", default=0)
parser.parse_args()
with open(os.environ["GUARD_METRICS_FILE"], "a") as file:
    for step in range(1000):
        values = dict.fromkeys(("loss", "acc", "val_loss", "val_acc", "grad_norm"), 1 / (step + 1))
        print(str({"step": step, **values}).replace("'", '"'), file=file)
save(f"{os.environ['GUARD_OUTPUT_DIR']}/last.pt", step=1000)
"""


def copy_as_sweep(project, count):
    """Replace the one real run by copies with other settings and results, and the same history."""
    real = project.latest.rename(project.path / "real")
    manifest, random = project.manifest(real), Random(0)
    for number in range(count):
        run_id = f"20261225-000000__grid-{number}__nogit"
        params = {"lr": f"{number // 250 + 1}e-4", "width": number // 5 % 50, "seed": number % 5}
        fields = {"run_id": run_id, "sweep": "grid", "config": manifest["config"] | params}
        fields["params"] = {key: str(value) for key, value in params.items()}
        fields["metrics"] = {name: random.random() for name in manifest["metrics"]}
        (run := project.runs_dir / run_id).mkdir()
        (run / "manifest.json").write_text(json.dumps(manifest | fields, indent=2))
        for name in ("metrics.jsonl", "metric-ranges.json"):
            os.link(real / name, run / name)


def table(count=10_000):
    """guard ls over 10,000 cached runs of 40 settings and 5 metrics; median of 5. Target: 2 s"""
    queries = {
        "2,000 groups, as CSV": "--sweep grid --group-by lr,width --sort val_loss --csv",
        "40 groups, by best value": "--sweep grid --group-by lr --sort best.val_loss",
        "filtered and sorted": "--where val_loss<0.5 --sort -val_acc",
        "every run": "",
    }
    with scratch_project() as project:
        project.guard("exec", trainers.script(project, SWEEP_MEMBER), "--out", "{output_dir}")
        copy_as_sweep(project, count)
        for label, options in queries.items():
            times = repeat(partial(project.guard, "ls", *options.split()), number=1, repeat=5)
            row(label, f"{statistics.median(times):.2f} s, {min(times):.2f} to {max(times):.2f}")


if __name__ == "__main__":
    larger = [safety_copy_x10, keep_all_x10, metrics_x10] if sys.argv[1:] else []
    run_sections([safety_copy, keep_all, metrics, table, *larger])
