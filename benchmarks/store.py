"""Size, CPU, wall time and memory of guard's store, beside zstd, restic and ZipNN delta.

    python benchmarks/store.py WORK_DIR                        everything
    python benchmarks/store.py WORK_DIR --tools guard          only guard's row
    python benchmarks/store.py WORK_DIR --series B --tools guard guard-1core

WORK_DIR needs 13 GB. The first run fills WORK_DIR/series with make_series.py, and installs ZipNN
in WORK_DIR/peers. zstd and restic must be on PATH. Each tool stores a series oldest first, then
restores the newest file, which must come back with the same SHA-256.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
TOOLS = ("guard", "guard-1core", "guard-inplace", "guard-max", "zipnn", "zstd", "restic")


@dataclass
class Cost:
    cpu_s: float
    wall_s: float
    peak_bytes: int


def run(command: list[object], cores: int) -> Cost:
    """A worker in Python prints its own times, which leave out its imports."""
    cpus = sorted(os.sched_getaffinity(0))[:cores]
    env = os.environ | {"RESTIC_PASSWORD": "benchmark", "OPENBLAS_NUM_THREADS": "1"}
    start = time.monotonic()
    process = subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        env=env,
        preexec_fn=lambda: os.sched_setaffinity(0, cpus),
    )
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    times = usage.ru_utime + usage.ru_stime, time.monotonic() - start
    if command[1] == HERE / "store_worker.py":
        times = json.loads(printed.splitlines()[-1])
    return Cost(*times, usage.ru_maxrss * 1024)


def commands(tool: str, files: list[Path], work: Path) -> tuple[list[list[object]], list[object]]:
    """Those that add each file to work/store, and the one that restores the last in work/out."""
    store, out, newest = work / "store", work / "out", files[-1]
    if tool == "zstd":
        adds = [["zstd", "-q", "-3", file, "-o", store / file.name] for file in files]
        return adds, ["zstd", "-q", "-d", store / newest.name, "-o", out / newest.name]
    if tool == "restic":
        restic = ["restic", "-q", "--no-cache", "-r", store]
        run([*restic, "init"], 2)
        adds = [[*restic, "backup", file] for file in files]
        return adds, [*restic, "restore", "latest", "--target", out]
    python = peers_python(work) if tool == "zipnn" else sys.executable
    worker = [python, HERE / "store_worker.py", tool, store]
    adds = [[*worker, "add", *files[: n + 1]] for n in range(len(files))]
    return adds, [*worker, "restore", *files, "--to", out / newest.name]


def peers_python(work: Path) -> Path:
    python = work / "peers/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", work / "peers"], check=True)
        subprocess.run(
            [python, "-m", "pip", "install", "zipnn==0.5.4", "torch==2.13.0"], check=True
        )
    return python


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def measure(tool: str, files: list[Path], work: Path) -> list[str]:
    for folder in (work / "store", work / "out"):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    expected = [sha256(file) for file in files][-1]  # also puts them in the page cache
    os.sync()
    cores = 1 if tool == "guard-1core" else 2
    add_commands, restore_command = commands(tool, files, work)
    adds = [run(command, cores) for command in add_commands]
    restore = run(restore_command, cores)
    if sha256(next((work / "out").rglob(files[-1].name))) != expected:
        sys.exit(f"{tool} gave back other bytes")
    stored = [path.stat() for path in (work / "store").rglob("*")]
    total_bytes = sum(file.stat().st_size for file in files)
    return [
        f"{sum(s.st_blocks * 512 for s in stored) / total_bytes:.4f}",
        f"{sum(add.cpu_s for add in adds) / total_bytes * 1e9:.2f}",
        f"{sum(add.wall_s for add in adds) / total_bytes * 1e9:.2f}",
        f"{restore.cpu_s / files[-1].stat().st_size * 1e9:.2f}",
        f"{restore.wall_s / files[-1].stat().st_size * 1e9:.2f}",
        f"{max(cost.peak_bytes for cost in (*adds, restore)) / 1e6:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", type=Path, metavar="WORK_DIR")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS)
    parser.add_argument("--series", nargs="+", choices="ABC", default="ABC")
    parser.add_argument("--rounds", type=int, default=1, help="each cell is their median")
    args = parser.parse_args()
    work = args.work.resolve()
    if not (work / "series/C/step0100.pt").exists():
        subprocess.run([sys.executable, HERE / "make_series.py", work / "series"], check=True)
    columns = ["Series", "Tool", "Stored ÷ original", "Add, CPU s/GB", "Add, wall s/GB"]
    columns += ["Restore, CPU s/GB", "Restore, wall s/GB", "Peak RSS, MB"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for series in args.series:
        files, rounds = sorted((work / "series" / series).iterdir()), defaultdict(list)
        for tool in [*args.tools] * args.rounds:
            rounds[tool].append(measure(tool, files, work))
        for tool in args.tools:
            row = [
                sorted(cells, key=float)[len(cells) // 2]
                for cells in zip(*rounds[tool], strict=True)
            ]
            print("| " + " | ".join([series, tool, *row]) + " |", flush=True)


if __name__ == "__main__":
    main()
