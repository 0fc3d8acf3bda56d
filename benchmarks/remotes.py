"""What a push and a pull cost: bytes, objects, memory and time, against a plain copy.

python benchmarks/remotes.py [--mib 1024] [folder] [sftp] [s3]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from guard.core.units import MIB
from guard.store import Store

from support import servers, transfers
from support.checkpoint_files import pack_safetensors
from support.project import GUARD

# A child's peak memory counts that of the process that it was forked from, so that must be small.
_MEASURED = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def checkpoint(step, mib):
    """float32 weights in tensors of 16 MiB, after `step` small updates."""
    tensors = {}
    for number in range(mib // 16):
        random, count = np.random.default_rng(number), 4 * MIB
        weights = random.standard_normal(count, np.float32) * np.float32(0.05)
        for _ in range(step):
            weights += random.standard_normal(count, np.float32) * np.float32(1e-5)
        tensors[f"layer{number}"] = ("F32", [count], weights.tobytes())
    return pack_safetensors(tensors, step)


def measure(env, *words):
    began_s = time.monotonic()
    command = [sys.executable, "-c", _MEASURED, GUARD, *map(str, words), "--json"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    text, _, peak_kib = done.stdout.strip().rpartition("\n")
    result = json.loads(text)
    moved_bytes = result[0]["sent_bytes"] if words[0] == "push" else result["received_bytes"]
    return moved_bytes, int(peak_kib) * 1024, time.monotonic() - began_s


def start(kind, folder, stack):
    """The remote's address, and the environment that reaches it."""
    env = servers.without_credentials(os.environ) | {"HOME": str(folder)}
    if kind == "s3":
        port = stack.enter_context(servers.s3_server(folder))
        return "s3://runs", env | servers.s3_environment(folder, port)
    if kind == "sftp":
        sshd = stack.enter_context(closing(servers.Sshd(folder)))
        sshd.introduce(folder, sshd.port)
        return f"sftp://{sshd.user}@127.0.0.1:{sshd.port}{folder}/remote", env
    return str(folder / "remote"), env


def copy_s(path):
    began_s = time.monotonic()
    with open(shutil.copyfile(path, path.with_name("copy")), "rb") as copy:
        os.fsync(copy.fileno())
    seconds = time.monotonic() - began_s
    os.unlink(copy.name)
    return seconds


def report(kind, mib, folder, stack):
    url, env = start(kind, folder, stack)
    run = transfers.make_run(folder / "here")
    push = ("push", url, "--runs-dir", run.runs_dir)
    pull = ("pull", url, "--runs-dir", folder / "there")
    rows = []
    for step, label in enumerate(("first", "next")):
        before_bytes = transfers.size_of(Store(run.runs_dir).path)
        path = run.resolve(transfers.save(run, checkpoint(step, mib), keep="kept").path)
        added_bytes, plain_s = (
            transfers.size_of(Store(run.runs_dir).path) - before_bytes,
            copy_s(path),
        )
        path.unlink()
        rows += [(f"{w[0]} {label}", *measure(env, *w), added_bytes, plain_s) for w in (push, pull)]
    rows.append(("push again", *measure(env, *push), added_bytes, plain_s))
    for label, moved_bytes, peak_bytes, seconds, added_bytes, plain_s in rows:
        print(
            f"{kind:7}{label:12}{moved_bytes / MIB:8.1f} MiB  {moved_bytes / added_bytes:.4f} × "
            f"added  {peak_bytes / 1e6:4.0f} MB peak  {seconds / plain_s:5.1f} × a synced copy"
        )
    if kind == "folder":
        print(f"{kind:7}{sum(p.is_file() for p in Path(url).rglob('*'))} objects for the two")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["folder", "sftp", "s3"])
    parser.add_argument("--mib", type=int, default=1024, help="the size of a checkpoint")
    args = parser.parse_args()
    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            report(kind, args.mib, Path(folder), stack)


if __name__ == "__main__":
    main()
